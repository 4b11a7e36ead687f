"""Reads the LoRA adapter that PEFT has put around a packed layer."""

from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.cpu import steps
from ...structure.nested import agree
from ..calls import NotFusable
from ..modules import is_dense_linear

# All that decides which adapters a PEFT layer runs. The guard watches these.
STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "lora_variant", "scaling")


def active_adapters(layer: Any) -> list[str]:
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def find_adapter_obstacle(layer: Any) -> str | None:
    """Says why the kernel cannot run the adapters of this layer, or returns None."""
    if not all(name in vars(layer) for name in STATE):
        return "has an adapter from a release of PEFT that fusion does not know"
    if layer.disable_adapters and layer.merged:
        return "has a merged adapter that is switched off"
    names = active_adapters(layer)
    if len(names) > 1:
        return "has several active adapters"
    for name in names:
        matrices = (layer.lora_A[name], layer.lora_B[name])
        is_plain = all(is_dense_linear(each) and each.bias is None for each in matrices)
        if (
            name in layer.lora_variant
            or not is_plain
            or type(layer.lora_dropout[name]) not in (nn.Dropout, nn.Identity)
        ):
            return "has an adapter that is not plain LoRA"
    return None


def bind_adapter(layer: Any) -> steps.Adapter | None:
    names = active_adapters(layer)
    if not _adds_scaled_product(layer, names):
        raise NotFusable("its adapter does not compute what LoRA does")
    if not names:
        return None
    a, b = layer.lora_A[names[0]], layer.lora_B[names[0]]
    return steps.Adapter(a._parameters, b._parameters, len(a.weight), layer.scaling, names[0])


def _adds_scaled_product(layer: Any, names: list[str]) -> bool:
    """Runs the layer's own code on a shallow copy, with simple functions in place of its three matrices."""

    def stand_in(function: Any) -> nn.Module:
        module = nn.Module()
        vars(module).update(forward=function, weight=x)
        return module

    x = torch.linspace(-2, 3, 8, device="cpu", dtype=torch.float32)[None]
    copied = object.__new__(type(layer))
    vars(copied).update(vars(layer), _modules=dict(layer._modules))
    copied._modules["base_layer"] = stand_in(Tensor.sin)
    for part, function in (("lora_A", Tensor.cos), ("lora_B", Tensor.exp)):
        copied._modules[part] = nn.ModuleDict(dict.fromkeys(getattr(layer, part), stand_in(function)))
    expected = x.sin() + sum(layer.scaling[name] * x.cos().exp() for name in names)
    try:
        return agree(copied.forward(x), expected, 1e-5)
    except Exception:  # code that has replaced PEFT's may raise anything here
        return False
