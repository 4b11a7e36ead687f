"""`report`, which says what became of each matrix in a loaded model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import fusion
from ..integration.remote_code import list_repairs
from ..kernels.backends import kernel_name
from ..nn.convert import DENSE_KINDS
from ..nn.experts import QuantExperts
from ..nn.layer import QuantLayer
from ..structure.roles import quantized_part
from ..structure.stacks import stack_name
from .layer_table import LayerReport, Report


def report(model: nn.Module) -> Report:
    """Returns each matrix's bits, bytes and kernel, and why any was left dense. Print it, or read its fields."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"report takes a model, not {type(model).__name__}.")
    owner = quantized_part(model)
    if owner is not None and getattr(owner.hf_quantizer, "reasons", None) is not None:
        method, reasons = owner.hf_quantizer.quantization_config.method, _collect_reasons(owner)
        default_reason = "it was not packed when saved or loaded"
    else:
        method, reasons, default_reason = None, {}, "the model is not quantized"

    layers = []
    first_names: dict[int, str] = {}  # by the id of a tensor, which tied layers share
    for layer, tensor in _describe_matrices(model, reasons, default_reason):
        first = first_names.setdefault(id(tensor), layer.name)
        layers.append(layer if first == layer.name else replace(layer, bytes=0, tied_to=first))
    size = sum(parameter.nbytes for parameter in model.parameters())
    return Report(tuple(layers), method, size, list_repairs(model))


def _collect_reasons(owner: PreTrainedModel) -> dict[int, str]:
    """Returns the quantizer's notes by the id of their module or parameter, since a wrapper changes the names."""
    reasons = owner.hf_quantizer.reasons
    members = (*owner.named_modules(), *owner.named_parameters())
    return {id(member): reasons[name] for name, member in members if name in reasons}


def _describe_matrices(
    model: nn.Module, reasons: Mapping[int, str], default_reason: str
) -> Iterator[tuple[LayerReport, Tensor]]:
    """Yields a row for each matrix, with the tensor that holds its codes or values."""
    fusion_notes = fusion.notes(model)
    for name, module in model.named_modules():
        if isinstance(module, QuantLayer):
            yield _describe_packed(name, module, reasons.get(id(module)), fusion_notes.get(module))
            continue
        for leaf, parameter in module.named_parameters(recurse=False):
            if leaf == "weight" and isinstance(module, DENSE_KINDS):
                matrix_name, reason = name, reasons.get(id(module)) or default_reason
            elif sum(size > 1 for size in parameter.shape) > 1:
                matrix_name, reason = f"{name}.{leaf}".lstrip("."), reasons.get(id(parameter), "not a linear layer")
            else:
                continue
            yield LayerReport(matrix_name, tuple(parameter.shape), parameter.nbytes, reason=reason), parameter


def _describe_packed(
    name: str, layer: QuantLayer, reason: str | None, fusion_note: str | None
) -> tuple[LayerReport, Tensor]:
    weight = layer.resident()
    shape: tuple[int, ...] = (weight.out_features, weight.in_features)
    if isinstance(layer, QuantExperts):
        name, shape = stack_name(name), layer.layout[:3]
    # An offloaded layer runs on the device that accelerate's hook names.
    device = getattr(getattr(layer, "_hf_hook", None), "execution_device", None)
    row = LayerReport(
        name,
        shape,
        sum(tensor.nbytes for tensor in weight.tensors().values()),
        bits=weight.bits,
        group_size=weight.group_size,
        codebook=weight.codebook,
        kernel=kernel_name(weight.qweight.device if device is None else device, weight),
        reason=reason,
        fusion=fusion_note,
    )
    return row, weight.qweight
