"""AWQ search results: this package's safetensors file, and llm-awq's `.pt` file."""

import hashlib
import json
import pickle
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from ..log import warn_once
from ..nn.convert import matrix_shape
from ..tensor.scheme import Scheme
from ..tensor.weight import all_finite
from .work_dir import digest

_VERSION = 2  # version 1 has no checksum, and does not say what was searched
_HEADER_KEY = "hf_quant_plugin.awq"
# Weights are compared by a sample of their values, as a hash would differ for one checkpoint in two dtypes.
_SAMPLED_VALUES = 64
_BF16_ROUNDING = 2**-7
_FP16_UNDERFLOW = 2**-23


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
    # What was searched, by the names of the layers. Both are empty if the file does not say.
    schemes: dict[str, Scheme] = field(default_factory=dict)
    weight_samples: dict[str, Tensor] = field(default_factory=dict)

    def extend(self, other: "AwqResults") -> None:
        self.scalings += other.scalings
        self.clips |= other.clips


def to_bytes(results: AwqResults) -> bytes:
    tensors = {f"scale.{i}": each.scale.cpu() for i, each in enumerate(results.scalings)}
    tensors |= {f"clip.{name}": limits.cpu() for name, limits in results.clips.items()}
    tensors |= {f"sample.{name}": values for name, values in results.weight_samples.items()}
    header: dict[str, object] = {
        "version": _VERSION,
        "scalings": [(each.producer, each.consumers) for each in results.scalings],
        "schemes": {name: asdict(scheme) for name, scheme in results.schemes.items()},
    }
    return save(tensors, {_HEADER_KEY: json.dumps({**header, "checksum": _checksum(header, tensors)})})


def _checksum(header: Mapping[str, object], tensors: Mapping[str, Tensor]) -> str:
    return hashlib.sha256(json.dumps([header, digest(sorted(tensors.items()))], sort_keys=True).encode()).hexdigest()


def read(path: Path) -> AwqResults:
    """Reads either kind of file, and checks its values. `check_fit` compares them with a model."""
    if not path.is_file():
        raise FileNotFoundError(f"awq_results is {path}, but there is no such file.")
    try:
        results = _read_own(path) if path.suffix.lower() == ".safetensors" else _read_llm_awq(path)
    except (
        SafetensorError,
        json.JSONDecodeError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        KeyError,
        TypeError,
        AttributeError,
    ) as error:
        raise ValueError(
            f"{path} is damaged, does not hold AWQ search results, or holds more than tensors and names."
        ) from error
    for producer, _, scale in results.scalings:
        if scale.dim() != 1 or not all_finite(scale) or not (scale > 0).all():
            raise ValueError(f"{path}: the scale after {producer} must be a vector of positive, finite numbers.")
    for name, limits in results.clips.items():
        if limits.dim() != 3 or not all_finite(limits) or (limits[..., 0] > limits[..., 1]).any():
            raise ValueError(f"{path}: the clip limits of {name} must be finite, and [out, groups, 1].")
    return results


def _read_own(path: Path) -> AwqResults:
    with safe_open(path, framework="pt") as file:
        header = json.loads(file.metadata()[_HEADER_KEY])
        if header["version"] > _VERSION:
            raise ValueError(f"{path} is of version {header['version']}. Upgrade hf_quant_plugin.")
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    checksum = header.pop("checksum", None)
    if (checksum or header["version"] > 1) and checksum != _checksum(header, tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match. Copy it again, or search again.")
    scalings = [
        Scaling(producer, tuple(consumers), tensors.pop(f"scale.{i}"))
        for i, (producer, consumers) in enumerate(header["scalings"])
    ]
    schemes = {name: Scheme(**fields) for name, fields in header.get("schemes", {}).items()}
    return AwqResults(scalings, _under_prefix(tensors, "clip."), schemes, _under_prefix(tensors, "sample."))


def _under_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _read_llm_awq(path: Path) -> AwqResults:
    saved = torch.load(path, map_location="cpu", weights_only=True)
    scalings = [Scaling(producer, tuple(consumers), scale.float()) for producer, consumers, scale in saved["scale"]]
    return AwqResults(scalings, {name: torch.cat([-limit, limit], -1).float() for name, limit in saved["clip"]})


def check_fit(results: AwqResults, model: nn.Module, schemes: Mapping[str, Scheme]) -> None:
    """Raises unless the results have this model's shapes, and the codebooks and group sizes of `schemes`."""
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
    _check_schemes(results.schemes, schemes)
    for name, limits in results.clips.items():
        out_features, in_features = shape_of(name)
        if name in schemes and limits.shape != (out_features, -(-in_features // schemes[name].group_size), 2):
            raise ValueError(
                f"awq_results clips {name} in {limits.shape[0]} rows of {limits.shape[1]} groups, which does not fit "
                f"[{out_features}, {in_features}] at group_size={schemes[name].group_size}. Use that of the search."
            )


def _check_schemes(searched: Mapping[str, Scheme], wanted: Mapping[str, Scheme]) -> None:
    """Refuses other groups or another codebook. Other widths only warn, as the results are still valid for them."""
    changed = [name for name, scheme in wanted.items() if searched.get(name, scheme) != scheme]

    def describe_change(options: tuple[str, ...]) -> str | None:
        for name, option in product(changed, options):
            old, new = getattr(searched[name], option), getattr(wanted[name], option)
            if old != new:
                return f"awq_results were searched with {option}={old!r} for {name}, which now has {option}={new!r}."
        return None

    if change := describe_change(("codebook", "group_size")):
        raise ValueError(f"{change} Use the options of the search, or search again.")
    if change := describe_change(("bits", "symmetric")):
        warn_once(f"{change} Search again for the best accuracy.")


def sample_weights(model: nn.Module) -> dict[str, Tensor]:
    """Returns a few evenly spaced values of each parameter, in fp32."""
    samples = {}
    for name, parameter in model.named_parameters():
        if size := parameter.numel():
            positions = torch.arange(_SAMPLED_VALUES) * (size - 1) // (_SAMPLED_VALUES - 1)
            samples[name] = parameter.detach().take(positions).float()
    return samples


def find_changed_weight(results: AwqResults, model: nn.Module) -> str | None:
    """Returns the name of a parameter that differs from the searched model's by more than a change of dtype."""
    for name, values in sample_weights(model).items():
        searched = results.weight_samples.get(name)
        if searched is not None and not torch.allclose(
            values, searched, _BF16_ROUNDING, _FP16_UNDERFLOW, equal_nan=True
        ):
            return name
    return None
