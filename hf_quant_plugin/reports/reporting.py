"""`report`: what became of each layer."""

from typing import Any

from torch import Tensor, nn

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
    """Each matrix's bits, bytes and kernel, and why any was left dense. Print it, or read its fields."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"report takes a model, not {type(model).__name__}.")
    owner = quantized_part(model)
    reasons = getattr(owner.hf_quantizer, "reasons", None) if owner is not None else None
    named = () if reasons is None else (*owner.named_modules(), *owner.named_parameters())
    reason_of = {id(each): reasons[name] for name, each in named if name in reasons}  # type: ignore[index, operator]
    fused = fusion.notes(model)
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
            kernel = kernel_name(w.qweight.device if device is None else device, w)
            tensors = list(w.tensors().values())
            add(
                stack_name(name) if isinstance(module, QuantExperts) else name,
                module.layout[:3] if isinstance(module, QuantExperts) else (w.out_features, w.in_features),
                tensors,
                bits=w.bits,
                group_size=w.group_size,
                codebook=w.codebook,
                kernel=kernel,
                fusion=fused.get(module),
                reason=reason_of.get(id(module)),
            )
            continue
        for leaf, parameter in module.named_parameters(recurse=False):
            if leaf == "weight" and isinstance(module, DENSE_KINDS):
                default = "the model is not quantized" if reasons is None else "it was not packed when saved or loaded"
                add(name, tuple(parameter.shape), [parameter], reason=reason_of.get(id(module)) or default)
            elif sum(size > 1 for size in parameter.shape) > 1:
                reason = reason_of.get(id(parameter), "not a linear layer")
                add(f"{name}.{leaf}".lstrip("."), tuple(parameter.shape), [parameter], reason=reason)

    return Report(
        tuple(layers),
        owner.hf_quantizer.quantization_config.method if reasons is not None else None,
        sum(parameter.nbytes for parameter in model.parameters()),
        list_repairs(model),
    )
