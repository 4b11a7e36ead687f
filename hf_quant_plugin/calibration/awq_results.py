"""AWQ search results: this package's safetensors file, and llm-awq's `.pt` file."""

import json
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from ..nn.convert import matrix_shape
from ..tensor.weight import Scheme, all_finite

_VERSION = 1


class Scaling(NamedTuple):
    """One scale, with the names of the module that it is folded into and of the layers that read that module."""

    producer: str
    consumers: tuple[str, ...]
    scale: Tensor  # [in]: multiplies the columns of the consumers' weights


@dataclass
class AwqResults:
    """What a search found. The scalings are applied in order, then the clips, and then the weights are rounded."""

    scalings: list[Scaling] = field(default_factory=list)
    clips: dict[str, Tensor] = field(default_factory=dict)  # [out, groups, 2]: lowest and highest

    def extend(self, other: "AwqResults") -> None:
        self.scalings += other.scalings
        self.clips |= other.clips


def to_bytes(results: AwqResults) -> bytes:
    tensors = {f"scale.{i}": each.scale.cpu() for i, each in enumerate(results.scalings)}
    tensors |= {f"clip.{name}": limits.cpu() for name, limits in results.clips.items()}
    header = {"version": _VERSION, "scalings": [(each.producer, each.consumers) for each in results.scalings]}
    return save(tensors, {"hf_quant_plugin.awq": json.dumps(header)})


def read(path: Path) -> AwqResults:
    """Reads either kind of file, and checks its values. `check_fit` compares them with a model."""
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
    scalings = [
        Scaling(producer, tuple(consumers), tensors.pop(f"scale.{i}"))
        for i, (producer, consumers) in enumerate(header["scalings"])
    ]
    return AwqResults(scalings, {name.removeprefix("clip."): limits for name, limits in tensors.items()})


def _read_llm_awq(path: Path) -> AwqResults:
    saved = torch.load(path, map_location="cpu", weights_only=True)
    scalings = [Scaling(producer, tuple(consumers), scale.float()) for producer, consumers, scale in saved["scale"]]
    return AwqResults(scalings, {name: torch.cat([-limit, limit], -1).float() for name, limit in saved["clip"]})


def check_fit(results: AwqResults, model: nn.Module, schemes: Mapping[str, Scheme]) -> None:
    """Raises unless the results are for this model, and for the group sizes of `schemes`."""
    modules = dict(model.named_modules())

    def shape_of(name: str) -> tuple[int, int]:
        weight = getattr(modules.get(name), "weight", None)
        if getattr(weight, "ndim", 0) != 2:  # a router need not be an nn.Linear
            raise ValueError(f"awq_results names {name!r}, which is not a linear layer of this model. Are they for it?")
        return matrix_shape(modules[name])

    if not results.scalings and not results.clips:
        raise ValueError("awq_results holds no scales and no clips.")
    for _, consumers, scale in results.scalings:
        if misfit := next((name for name in consumers if shape_of(name)[1] != len(scale)), None):
            raise ValueError(f"awq_results has {len(scale)} scales, which does not fit {misfit}.")
    for name, limits in results.clips.items():
        out_features, in_features = shape_of(name)
        if name in schemes and limits.shape != (out_features, -(-in_features // schemes[name].group_size), 2):
            raise ValueError(
                f"awq_results clips {name} in {limits.shape[0]} rows of {limits.shape[1]} groups, which does not fit "
                f"[{out_features}, {in_features}] at group_size={schemes[name].group_size}. Use that of the search."
            )
