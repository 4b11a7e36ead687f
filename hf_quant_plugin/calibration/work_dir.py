"""Where a long run keeps its progress, so that it can resume after a kill."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from .. import atomic
from ..tensor.weight import KERNEL_TENSORS, QuantWeight
from . import ranks

_VERSION = 1


def digest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    total = hashlib.sha256()
    for name, tensor in tensors:
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        total.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


class WorkDir:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path = path
        settings = json.loads(json.dumps({"work_dir_version": _VERSION, **settings}))
        if (record := path / "settings.json").exists():
            earlier = json.loads(record.read_bytes())
            if differing := [key for key in {**settings, **earlier} if settings.get(key) != earlier.get(key)]:
                raise ValueError(
                    f"work_dir {path} holds a run with another {', '.join(differing)}. "
                    "Use the same settings to resume it, or another folder."
                )
        elif path.exists() and any(entry.suffix != ".partial" for entry in path.iterdir()):
            raise ValueError(f"work_dir {path} holds other files. Use a new or empty folder.")
        else:
            path.mkdir(parents=True, exist_ok=True)
            self.write(record.name, json.dumps(settings, indent=2).encode())

    def write(self, name: str, data: bytes) -> None:
        """A file is either whole or absent."""
        atomic.write_bytes(self.path / name, data)

    def find(self, name: str) -> Path | None:
        path = self.path / name
        return path if ranks.true_on_all(path.exists()) else None  # a kill may have come between two ranks' writes


def weights_to_bytes(weights: Mapping[str, QuantWeight]) -> bytes:
    tensors = {f"{name}.{each}": t.cpu() for name, weight in weights.items() for each, t in weight.tensors().items()}
    sizes = {name: torch.tensor([w.in_features, w.bits, w.group_size]) for name, w in weights.items()}
    return save({**tensors, **{f"{name}.sizes": value for name, value in sizes.items()}})


def read_weights(path: Path) -> dict[str, QuantWeight]:
    tensors: dict[str, Any] = {name: tensor.clone() for name, tensor in load_file(path).items()}
    names = [key.removesuffix(".sizes") for key in tensors if key.endswith(".sizes")]
    fields: dict[str, list[Any]] = {name: [tensors.get(f"{name}.{each}") for each in KERNEL_TENSORS] for name in names}
    return {name: QuantWeight(*fields[name], *tensors[f"{name}.sizes"].tolist()) for name in names}
