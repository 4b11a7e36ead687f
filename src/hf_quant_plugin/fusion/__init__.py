"""Runs blocks, attention and MLPs in a few native calls, where a probe shows that this gives the same result.

docs/fusion.md describes what is recognised, and how.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..kernels import cpu
from .block import find_block, looks_like_block
from .calls import Call, Unverified, form
from .dispatch import Finder, Fusion, fused_class, verified
from .find_attention import find_attention, looks_like_attention, takes_mask
from .guard import obstacle
from .mlp import find_mlp, looks_like_mlp
from .probe import is_linear, original_class
from .survey import Survey, survey_model

_NAMES: dict[Finder | None, str] = {find_block: "block", find_attention: "attention", find_mlp: "MLP"}


def _finder(module: nn.Module) -> Finder | None:
    if looks_like_block(module):
        return find_block
    if looks_like_attention(module):
        return find_attention
    return find_mlp if looks_like_mlp(module) and not takes_mask(module) else None


def _is_model(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel)


def _sharing_an_input(module: nn.Module, survey: Survey) -> tuple[str, ...]:
    groups = defaultdict(list)
    for name, child in module.named_children():
        if is_linear(child) and child in survey.inputs:
            x, version = survey.inputs[child]
            groups[id(x), version].append(name)
    return tuple(max((names for names in groups.values() if len(names) > 1), key=len, default=()))


def fuse(model: Any) -> None:
    """Changes the class of each module that passes its probe, and keeps the reason where one does not."""
    parents = {name: module for name, module in model.named_modules() if any(map(is_linear, module.modules()))}
    finders = {
        module: _finder(module) for module in parents.values() if not is_linear(module) and not _is_model(module)
    }
    survey, failure = Survey(), "the model does not call it"
    try:
        survey = survey_model(model, finders) if any(map(takes_mask, finders)) else survey
    except Exception as error:  # the model's own code may raise anything on made-up values
        failure = f"the model cannot be probed ({type(error).__name__}: {error!s:.80})"
    reasons = {}
    for name, module in parents.items():
        if module not in finders:
            continue
        find, shared = finders[module], _sharing_an_input(module, survey)
        try:
            if find:
                _probe(find, module, survey, failure, model.dtype)
        except Unverified as error:
            find, reasons[name] = None, f"{_NAMES[find]} not fused: {error}"
        if find or shared:
            vars(module)["_fusion"] = Fusion(find, () if find is find_mlp else shared)
            module.__class__ = fused_class(type(module))
    vars(model)["_not_fused"] = reasons
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and cpu.ISAS:
        head.__class__ = fused_class(nn.Linear)


def _probe(find: Finder, module: Any, survey: Survey, failure: str, dtype: torch.dtype) -> None:
    if module in survey.calls:
        args, kwargs = survey.calls[module]
    elif find is find_mlp:  # it takes one tensor, so there is no call to learn
        width = next(filter(is_linear, module.children())).quant.in_features
        args, kwargs = (torch.zeros(1, 1, width, dtype=dtype, device="cpu"),), {}
    else:
        raise Unverified(failure)
    with torch.no_grad():
        verified(find, module, Call.bind(original_class(module).forward, args, kwargs), form(args, kwargs))


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        module.__class__ = original_class(module)
        vars(module).pop("_fusion", None)
        vars(module).pop("_not_fused", None)


def notes(model: nn.Module) -> dict[nn.Module, str]:
    """For each packed layer: the largest part that it runs fused in, and why it is in no larger one."""
    found: dict[nn.Module, str] = {}
    reasons: dict[nn.Module, str] = {}
    for owner in model.modules():
        recorded = vars(owner).get("_not_fused", {})
        reasons |= (
            {module: recorded[name] for name, module in owner.named_modules() if name in recorded} if recorded else {}
        )
    _add_notes(model, reasons, None, found)
    return found


def _add_notes(module: Any, reasons: Mapping[nn.Module, str], why: str | None, found: dict[nn.Module, str]) -> None:
    """`why` is the reason of the nearest module around this one that has one."""
    fusion, layers = vars(module).get("_fusion"), [each for each in module.modules() if is_linear(each)]
    why = reasons.get(module, why)
    if fusion and layers:
        weights = [layer.resident() for layer in layers]
        on_cpu, name = all(w.is_tiled for w in weights), _NAMES.get(fusion.find)
        on_gpu = all(w.qweight.is_cuda for w in weights)
        hindrance = obstacle(module) or _replaced(module, fusion)
        if name and not hindrance and (on_cpu or (on_gpu and name == "MLP")):
            found |= dict.fromkeys(layers, f"{name}; {why}" if why else name)
            return
        if on_gpu and not hindrance:
            found |= dict.fromkeys((getattr(module, each) for each in fusion.shared), "merged with its neighbours")
        elif name:
            why = f"{name} not fused: {hindrance or 'its weights do not run on the C kernel'}"
    if is_linear(module) and why:
        found.setdefault(module, why)
    for child in module.children():
        _add_notes(child, reasons, why, found)


def _replaced(module: nn.Module, fusion: Fusion) -> str | None:
    return "a module in it was replaced" if fusion.find and _finder(module) is not fusion.find else None
