"""GPTQ on one block: each group of layers in turn, seeing the rounding that came before it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.huge_pages import trim_heap
from ..methods.gptq import factorise, gptq
from ..methods.grid import Rounding
from ..structure.blocks import input_groups, watching_inputs
from . import ranks
from .experts import expert_places
from .replay import Stream
from .store import Stored
from .visit import BlockContext, Hessian, as_rows, install, matrix

# Each stage costs a pass. In a block with more groups than this, neighbours share one.
_MOST_STAGES = 12
# Experts do not feed each other, so as many share a stage as this much memory has Hessians for.
_HESSIAN_BYTES = 500_000_000
# glibc maps anything larger afresh, and does not use the room that activations have left on its heap.
_LARGE_BYTES = 32 << 20
# For each input of a layer: the tokens that are enough, and the uncorrelated ones imagined beside fewer.
_ENOUGH_TOKENS, _PRIOR = 4, 0.1
# Other text has other correlations, and wakes inputs that the samples left quiet. So each input is given noise
# of its own, with these shares of its own energy and of the mean.
_OWN_NOISE, _MEAN_NOISE = 0.15, 0.03


class _Seen(Exception):
    pass


class _Statistics:
    """Of one group's inputs: X now, and X0 in the dense model. An expert has no X0, as rounding changes which
    tokens it is sent."""

    def __init__(self, layers: list[nn.Module], is_expert: bool) -> None:
        self.layers, self.is_expert = layers, is_expert
        self.weight = torch.cat([matrix(layer) for layer in layers]) if len(layers) > 1 else matrix(layers[0])
        out_features, in_features = self.weight.shape
        self.hessian = Hessian(in_features, self.weight.device)
        self.through_weight = 2 * out_features < in_features  # the cheaper order of multiplying
        rows = 0 if is_expert else out_features if self.through_weight else in_features
        self.cross = self.weight.new_zeros(rows, in_features)

    def add(self, x: Tensor, x0: Tensor | None) -> None:
        self.hessian.add(x)
        # Where a model picks tokens for a layer, they may be others than before, with nothing to compare.
        if x0 is not None and x0.shape == x.shape and (change := x0 - x).norm() < 0.8 * x0.norm():
            self.cross.addmm_(self.weight @ change.T if self.through_weight else change.T, x)

    def drifts(self) -> tuple[Tensor | None, ...]:
        if self.is_expert:
            return (None,) * len(self.layers)
        drift = self.cross if self.through_weight else self.weight @ self.cross
        return drift.nan_to_num_(0.0, 0.0, 0.0).split([len(matrix(layer)) for layer in self.layers])


def gptq_block(visit: BlockContext, keep: bool = False) -> tuple[Stream, dict[nn.Module, Rounding]]:
    """Packs the layers that the data reaches. Gives the dense stream past the block and, with `keep`, each
    layer's codes before rounding."""
    groups = input_groups(visit.probe, visit.schemes)
    dense_inputs: dict[nn.Module, dict[int, Stored]] = defaultdict(dict)

    def take(layer: nn.Module, batch: int, x: Tensor) -> None:
        dense_inputs[layer][batch] = Stored(visit.replay.store, x)

    places = expert_places(visit.block)
    following = visit.dense_pass([group[0] for group in groups if group[0] not in places], take)
    roundings = {}
    for members in _stages(groups, places):
        stage = {group[0]: _Statistics(group, group[0] in places) for group in members}
        _collect(visit, stage, {layer: dense_inputs.pop(layer, {}) for layer in stage})
        while stage:
            for layer, rounding in _solve(visit, stage.popitem()[1]):
                install(layer, rounding.packed())
                roundings.update({layer: rounding} if keep else {})
    return following, roundings


def _stages(groups: list[list[nn.Module]], places: Mapping[nn.Module, Any]) -> Iterator[list[list[nn.Module]]]:
    others = [group[0] for group in groups if group[0] not in places]
    turn = {layer: i // math.ceil(len(others) / _MOST_STAGES) for i, layer in enumerate(others)}
    stages = defaultdict(list)
    for group in groups:
        stages[places.get(group[0]) or turn[group[0]]].append(group)
    for members in stages.values():
        size = max(1, _HESSIAN_BYTES // (4 * matrix(members[0][0]).shape[1] ** 2))
        yield from (members[start : start + size] for start in range(0, len(members), size))


def _collect(
    visit: BlockContext, stage: dict[nn.Module, _Statistics], dense_inputs: dict[nn.Module, dict[int, Stored]]
) -> None:
    for batch in visit.batches:
        seen: dict[nn.Module, list[Tensor]] = defaultdict(list)
        wanted = {layer: held[batch].shape[0] for layer, held in dense_inputs.items() if batch in held}

        def watch(layer: nn.Module, x: Tensor, seen: dict = seen, wanted: dict = wanted) -> None:
            seen[layer].append(as_rows(x))
            if wanted and all(sum(map(len, seen.get(each, ()))) >= rows for each, rows in wanted.items()):
                raise _Seen  # the rest of the block need not run

        with visit.memo.serving(visit.schemes), watching_inputs(stage, watch), suppress(_Seen):
            visit.replay.run(visit.step, visit.quantized, batch)
        for layer, calls in seen.items():
            held = dense_inputs[layer].pop(batch, None)
            stage[layer].add(torch.cat(calls), held.load(visit.replay.device) if held else None)


def _solve(visit: BlockContext, statistics: _Statistics) -> Iterator[tuple[nn.Module, Rounding]]:
    statistics.hessian.add_other_ranks()
    ranks.add_up([statistics.cross])
    if not statistics.hessian.tokens:
        return
    layers, drifts, hessian = statistics.layers, statistics.drifts(), statistics.hessian.matrix()
    # An expert may well see fewer tokens than it has inputs, and would fit those at the cost of all others.
    tokens_each = statistics.hessian.tokens / len(hessian)
    prior = _PRIOR / tokens_each if tokens_each < _ENOUGH_TOKENS else 0
    diagonal = hessian.diagonal()
    diagonal += (_OWN_NOISE + prior) * diagonal + (_MEAN_NOISE + prior) * diagonal.mean()
    del statistics
    if hessian.is_cpu and hessian.nbytes > _LARGE_BYTES:
        trim_heap()
    factor = factorise(hessian)
    for layer, drift in zip(layers, drifts, strict=True):
        yield layer, gptq(matrix(layer), visit.schemes[layer], factor, drift)
