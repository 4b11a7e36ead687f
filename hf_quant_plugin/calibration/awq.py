"""AWQ on one block: searching for scales and clips, and applying them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor, nn

from ..methods.awq import clip_weight, round_scaled, search_clip, search_scale
from ..nn.convert import LINEAR_KINDS, matrix_shape
from ..structure.blocks import input_groups
from ..structure.folds import Fold, FoldFinder
from .awq_experts import fellow_readers, folds_by_expert, stacks_in_order
from .awq_results import AwqResults, Scaling
from .block_context import BlockContext
from .experts import SplitExperts
from .layers import install, weight_matrix
from .replay import Stream
from .statistics import Hessian

_NO_SITE = "not scaled: no place to fold a scale leaves the block's output unchanged"
_NOT_FOLDED = "its saved scale cannot be folded, so it is kept as an input scale"
# The most layers that one scale is searched on. Only experts share a scale among more, and a sample stands for them.
_MOST_SEARCHED = 8


def search_block(context: BlockContext, tied: Collection[nn.Module]) -> tuple[Stream, AwqResults]:
    """Folds the best scales into the block, and finds its clips, but does not clip or round it.

    No scale is folded into a module of `tied`. Returns the block's dense outputs, and what the search found.
    """
    linear = [module for module in context.block.modules() if isinstance(module, LINEAR_KINDS)]
    # A dense layer beside the packed ones, such as a router, must take the scale too.
    groups = [group for group in input_groups(context.probe, linear) if context.schemes.keys() & group]
    outputs, hessians = _collect_hessians(context, [group[0] for group in groups])
    groups = [group for group in groups if group[0] in hessians]

    search = _ScaleSearch(context, FoldFinder(context.block, context.probe, tied), hessians)
    search.scale_block(groups)
    clips = {}
    for group in groups:
        for layer in group:
            if scheme := context.schemes.get(layer):
                clips[context.names[layer]] = search_clip(weight_matrix(layer), scheme, hessians[group[0]]).cpu()
    return outputs, AwqResults(search.scalings, clips)


def _collect_hessians(context: BlockContext, layers: list[nn.Module]) -> tuple[Stream, dict[nn.Module, Tensor]]:
    """Returns the block's dense outputs, and the Hessian of each of `layers` that any token reaches."""
    sums = {layer: Hessian(matrix_shape(layer)[1], context.replay.device) for layer in layers}
    outputs = context.run_dense(sums, lambda layer, _, x: sums[layer].add(x))
    for hessian in sums.values():
        hessian.add_other_ranks()
    return outputs, {layer: hessian.matrix() for layer, hessian in sums.items() if hessian.tokens}


class _ScaleSearch:
    """Searches for each scale of a block and folds it, keeping the Hessians in step with the scaled inputs."""

    def __init__(self, context: BlockContext, finder: FoldFinder, hessians: dict[nn.Module, Tensor]) -> None:
        self.context = context
        self.finder = finder
        self.hessians = hessians  # by the first layer of each group that shares an input
        self.scalings: list[Scaling] = []

    def scale_block(self, groups: list[list[nn.Module]]) -> None:
        """Scales the ordinary layers, then the experts that read the hidden state, then the later experts."""
        finder = self.finder
        stacks = stacks_in_order(finder, self.context.block)
        readers = {stack: fellow_readers(finder, stack, stacks) for stack in stacks}
        with_experts = {layer for stack in stacks for layer in (*stack, *readers[stack])}
        for group in groups:
            if group[0] not in with_experts:
                self._scale_at([finder.find(group)])
        for together in dict.fromkeys(tuple(layers) for layers in readers.values() if layers):
            self._scale_at([finder.find(together)])
        for stack in stacks:
            if not readers[stack]:
                self._scale_at(folds_by_expert(finder, stack, stacks))

    def _scale_at(self, folds: Sequence[Fold | None]) -> None:
        reached = [fold for fold in folds if fold and self.hessians.keys() & fold.consumers]
        scaled = [(fold, self._best_scale(fold)) for fold in reached]
        if not scaled or not _fold_if_safe(self.context, self.finder, scaled):
            return
        names = self.context.names
        for fold, scale in scaled:
            for layer in self.hessians.keys() & fold.consumers:
                self.hessians[layer].div_(scale).div_(scale[:, None])
            consumers = tuple(names[layer] for layer in fold.consumers)
            self.scalings.append(Scaling(names[fold.producer], consumers, scale.cpu()))

    def _best_scale(self, fold: Fold) -> Tensor:
        schemes = self.context.schemes
        layers = [(weight_matrix(layer), schemes[layer]) for layer in fold.consumers if layer in schemes]
        first, *others = (self.hessians[layer] for layer in fold.consumers if layer in self.hessians)
        stride = math.ceil(len(layers) / _MOST_SEARCHED)
        return search_scale(layers[::stride], sum(others, first), fold.average_shared)


def _fold_if_safe(context: BlockContext, finder: FoldFinder, folds: Sequence[tuple[Fold, Tensor]]) -> bool:
    """Applies all of the folds or none, and returns whether it did.

    A fold that held for a trial scale may fail for the real one: a clamp may bind, or a weight overflow its dtype.
    """
    limit = torch.finfo(context.workspace.dtype).max
    fits = all(value.abs().max() <= limit for fold, scale in folds for value in fold.new_values(scale).values())
    if not fits or not finder.holds(folds):
        return False
    for fold, scale in folds:
        fold.apply(scale)
    return True


def apply_scalings(context: BlockContext, results: AwqResults, tied: Collection[nn.Module]) -> dict[nn.Module, Tensor]:
    """Folds the block's saved scales. Returns those that cannot be folded, by the layer whose inputs they scale."""
    modules = {context.names[module]: module for module in context.block.modules()}
    finder = FoldFinder(context.block, context.probe, tied)
    stacks = stacks_in_order(finder, context.block)
    stack_of = {context.names[layer]: stack for stack in stacks for layer in stack}
    in_this_block = [scaling for scaling in results.scalings if modules.keys() >= set(scaling.consumers)]
    unfolded: dict[nn.Module, Tensor] = {}
    # The scalings of one stack's experts are verified together, and any other alone.
    for key, neighbours in groupby(in_this_block, lambda scaling: stack_of.get(scaling.consumers[0], id(scaling))):
        expert_folds = folds_by_expert(finder, key, stacks) if isinstance(key, SplitExperts) else []
        by_expert = {fold.consumers[0]: fold for fold in expert_folds}
        scalings = [each._replace(scale=each.scale.to(context.replay.device)) for each in neighbours]
        folds = [(fold, each.scale) for each in scalings if (fold := _find_fold(each, finder, modules, by_expert))]
        if len(folds) == len(scalings) and _fold_if_safe(context, finder, folds):
            continue
        for scaling in scalings:
            for name in scaling.consumers:
                unfolded[modules[name]] = unfolded.get(modules[name], 1.0) * scaling.scale
    return unfolded


def _find_fold(
    scaling: Scaling, finder: FoldFinder, modules: Mapping[str, nn.Module], by_expert: Mapping[nn.Module, Fold]
) -> Fold | None:
    consumers = [modules[name] for name in scaling.consumers]
    if len(consumers) == 1 and consumers[0] in by_expert:
        return by_expert[consumers[0]]
    return finder.find(consumers, modules[scaling.producer]) if scaling.producer in modules else None


def round_block(context: BlockContext, results: AwqResults, unfolded: Mapping[nn.Module, Tensor]) -> None:
    """Clips and packs the layers that `results` covers. A scale in `unfolded` becomes the layer's input scale."""
    scaled = {name for scaling in results.scalings for name in scaling.consumers}
    experts = {layer for stack in context.block.modules() if isinstance(stack, SplitExperts) for layer in stack}
    for layer, scheme in context.schemes.items():
        name = context.names[layer]
        is_unreached_expert = layer in experts and name not in results.clips and layer not in unfolded
        if is_unreached_expert or (name not in scaled and name not in results.clips):
            continue
        weight, input_scale = weight_matrix(layer), None
        if layer in unfolded:
            weight, input_scale = weight * unfolded[layer], 1 / unfolded[layer]
            context.workspace.notes[name] = _NOT_FOLDED
        elif name not in scaled:
            context.workspace.notes[name] = _NO_SITE
        if name in results.clips:
            weight = clip_weight(weight, results.clips[name].to(weight.device), scheme.group_size)
        install(layer, replace(round_scaled(weight, scheme), input_scale=input_scale))
