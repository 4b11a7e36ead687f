"""Switches fusion on and off for a whole model."""

import logging
from collections import defaultdict
from collections.abc import Hashable
from typing import cast

import torch
from torch import nn
from transformers import PreTrainedModel

from ..kernels import cpu
from ..nn.layer import QuantLayer
from ..structure.vocabulary import find_output_embeddings
from .calls import Call, NotFusable, classify_call, parameters_of
from .dependencies import Dependencies
from .dispatch import FusionState, make_fused_class
from .modules import is_linear, is_packed, original_class
from .plan import Part
from .probe.candidates import guess_part, takes_mask
from .probe.experts import make_experts_arguments
from .probe.isolation import run_isolated
from .probe.mlp import make_mlp_arguments
from .probe.plans import find_plan
from .probe.survey import Arguments, Survey, survey_model


def fuse(model: PreTrainedModel) -> None:
    """Gives a fused class to each module that passes its probe, and records the reason for each that fails."""
    candidates = {name: module for name, module in model.named_modules() if _is_candidate(module)}
    survey = _try_survey(model, list(candidates.values()))
    reasons = {}
    for name, module in candidates.items():
        part, dependencies = guess_part(module), Dependencies()
        try:
            if part:
                dependencies = _check_fusable(part, module, survey, model.dtype)
        except NotFusable as error:
            reasons[name] = f"{part} not fused: {error}"
            part = None
        _install(module, part, _find_layers_sharing_an_input(module, survey), dependencies)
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


def _is_candidate(module: nn.Module) -> bool:
    return not isinstance(module, PreTrainedModel | QuantLayer) and any(map(is_packed, module.modules()))


def _try_survey(model: PreTrainedModel, candidates: list[nn.Module]) -> Survey:
    if not any(map(takes_mask, candidates)):  # only the calls of attention and of blocks must be learnt
        return Survey()
    try:
        return run_isolated(lambda: survey_model(model, set(candidates)))
    except Exception:  # the model's own code may raise anything on made-up values
        logging.getLogger(__name__).debug("The survey of %s failed.", type(model).__name__, exc_info=True)
        if _takes_more_than_text(model):
            return Survey(failure="fusion supports only models that can run on text alone")
        return Survey(failure="the model's code cannot run without its weights, which fusion's check needs")


def _takes_more_than_text(model: PreTrainedModel) -> bool:
    return model.main_input_name != "input_ids" or "pixel_values" in parameters_of(type(model).forward)


def _check_fusable(part: Part, module: nn.Module, survey: Survey, dtype: torch.dtype) -> Dependencies:
    """Probes the module with a typical call. Returns what its plan rests on, or raises `NotFusable`."""
    args, kwargs = _typical_arguments(part, module, survey, dtype)
    call = Call.bind(original_class(module).forward, args, kwargs)
    outcome = find_plan(part, module, call, classify_call(args, kwargs))
    if outcome.reason:
        raise NotFusable(outcome.reason)
    return outcome.dependencies


def _typical_arguments(part: Part, module: nn.Module, survey: Survey, dtype: torch.dtype) -> Arguments:
    if module in survey.calls:
        return survey.calls[module]
    if part == "MLP":
        return Arguments(make_mlp_arguments(module, dtype), {})
    if part == "experts":
        return Arguments(make_experts_arguments(module, dtype), {})
    raise NotFusable(survey.failure or "the model does not use it for plain text")


def _find_layers_sharing_an_input(module: nn.Module, survey: Survey) -> tuple[str, ...]:
    """Returns the largest group of the module's own layers that were given the same tensor in the survey."""
    groups = defaultdict(list)
    for name, child in module.named_children():
        if is_linear(child) and child in survey.layer_inputs:
            tensor, version = survey.layer_inputs[child]
            groups[id(tensor), version].append(name)
    largest: list[str] = max(groups.values(), key=len, default=[])
    return tuple(largest) if len(largest) > 1 else ()


def _install(module: nn.Module, part: Part | None, sharing_input: tuple[str, ...], dependencies: Dependencies) -> None:
    if part:
        layers = tuple(name for name, inner in module.named_modules() if is_packed(inner))
        state = FusionState(part, layers, () if part == "MLP" else sharing_input)
    elif sharing_input:
        state = FusionState(None, sharing_input, sharing_input)
    else:
        return
    state.dependencies_at_load = dependencies
    vars(module)["_fusion"] = state
    module.__class__ = make_fused_class(cast(Hashable, original_class(module)))
