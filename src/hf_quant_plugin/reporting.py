"""`report`: what became of each layer."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from .kernels.ops import kernel_name
from .nn.convert import DENSE_KINDS
from .nn.layer import QuantLayer


@dataclass(frozen=True)
class LayerReport:
    """One weight. `bits`, `group_size` and `kernel` are None when it is dense, and `reason` then says why.
    For a packed weight, `reason` says what calibration had to leave out."""

    name: str
    shape: tuple[int, ...]
    bytes: int  # in memory, scales included; 0 for a weight that is tied to an earlier one
    bits: int | None = None
    group_size: int | None = None
    kernel: str | None = None
    reason: str | None = None
    tied_to: str | None = None


@dataclass(frozen=True, repr=False)
class Report:
    layers: tuple[LayerReport, ...]
    method: str | None
    bytes: int  # of all the model's parameters
    bits_per_weight: float | None  # over the quantized weights, scales included

    def __repr__(self) -> str:
        """A table, with layers that differ only in their number on one line."""
        alike: dict[LayerReport, list[LayerReport]] = defaultdict(list)
        for layer in self.layers:
            alike[replace(layer, name=re.sub(r"(?<=\.)\d+(?=\.|$)", "*", layer.name))].append(layer)
        rows = [("layer", "count", "shape", "bits", "group", "MB", "kernel")]
        for key, layers in alike.items():
            note = ": ".join(filter(None, (key.kernel or "dense", key.reason)))
            cells = (
                key.name if len(layers) > 1 else layers[0].name,
                len(layers),
                "x".join(map(str, key.shape)),
                key.bits or "",
                key.group_size or "",
                f"{key.bytes * len(layers) / 1e6:.1f}",
                f"{note} (tied to {key.tied_to})" if key.tied_to else note,
            )
            rows.append(tuple(map(str, cells)))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:]), row[-1]]) for row in rows]
        summary = f"{self.bytes / 1e6:,.1f} MB in all"
        if self.bits_per_weight:
            summary += f"; {self.method}, {self.bits_per_weight:.2f} bits for each quantized weight"
        return "\n".join([*lines, summary])


def report(model: nn.Module) -> Report:
    """Each matrix's bits, bytes and kernel, and why any was left dense. Print it, or read its fields."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"report takes a model, not {type(model).__name__}.")
    owner: Any = next((module for module in model.modules() if "hf_quantizer" in vars(module)), None)
    reasons = getattr(owner.hf_quantizer, "reasons", None) if owner is not None else None
    reason_of = {module: reasons.get(name) for name, module in owner.named_modules()} if reasons is not None else {}
    first_name: dict[int, str] = {}
    layers = []

    def add(name: str, shape: tuple[int, ...], tensors: list[Tensor], **fields: Any) -> None:
        first = first_name.setdefault(id(tensors[0]), name)
        size = sum(tensor.nbytes for tensor in tensors) if first == name else 0
        layers.append(LayerReport(name, shape, size, tied_to=None if first == name else first, **fields))

    for name, module in model.named_modules():
        if isinstance(module, QuantLayer):
            w = module.resident()
            device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)  # when it is offloaded
            kernel = kernel_name(w.qweight.device if device is None else device)
            tensors = [tensor for tensor in w.tensors().values() if tensor is not None]
            add(
                name,
                (w.out_features, w.in_features),
                tensors,
                bits=w.bits,
                group_size=w.group_size,
                kernel=kernel,
                reason=reason_of.get(module),
            )
            continue
        for leaf, parameter in module.named_parameters(recurse=False):
            if leaf == "weight" and isinstance(module, DENSE_KINDS):
                default = "the model is not quantized" if reasons is None else "it was not packed when saved or loaded"
                add(name, tuple(parameter.shape), [parameter], reason=reason_of.get(module) or default)
            elif sum(size > 1 for size in parameter.shape) > 1:
                add(f"{name}.{leaf}".lstrip("."), tuple(parameter.shape), [parameter], reason="not a linear layer")

    packed = [layer for layer in layers if layer.bits and not layer.tied_to]
    weights = sum(layer.shape[0] * layer.shape[1] for layer in packed)
    return Report(
        tuple(layers),
        owner.hf_quantizer.quantization_config.method if reasons is not None else None,
        sum(parameter.nbytes for parameter in model.parameters()),
        8 * sum(layer.bytes for layer in packed) / weights if weights else None,
    )
