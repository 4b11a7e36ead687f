"""Switches fusion on and off for a whole model."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from typing import cast

import torch
from torch import nn
from transformers import PreTrainedModel

from ..compat.attention import using_portable_attention
from ..kernels import cpu
from ..nn.layer import QuantLayer
from ..structure.vocabulary import find_output_embeddings
from .calls import Call, NotFusable, classify_call, parameters_of
from .dependencies import Dependencies
from .dispatch import FusionState, make_fused_class
from .modules import is_adapted, is_linear, is_packed, original_class, walk
from .plan import MixturePlan, Part, ProgramPlan
from .probe.candidates import guess_part, looks_like_experts, takes_mask
from .probe.experts import make_experts_arguments
from .probe.isolation import run_isolated
from .probe.mlp import make_mlp_arguments
from .probe.plans import UNKNOWN, Outcome, find_plan
from .probe.survey import Arguments, Survey, survey_model
from .runtime import chain

_LISTS = (nn.ModuleList, nn.Sequential)
_NO_OUTCOME = Outcome(None, None, Dependencies())


def fuse(model: PreTrainedModel) -> None:
    """Gives a fused class to each module that passes its probe, and records the reason for each that fails."""
    candidates = {name: module for name, module in model.named_modules() if _is_candidate(module)}
    with using_portable_attention(model):  # the survey runs on the CPU
        survey = _try_survey(model, list(candidates.values()))
    listed = {item for each in model.modules() if isinstance(each, _LISTS) for item in each}
    reasons = {}
    for name, module in candidates.items():
        part, outcome = guess_part(module, module in listed), _NO_OUTCOME
        try:
            if part:
                outcome = _check_fusable(part, module, survey, model.dtype)
        except NotFusable as error:
            reasons[name] = f"{part} not fused: {error}"
            part = None
        _install(module, part, _find_layers_sharing_an_input(module, survey), outcome)
    for owner in model.modules():
        if _loops_over_fused_blocks(owner, listed) and chain.begin_pass not in owner._forward_pre_hooks.values():
            owner.register_forward_pre_hook(chain.begin_pass)
            owner.register_forward_hook(chain.end_pass, always_call=True)
    vars(model)["_not_fused"] = reasons
    head = find_output_embeddings(model)
    if type(head) is nn.Linear and cpu.ISAS:
        head.__class__ = cast(type[nn.Linear], make_fused_class(nn.Linear))


def unfuse(model: nn.Module) -> None:
    """Gives every module its original class back."""
    for module in model.modules():
        module.__class__ = original_class(module)
        vars(module).pop("_fusion", None)
        vars(module).pop("_not_fused", None)
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (chain.begin_pass, chain.end_pass)]:
                del hooks[key]
                module._forward_hooks_always_called.pop(key, None)


def has_fused_attention(model: nn.Module) -> bool:
    return any(_part_of(module) in ("block", "attention") for module in model.modules())


def _part_of(module: nn.Module) -> Part | None:
    state: FusionState | None = vars(module).get("_fusion")
    return state.part if state else None


def _loops_over_fused_blocks(module: nn.Module, listed: Collection[nn.Module]) -> bool:
    """A block may hold a list of smaller ones, and a hook would keep it from running fused."""
    lists = [child for child in module.children() if isinstance(child, _LISTS)]
    has_blocks = any(sum(_part_of(item) == "block" for item in each) > 1 for each in lists)
    return has_blocks and module not in listed


def _is_candidate(module: nn.Module) -> bool:
    return (
        not isinstance(module, PreTrainedModel | QuantLayer)
        and not is_adapted(module)
        and any(map(is_packed, module.modules()))
    )


def _try_survey(model: PreTrainedModel, candidates: list[nn.Module]) -> Survey:
    if not any(map(takes_mask, candidates)):  # only the calls of attention and of blocks must be learnt
        return Survey()
    try:
        return run_isolated(lambda: survey_model(model, set(candidates)))
    except Exception:  # the model's own code may raise anything on made-up values
        logging.getLogger(__name__).debug("The survey of %s failed.", type(model).__name__, exc_info=True)
        if _takes_more_than_text(model):
            return Survey(failure="the model cannot run on text alone, and this module takes more than a mask")
        return Survey(failure="the model's code cannot run without its weights, which fusion's check needs")


def _takes_more_than_text(model: PreTrainedModel) -> bool:
    return model.main_input_name != "input_ids" or "pixel_values" in parameters_of(type(model).forward)


def _check_fusable(part: Part, module: nn.Module, survey: Survey, dtype: torch.dtype) -> Outcome:
    """Probes the module with a typical call. Returns its plan, or raises `NotFusable`."""
    args, kwargs = survey.calls.get(module) or _make_up_arguments(part, module, dtype)
    call = Call.bind(original_class(module).forward, args, kwargs)
    outcome = find_plan(part, module, call, classify_call(args, kwargs))
    if outcome.reason == UNKNOWN and module not in survey.calls and part in ("block", "attention"):
        raise NotFusable(survey.failure or "the model does not use it for plain text, and it takes more than a mask")
    if outcome.reason:
        raise NotFusable(outcome.reason)
    return outcome


def _make_up_arguments(part: Part, module: nn.Module, dtype: torch.dtype) -> Arguments:
    """For a module that the survey did not reach: hidden states, and None for whatever else it must be given."""
    if part == "experts":
        return Arguments(make_experts_arguments(module, dtype), {})
    if part == "MLP":
        return Arguments(make_mlp_arguments(module, dtype), {})
    if part == "mixture":
        width = make_experts_arguments(next(filter(looks_like_experts, module.children())), dtype)[0].shape[-1]
    else:
        width = Counter(each.quant.in_features for each in module.modules() if is_packed(each)).most_common(1)[0][0]
    others = list(parameters_of(original_class(module).forward).values())[1:]
    required = [each.name for each in others if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD]
    return Arguments((torch.zeros(1, 2, width, dtype=dtype, device="cpu"),), dict.fromkeys(required))


def _find_layers_sharing_an_input(module: nn.Module, survey: Survey) -> tuple[str, ...]:
    """Returns the largest group of the module's own layers that were given the same tensor in the survey."""
    groups = defaultdict(list)
    for name, child in module.named_children():
        if is_linear(child) and child in survey.layer_inputs:
            tensor, version = survey.layer_inputs[child]
            groups[id(tensor), version].append(name)
    largest: list[str] = max(groups.values(), key=len, default=[])
    return tuple(largest) if len(largest) > 1 else ()


def _install(module: nn.Module, part: Part | None, sharing_input: tuple[str, ...], outcome: Outcome) -> None:
    if part:
        layers = tuple(name for name, inner in walk(module) if is_packed(inner) or is_adapted(inner))
        bodies = [step.body for step in outcome.plan.steps] if isinstance(outcome.plan, ProgramPlan) else []
        called = tuple(each.module for each in bodies if isinstance(each, MixturePlan) and not each.formula)
        state = FusionState(part, layers, sharing_input, called)
    elif sharing_input:
        state = FusionState(None, sharing_input, sharing_input)
    else:
        return
    state.dependencies_at_load = outcome.dependencies
    vars(module)["_fusion"] = state
    module.__class__ = make_fused_class(cast(Hashable, original_class(module)))
