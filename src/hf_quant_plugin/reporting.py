"""`report`: what became of each layer."""

from typing import Any

from torch import Tensor, nn

from .kernels.ops import kernel_name
from .layer_table import LayerReport, Report
from .nn.convert import DENSE_KINDS
from .nn.layer import QuantLayer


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

    return Report(
        tuple(layers),
        owner.hf_quantizer.quantization_config.method if reasons is not None else None,
        sum(parameter.nbytes for parameter in model.parameters()),
    )
