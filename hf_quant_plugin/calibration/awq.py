"""AWQ on one block: searching for scales and clips, and applying them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from ..methods.awq import clip_weight, search_clip, search_scale
from ..methods.rtn import rtn
from ..nn.convert import LINEAR_KINDS, matrix_shape
from ..structure.blocks import input_groups
from ..structure.folds import Fold, FoldFinder
from ..tensor.weight import Scheme
from .awq_experts import fellow_readers, folds_by_expert, stacks_in_order
from .awq_results import AwqResults, Scaling
from .experts import SplitExperts
from .replay import Stream
from .visit import BlockContext, Hessian, install, matrix

_NO_SITE = "not scaled: no place to fold a scale leaves the block's output unchanged"
# Of the layers that share a scale. More than this are experts, and some stand for all.
_MOST_SEARCHED = 8


def _fold_safely(visit: BlockContext, finder: FoldFinder, folds: Sequence[tuple[Fold, Tensor]]) -> bool:
    """The real scales are checked too: a clamp may bind at one, or a weight overflow the model's dtype."""
    limit = torch.finfo(visit.replay.dtype).max
    fits = all(value.abs().max() <= limit for fold, scale in folds for value in fold.folded(scale).values())
    if holds := fits and finder.holds(folds):
        for fold, scale in folds:
            fold.apply(scale)
    return holds


def search_block(visit: BlockContext, shared: Collection[nn.Module]) -> tuple[Stream, AwqResults]:
    """Leaves the block scaled, but not clipped or rounded."""
    linear = [module for module in visit.block.modules() if isinstance(module, LINEAR_KINDS)]
    # A dense layer beside the packed ones, such as a router, must take the scale too.
    groups = [group for group in input_groups(visit.probe, linear) if any(layer in visit.schemes for layer in group)]
    sums = {group[0]: Hessian(matrix_shape(group[0])[1], visit.replay.device) for group in groups}
    following = visit.dense_pass(sums, lambda layer, _, x: sums[layer].add(x))
    for each in sums.values():
        each.add_other_ranks()
    groups = [group for group in groups if sums[group[0]].tokens]
    hessians = {group[0]: sums[group[0]].matrix() for group in groups}
    finder, results = FoldFinder(visit.block, visit.probe, shared), AwqResults()

    def best_scale(fold: Fold) -> Tensor:
        layers = [(matrix(layer), visit.schemes[layer]) for layer in fold.consumers if layer in visit.schemes]
        first, *others = (hessians[layer] for layer in fold.consumers if layer in hessians)
        return search_scale(layers[:: math.ceil(len(layers) / _MOST_SEARCHED)], sum(others, first), fold.shared)

    def scale_at(folds: Sequence[Fold | None]) -> None:
        found = [(fold, best_scale(fold)) for fold in folds if fold and hessians.keys() & fold.consumers]
        for fold, scale in found if found and _fold_safely(visit, finder, found) else ():
            for layer in hessians.keys() & fold.consumers:
                hessians[layer].div_(scale).div_(scale[:, None])
            names = tuple(visit.names[layer] for layer in fold.consumers)
            results.scalings.append(Scaling(visit.names[fold.producer], names, scale.cpu()))

    stacks = stacks_in_order(finder, visit.block)
    readers = {stack: fellow_readers(finder, stack, stacks) for stack in stacks}
    with_experts = {layer for stack in stacks for layer in (*stack, *readers[stack])}
    for group in groups:
        if group[0] not in with_experts:
            scale_at([finder.find(group)])
    for together in dict.fromkeys(tuple(layers) for layers in readers.values() if layers):
        scale_at([finder.find(together)])
    for stack in stacks:
        if not readers[stack]:
            scale_at(folds_by_expert(finder, stack, stacks))
    for group in groups:
        for layer in (layer for layer in group if layer in visit.schemes):
            limits = search_clip(matrix(layer), visit.schemes[layer], hessians[group[0]])
            results.clips[visit.names[layer]] = limits.cpu()
    return following, results


def apply_scalings(visit: BlockContext, results: AwqResults, shared: Collection[nn.Module]) -> dict[nn.Module, Tensor]:
    """Folds the block's saved scales. Gives those that cannot be folded, by layer."""
    modules = {visit.names[module]: module for module in visit.block.modules()}
    finder = FoldFinder(visit.block, visit.probe, shared)
    stacks = stacks_in_order(finder, visit.block)
    stack_of = {visit.names[layer]: stack for stack in stacks for layer in stack}
    unfolded: dict[nn.Module, Tensor] = {}
    own = [scaling for scaling in results.scalings if all(name in modules for name in scaling.consumers)]
    # The scalings of one stack's experts are verified together, and any other alone.
    for key, run in groupby(own, lambda scaling: stack_of.get(scaling.consumers[0], id(scaling))):
        by_expert = {f.consumers[0]: f for f in folds_by_expert(finder, key, stacks)} if key in stacks else {}
        folds: list[tuple[Any, Tensor]] = []
        scaled = []
        for producer, names, scale in run:
            consumers, scale = [modules[name] for name in names], scale.to(visit.replay.device)
            fold = by_expert.get(consumers[0]) if len(consumers) == 1 else None
            if not fold and producer in modules:
                fold = finder.find(consumers, modules[producer])
            folds.append((fold, scale))
            scaled += [(layer, scale) for layer in consumers]
        if not (all(fold for fold, _ in folds) and _fold_safely(visit, finder, folds)):
            for layer, scale in scaled:
                unfolded[layer] = unfolded.get(layer, 1.0) * scale
    return unfolded


def round_block(visit: BlockContext, results: AwqResults, unfolded: dict[nn.Module, Tensor]) -> None:
    scaled = {name for scaling in results.scalings for name in scaling.consumers}
    experts = {layer for stack in visit.block.modules() if isinstance(stack, SplitExperts) for layer in stack}
    for layer, scheme in visit.schemes.items():
        name, weight = visit.names[layer], matrix(layer)
        is_unreached_expert = layer in experts and name not in results.clips and layer not in unfolded
        if is_unreached_expert or (name not in scaled and name not in results.clips):
            continue
        if layer in unfolded:
            weight = weight * unfolded[layer]
            visit.notes[name] = "its saved scale cannot be folded, so it is kept as an input scale"
        elif name not in scaled:
            visit.notes[name] = _NO_SITE
        if name in results.clips:
            weight = clip_weight(weight, results.clips[name].to(weight.device), scheme.group_size)
        install(layer, replace(rtn(weight, scheme), input_scale=1 / unfolded[layer] if layer in unfolded else None))


def check_results(results: AwqResults, model: Any, schemes: dict[str, Scheme]) -> None:
    """Before any work: saved results must be this model's, at this group size."""
    modules = dict(model.named_modules())

    def shape_of(name: str) -> tuple[int, int]:
        if getattr(getattr(modules.get(name), "weight", None), "ndim", 0) != 2:  # a router may be no nn.Linear
            raise ValueError(f"awq_results names {name!r}, which is not a linear layer of this model. Are they for it?")
        return matrix_shape(modules[name])

    if not results.scalings and not results.clips:
        raise ValueError("awq_results holds no scales and no clips.")
    for _, consumers, scale in results.scalings:
        for name in consumers:
            if shape_of(name)[1] != len(scale):
                raise ValueError(f"awq_results has {len(scale)} scales, which does not fit {name}.")
    for name, limits in results.clips.items():
        out_features, in_features = shape_of(name)
        if name in schemes and limits.shape != (out_features, -(-in_features // schemes[name].group_size), 2):
            raise ValueError(
                f"awq_results clips {name} in {limits.shape[0]} rows of {limits.shape[1]} groups, which does not fit "
                f"[{out_features}, {in_features}] at group_size={schemes[name].group_size}. Use that of the search."
            )
