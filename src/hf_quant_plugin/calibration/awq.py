"""AWQ on one block: searching for scales and clips, and applying them."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..formats.awq_results import AwqResults, Scaling
from ..methods import rtn
from ..methods.awq import clipped, search_clip, search_scale
from ..nn.convert import LINEAR_KINDS, matrix_shape
from ..structure.blocks import input_groups
from ..structure.folds import Fold, FoldFinder
from ..weight import Scheme
from .replay import Stream
from .visit import Hessian, Visit, install, matrix

_NO_SITE = "not scaled: no place to fold a scale leaves the block's output unchanged"


def _fold_safely(finder: FoldFinder, fold: Fold, scale: Tensor, dtype: torch.dtype) -> bool:
    """The real scale is checked too: a clamp may bind at it, or a weight overflow the model's dtype."""
    fits = all(value.abs().max() <= torch.finfo(dtype).max for value in fold.folded(scale).values())
    if holds := fits and finder.holds(fold, scale):
        fold.apply(scale)
    return holds


def search_block(visit: Visit, shared: Collection[nn.Module]) -> tuple[Stream, AwqResults]:
    """Leaves the block scaled, but not clipped or rounded."""
    linear = [module for module in visit.block.modules() if isinstance(module, LINEAR_KINDS)]
    # A dense layer beside the packed ones, such as a router, must take the scale too.
    groups = [group for group in input_groups(visit.probe, linear) if any(layer in visit.schemes for layer in group)]
    hessians = {group[0]: Hessian(matrix_shape(group[0])[1], visit.replay.device) for group in groups}
    following = visit.dense_pass(hessians, lambda layer, _, x: hessians[layer].add(x))
    for each in hessians.values():
        each.add_other_ranks()
    groups = [group for group in groups if hessians[group[0]].tokens]

    finder, results = FoldFinder(visit.block, visit.probe, shared), AwqResults()
    for group in groups:
        hessian = hessians[group[0]].matrix()
        layers = [(matrix(layer), visit.schemes[layer]) for layer in group if layer in visit.schemes]
        if fold := finder.find(group):
            scale = search_scale(layers, hessian, fold.shared)
            if _fold_safely(finder, fold, scale, visit.replay.dtype):
                hessian.div_(scale).div_(scale[:, None])
                results.scalings.append(
                    Scaling(visit.names[fold.producer], tuple(map(visit.names.__getitem__, group)), scale.cpu())
                )
    for group in groups:
        for layer in (layer for layer in group if layer in visit.schemes):
            limits = search_clip(matrix(layer), visit.schemes[layer], hessians[group[0]].upper)
            results.clips[visit.names[layer]] = limits.cpu()
    return following, results


def apply_scalings(visit: Visit, results: AwqResults, shared: Collection[nn.Module]) -> dict[nn.Module, Tensor]:
    """Folds the block's saved scales. Gives those that cannot be folded, by layer."""
    modules = {visit.names[module]: module for module in visit.block.modules()}
    finder = FoldFinder(visit.block, visit.probe, shared)
    unfolded: dict[nn.Module, Tensor] = {}
    for producer, names, scale in results.scalings:
        if not all(name in modules for name in names):
            continue
        consumers, scale = [modules[name] for name in names], scale.to(visit.replay.device)
        fold = finder.find(consumers, modules[producer]) if producer in modules else None
        if not (fold and _fold_safely(finder, fold, scale, visit.replay.dtype)):
            unfolded |= {layer: unfolded.get(layer, 1.0) * scale for layer in consumers}
    return unfolded


def round_block(visit: Visit, results: AwqResults, unfolded: dict[nn.Module, Tensor]) -> None:
    scaled = {name for scaling in results.scalings for name in scaling.consumers}
    for layer, scheme in visit.schemes.items():
        name, weight = visit.names[layer], matrix(layer)
        if name not in scaled and name not in results.clips:
            continue
        if layer in unfolded:
            weight = weight * unfolded[layer]
            visit.notes[name] = "its saved scale cannot be folded, so it is kept as an input scale"
        elif name not in scaled:
            visit.notes[name] = _NO_SITE
        if name in results.clips:
            weight = clipped(weight, results.clips[name].to(weight.device), scheme.group_size)
        install(layer, replace(rtn(weight, scheme), input_scale=1 / unfolded[layer] if layer in unfolded else None))


def check_results(results: AwqResults, model: Any, schemes: dict[str, Scheme]) -> None:
    """Before any work: saved results must be this model's, at this group size."""
    modules = dict(model.named_modules())

    def shape_of(name: str) -> tuple[int, int]:
        if not isinstance(modules.get(name), LINEAR_KINDS):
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
