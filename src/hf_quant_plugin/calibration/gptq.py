"""GPTQ on one block: each group of layers in turn, seeing the rounding that came before it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn

from ..methods.gptq import factorise, gptq
from ..methods.grid import Rounding
from ..structure.blocks import input_groups, watching_inputs
from . import ranks
from .replay import Stream
from .store import Stored
from .visit import Hessian, Visit, as_rows, install, matrix

# A block with more groups than this holds experts, which do not feed each other. They take turns in
# runs of this many, rather than costing a pass each.
_MOST_STAGES = 8


class _Seen(Exception):
    pass


class _Statistics:
    """Of one group's inputs: X now, and X0 in the dense model."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self.layers = layers
        self.weight = torch.cat([matrix(layer) for layer in layers]) if len(layers) > 1 else matrix(layers[0])
        out_features, in_features = self.weight.shape
        self.hessian = Hessian(in_features, self.weight.device)
        self.through_weight = 2 * out_features < in_features  # the cheaper order of multiplying
        self.cross = self.weight.new_zeros(out_features if self.through_weight else in_features, in_features)

    def add(self, x: Tensor, x0: Tensor | None) -> None:
        self.hessian.add(x)
        # A router may send other tokens here than in the dense model; then there is nothing to compare.
        if x0 is not None and x0.shape == x.shape and (change := x0 - x).norm() < 0.8 * x0.norm():
            self.cross.addmm_(self.weight @ change.T if self.through_weight else change.T, x)

    def drifts(self) -> tuple[Tensor, ...]:
        drift = self.cross if self.through_weight else self.weight @ self.cross
        return drift.nan_to_num_(0.0, 0.0, 0.0).split([len(matrix(layer)) for layer in self.layers])


def gptq_block(visit: Visit, keep: bool = False) -> tuple[Stream, dict[nn.Module, Rounding]]:
    """Packs the layers that the data reaches. Gives the dense stream past the block and, with `keep`, each
    layer's codes before rounding."""
    groups = input_groups(visit.probe, visit.schemes)
    dense_inputs: dict[nn.Module, dict[int, Stored]] = defaultdict(dict)

    def take(layer: nn.Module, batch: int, x: Tensor) -> None:
        dense_inputs[layer][batch] = Stored(visit.replay.store, x)

    following = visit.dense_pass([group[0] for group in groups], take)
    roundings = {}
    size = 1 if len(groups) <= _MOST_STAGES else _MOST_STAGES
    for start in range(0, len(groups), size):
        stage = {group[0]: _Statistics(group) for group in groups[start : start + size]}
        _collect(visit, stage, {layer: dense_inputs.pop(layer, {}) for layer in stage})
        while stage:
            for layer, rounding in _solve(visit, stage.popitem()[1]):
                install(layer, rounding.packed())
                roundings.update({layer: rounding} if keep else {})
    return following, roundings


def _collect(
    visit: Visit, stage: dict[nn.Module, _Statistics], dense_inputs: dict[nn.Module, dict[int, Stored]]
) -> None:
    for batch in visit.batches:
        seen: dict[nn.Module, list[Tensor]] = defaultdict(list)
        wanted = {layer: held[batch].shape[0] for layer, held in dense_inputs.items() if batch in held}

        def watch(layer: nn.Module, x: Tensor, seen: dict = seen, wanted: dict = wanted) -> None:
            seen[layer].append(as_rows(x))
            if all(sum(map(len, seen.get(each, ()))) >= rows for each, rows in wanted.items()):
                raise _Seen  # the rest of the block need not run

        with watching_inputs(stage, watch), suppress(_Seen):
            visit.replay.run(visit.step, visit.quantized, batch)
        for layer, calls in seen.items():
            held = dense_inputs[layer].pop(batch, None)
            stage[layer].add(torch.cat(calls), held.load(visit.replay.device) if held else None)


def _solve(visit: Visit, statistics: _Statistics) -> Iterator[tuple[nn.Module, Rounding]]:
    statistics.hessian.add_other_ranks()
    ranks.add_up([statistics.cross])
    if not statistics.hessian.tokens:
        return
    layers, drifts, hessian = statistics.layers, statistics.drifts(), statistics.hessian.matrix()
    del statistics
    factor = factorise(hessian)
    del hessian
    for layer, drift in zip(layers, drifts, strict=True):
        yield layer, gptq(matrix(layer), visit.schemes[layer], factor, drift)
