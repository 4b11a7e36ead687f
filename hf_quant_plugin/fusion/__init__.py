"""Runs blocks, attention, MLPs and experts in a few native calls, where a probe shows that this gives the same result.

docs/fusion.md describes what is recognised, and how.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..kernels import cpu
from ..nn.layer import QuantLayer
from .block import find_block, looks_like_block
from .calls import Call, Unverified, form
from .describe import PARTS, notes
from .dispatch import Finder, Fusion, fused_class, verified
from .experts import example_call, find_experts, looks_like_experts
from .find_attention import find_attention, looks_like_attention, takes_mask
from .mlp import find_mlp, looks_like_mlp
from .probe import is_linear, is_packed, original_class
from .survey import Survey, survey_model

__all__ = ["fuse", "notes", "unfuse"]


def _finder(module: nn.Module) -> Finder | None:
    if looks_like_block(module):
        return find_block
    if looks_like_attention(module):
        return find_attention
    if looks_like_experts(module):
        return find_experts
    return find_mlp if looks_like_mlp(module) and not takes_mask(module) else None


def _sharing_an_input(module: nn.Module, survey: Survey) -> tuple[str, ...]:
    groups = defaultdict(list)
    for name, child in module.named_children():
        if is_linear(child) and child in survey.inputs:
            x, version = survey.inputs[child]
            groups[id(x), version].append(name)
    largest: list[str] = max(groups.values(), key=len, default=[])
    return tuple(largest) if len(largest) > 1 else ()


def fuse(model: Any) -> None:
    """Changes the class of each module that passes its probe, and keeps the reason where one does not."""
    parents = {name: module for name, module in model.named_modules() if any(map(is_packed, module.modules()))}
    finders = {each: _finder(each) for each in parents.values() if not isinstance(each, PreTrainedModel | QuantLayer)}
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
            find, reasons[name] = None, f"{PARTS[find]} not fused: {error}"
        if find or shared:
            layers = tuple(each for each, inner in module.named_modules() if is_packed(inner)) if find else shared
            vars(module)["_fusion"] = Fusion(find, layers, () if find is find_mlp else shared)
            module.__class__ = fused_class(module.__class__)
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
    elif find is find_experts:
        args, kwargs = example_call(module, dtype), {}
    else:
        raise Unverified(failure)
    with torch.no_grad():
        verified(find, module, Call.bind(original_class(module).forward, args, kwargs), form(args, kwargs))


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        module.__class__ = original_class(module)
        vars(module).pop("_fusion", None)
        vars(module).pop("_not_fused", None)
