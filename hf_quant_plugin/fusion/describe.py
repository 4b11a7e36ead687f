"""Says, for `report`, what each layer is fused into."""

from collections.abc import Mapping

from torch import nn

from ..kernels import ops
from .dispatch import FusionState
from .modules import is_packed


def describe_fusion(model: nn.Module) -> dict[nn.Module, str]:
    """Returns a note for each packed layer: the largest fused part that it is in, and why it is in no larger one."""
    reasons: dict[nn.Module, str] = {}
    for owner in model.modules():
        if recorded := vars(owner).get("_not_fused"):
            reasons |= {module: recorded[name] for name, module in owner.named_modules() if name in recorded}
    notes: dict[nn.Module, str] = {}
    _add_notes(model, reasons, None, notes)
    return notes


def _add_notes(
    module: nn.Module, reasons: Mapping[nn.Module, str], reason: str | None, notes: dict[nn.Module, str]
) -> None:
    """Adds the notes of the layers in `module`. `reason` is that of the nearest enclosing module that has one."""
    reason = reasons.get(module, reason)
    state: FusionState | None = vars(module).get("_fusion")
    if state:
        layers = [each for each in module.modules() if is_packed(each)]
        on_cpu = all(layer.resident().is_tiled for layer in layers)
        on_gpu = all(ops.merges_launches(layer.resident()) for layer in layers)
        obstacle = state.explain(module)
        if state.part and not obstacle and (on_cpu or (on_gpu and state.part == "MLP")):
            notes.update(dict.fromkeys(layers, f"{state.part}; {reason}" if reason else state.part))
            for mixture in map(module.get_submodule, state.called_mixtures):  # their layers have their own notes
                for inner in mixture.modules():
                    notes.pop(inner, None)
                _add_notes(mixture, reasons, reason, notes)
            return
        if on_gpu and not obstacle:
            notes.update(dict.fromkeys(map(module.get_submodule, state.sharing_input), "merged with its neighbours"))
        elif state.part:
            reason = f"{state.part} not fused: {obstacle or 'its weights do not run on the C kernel'}"
    if is_packed(module) and reason:
        notes.setdefault(module, reason)
    for child in module.children():
        _add_notes(child, reasons, reason, notes)
