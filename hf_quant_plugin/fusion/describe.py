"""Says, for `report`, what each layer is fused into."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .block import find_block
from .dispatch import Finder
from .experts import find_experts
from .find_attention import find_attention
from .mixture import looks_like_mixture
from .mlp import find_mlp
from .probe import is_packed

PARTS: dict[Finder | None, str] = {
    find_block: "block",
    find_attention: "attention",
    find_mlp: "MLP",
    find_experts: "experts",
}


def notes(model: nn.Module) -> dict[nn.Module, str]:
    """For each packed layer: the largest part that it runs fused in, and why it is in no larger one."""
    found: dict[nn.Module, str] = {}
    reasons: dict[nn.Module, str] = {}
    for owner in model.modules():
        if recorded := vars(owner).get("_not_fused"):
            reasons |= {module: recorded[name] for name, module in owner.named_modules() if name in recorded}
    _add_notes(model, reasons, None, found)
    return found


def _add_notes(module: Any, reasons: Mapping[nn.Module, str], why: str | None, found: dict[nn.Module, str]) -> None:
    """`why` is the reason of the nearest module around this one that has one."""
    why = reasons.get(module, why)
    if fusion := vars(module).get("_fusion"):
        layers: list[Any] = [each for each in module.modules() if is_packed(each)]
        weights, part = [layer.resident() for layer in layers], PARTS.get(fusion.find)
        on_cpu, on_gpu = all(w.is_tiled for w in weights), all(w.qweight.is_cuda for w in weights)
        hindrance = fusion.obstacle(module)
        if part and not hindrance and (on_cpu or (on_gpu and part == "MLP")):
            called = [child for child in module.children() if part == "block" and looks_like_mixture(child)]
            apart = {each for child in called for each in child.modules()}
            found |= {layer: f"{part}; {why}" if why else part for layer in layers if layer not in apart}
            for child in called:
                _add_notes(child, reasons, why, found)
            return
        if on_gpu and not hindrance:
            found |= dict.fromkeys(map(module.get_submodule, fusion.shared), "merged with its neighbours")
        elif part:
            why = f"{part} not fused: {hindrance or 'its weights do not run on the C kernel'}"
    if is_packed(module) and why:
        found.setdefault(module, why)
    for child in module.children():
        _add_notes(child, reasons, why, found)
