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
from ..nn.state_dict import describe
from ..tensor.descriptor import parse_descriptor
from ..tensor.scheme import Scheme
from ..tensor.weight import QuantWeight, blank_weight
from . import ranks

_VERSION = 2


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
    """Saves each weight as a checkpoint of format 2 would, with its descriptor."""
    tensors = {f"{name}.{leaf}": t.cpu() for name, weight in weights.items() for leaf, t in weight.tensors().items()}
    descriptors = {f"{name}.weight": describe(weight, weight.tensors(), version=2) for name, weight in weights.items()}
    return save(tensors | descriptors)


def read_weights(path: Path) -> dict[str, QuantWeight]:
    """The inverse of `weights_to_bytes`."""
    tensors = load_file(path)
    weights = {}
    for name in (key.removesuffix(".weight") for key in tensors if key.endswith(".weight")):
        found = parse_descriptor(f"{name}.weight", "uint8", tensors[f"{name}.weight"].tolist())
        scheme = Scheme(found.bits, found.group_size, symmetric=True, codebook=found.codebook)
        blank = blank_weight(found.out_features, found.in_features, scheme, has_input_scale=False)
        weights[name] = blank.with_tensors({leaf: tensors[f"{name}.{leaf}"].clone() for leaf in found.tensors or ()})
    return weights
