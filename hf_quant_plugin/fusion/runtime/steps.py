"""Binds the parts of a plan to a module's tensors, as the steps that the C kernel reads."""

from collections.abc import Iterable

import torch
from torch import nn

from ...kernels.cpu import steps
from ..modules import is_adapted, linear_of
from ..plan import AttentionPlan, ExpertsPlan, MixturePlan, MlpPlan, NormPlan, ResidualPlan
from .adapters import bind_adapter


def bind_layers(names: Iterable[str], parent: nn.Module) -> tuple[steps.AnyLayer, ...]:
    return tuple(_bind_layer(parent.get_submodule(name)) for name in names)


def _bind_layer(module: nn.Module) -> steps.AnyLayer:
    if (layer := linear_of(module)) is None:
        assert isinstance(module, nn.Linear)
        return steps.DenseLayer(module._parameters, *module.weight.shape)
    return steps.Layer(layer._parameters, vars(layer.quant), bind_adapter(module) if is_adapted(module) else None)


def bind_norm(plan: NormPlan | None, parent: nn.Module) -> steps.Norm | None:
    if plan is None:
        return None
    parameters = parent.get_submodule(plan.module)._parameters
    return steps.Norm(parameters, plan.weight, plan.bias, plan.width, plan.eps, plan.offset, plan.centre)


def bind_residual(plan: ResidualPlan | None, block: nn.Module) -> steps.Residual | None:
    if plan is None:
        return None
    before, after, post = (bind_norm(each, block) for each in (plan.before, plan.after, plan.post))
    return steps.Residual(before, after, plan.factor, post)


def bind_mlp(plan: MlpPlan, parent: nn.Module) -> steps.Mlp:
    down = _bind_layer(parent.get_submodule(plan.down))
    return steps.Mlp(bind_layers(plan.gate_up, parent), steps.ACTIVATIONS.index(plan.activation), (down,))


def bind_attention(plan: AttentionPlan, parent: nn.Module, projects: int) -> steps.Attention:
    layout, rotary, scores = plan.layout, plan.rotary, plan.scores
    names = {steps.PROJECTS_QUERIES: plan.qkv[:1], steps.PROJECTS_KEYS_AND_VALUES: plan.qkv[1:]}.get(projects, plan.qkv)
    return steps.Attention(
        projects,
        bind_layers(names, parent),
        (_bind_layer(parent.get_submodule(plan.output)),),
        layout.heads,
        layout.key_heads,
        layout.head_dim,
        steps.Scores(scores.scale, scores.cap, scores.is_causal, 0.0 if scores.uses_sdpa else torch.nan),
        bind_norm(plan.query_norm, parent),
        bind_norm(plan.key_norm, parent),
        steps.ROTARY_STYLES.index(rotary.style) if rotary else 0,
        rotary.rotary_dim if rotary else 0,
    )


def bind_experts(plan: ExpertsPlan, holder: nn.Module) -> steps.Experts | None:
    """Returns None for experts whose inputs are reordered, which the kernel does not take."""
    layers = [vars(holder)[name].layer for name in (plan.gate_up, plan.down)]
    if any(layer.order is not None for layer in layers):
        return None
    gate_up, down = (steps.Stack(each._parameters, vars(each.quant), each.layout.height) for each in layers)
    return steps.Experts(gate_up, steps.ACTIVATIONS.index(plan.activation), down)


def bind_mixture(plan: MixturePlan, parent: nn.Module) -> steps.Mixture | None:
    """Returns None if the module must be called instead."""
    module, formula = parent.get_submodule(plan.module), plan.formula
    if not formula or not (experts := bind_experts(formula.experts, module.get_submodule(formula.experts_module))):
        return None
    router = formula.router
    bias, choice_bias, shared_gate = (
        _bind_entry(name, module) if name else None for name in (router.bias, router.choice_bias, formula.shared_gate)
    )
    choice = (router.is_sigmoid, router.groups, router.chosen_groups, router.chosen, router.normalises, router.factor)
    shared_expert = bind_mlp(formula.shared_expert, module) if formula.shared_expert else None
    bound_router = steps.Router(_bind_entry(router.weight, module), bias, choice_bias, *choice)
    return steps.Mixture(bound_router, experts, shared_expert, shared_gate)


def _bind_entry(name: str, parent: nn.Module) -> steps.Entry:
    path, _, key = name.rpartition(".")
    owner = parent.get_submodule(path)
    return steps.Entry(owner._parameters if key in owner._parameters else owner._buffers, key)
