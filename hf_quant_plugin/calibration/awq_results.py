"""AWQ search results: this package's safetensors file, and llm-awq's `.pt` file."""

import json
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..tensor.weight import all_finite

_VERSION = 1


class Scaling(NamedTuple):
    producer: str
    consumers: tuple[str, ...]
    scale: Tensor  # [in]: multiplies the consumers' inputs


@dataclass
class AwqResults:
    """Apply the scalings in order, then the clips, then round."""

    scalings: list[Scaling] = field(default_factory=list)
    clips: dict[str, Tensor] = field(default_factory=dict)  # [out, groups, 2]: lowest and highest

    def extend(self, other: "AwqResults") -> None:
        self.scalings += other.scalings
        self.clips |= other.clips


def to_bytes(results: AwqResults) -> bytes:
    tensors = {f"scale.{i}": each.scale.cpu() for i, each in enumerate(results.scalings)}
    tensors |= {f"clip.{name}": limits.cpu() for name, limits in results.clips.items()}
    header = {"version": _VERSION, "scalings": [each[:2] for each in results.scalings]}
    return save(tensors, {"hf_quant_plugin.awq": json.dumps(header)})


def read(path: Path) -> AwqResults:
    if not path.is_file():
        raise FileNotFoundError(f"awq_results is {path}, but there is no such file.")
    try:
        results = _read_own(path) if path.suffix.lower() == ".safetensors" else _read_llm_awq(path)
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        KeyError,
        TypeError,
        AttributeError,
    ) as error:
        raise ValueError(f"{path} does not hold AWQ search results, or holds more than tensors and names.") from error
    for producer, _, scale in results.scalings:
        if scale.dim() != 1 or not all_finite(scale) or not (scale > 0).all():
            raise ValueError(f"{path}: the scale after {producer} must be a vector of positive, finite numbers.")
    for name, limits in results.clips.items():
        if limits.dim() != 3 or not all_finite(limits) or (limits[..., 0] > limits[..., 1]).any():
            raise ValueError(f"{path}: the clip limits of {name} must be finite, and [out, groups, 1].")
    return results


def _read_own(path: Path) -> AwqResults:
    with safe_open(path, framework="pt") as file:
        header = json.loads(file.metadata()["hf_quant_plugin.awq"])
        if header["version"] > _VERSION:
            raise ValueError(f"{path} is of version {header['version']}. Upgrade hf_quant_plugin.")
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    scalings = [Scaling(name, tuple(to), tensors.pop(f"scale.{i}")) for i, (name, to) in enumerate(header["scalings"])]
    return AwqResults(scalings, {name.removeprefix("clip."): limits for name, limits in tensors.items()})


def _read_llm_awq(path: Path) -> AwqResults:
    saved = torch.load(path, map_location="cpu", weights_only=True)
    scalings = [Scaling(producer, tuple(consumers), scale.float()) for producer, consumers, scale in saved["scale"]]
    return AwqResults(scalings, {name: torch.cat([-limit, limit], -1).float() for name, limit in saved["clip"]})
