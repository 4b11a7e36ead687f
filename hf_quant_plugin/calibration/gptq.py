"""GPTQ on one block. Its layers are rounded in stages, and each stage sees the rounding of those before it."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn

from ..kernels.huge_pages import trim_heap
from ..methods.gptq import factorise, gptq
from ..methods.grid import Rounding
from ..methods.levels import LevelRounding
from ..methods.trellis_gptq import factorise_rotated, trellis_gptq
from ..nn.convert import matrix_shape
from ..structure.blocks import input_groups, watching_inputs
from ..tensor.scheme import TRELLIS
from ..tensor.weight import QuantWeight
from . import ranks
from .block_context import BlockContext
from .experts import ExpertPlace, expert_places
from .impact import Impact, token_weights
from .layers import install, weight_matrix
from .replay import Stream
from .statistics import Hessian, as_rows
from .store import Stored

# Each stage costs a pass. In a block with more groups than this, neighbours share one.
_MOST_STAGES = 12
# Experts do not feed each other, so as many share a stage as this much memory has Hessians for.
_HESSIAN_BYTES = 500_000_000
# glibc maps anything larger afresh, and does not use the room that activations have left on its heap.
_LARGE_BYTES = 32 << 20
# A layer that sees fewer tokens than this for each input is given `_PRIOR` uncorrelated ones for each as well.
_ENOUGH_TOKENS = 4
_PRIOR = 0.1
# Other text has other correlations, and wakes inputs that the samples left quiet. So each input is given noise
# of its own, with these shares of its own energy and of the mean.
_OWN_NOISE = 0.15
_MEAN_NOISE = 0.03
# Inputs that differ from the dense model's by more than this share of their norm are taken to be other tokens.
_MOST_DRIFT = 0.8

Group = list[nn.Module]  # layers that share an input
Impacts = Mapping[nn.Module, Impact]
DenseInputs = dict[nn.Module, dict[int, Stored]]  # by a group's first layer, and then by batch


class _InputsSeen(Exception):
    """Ends a block's pass early, once the stage has all its inputs."""


class _GroupStatistics:
    """Sums over one group's inputs: X in the partly quantized model, and X0 in the dense one.

    The drift, W (X0 - X)' X, lets a layer make up for the error before it. An expert has none, as rounding
    changes which tokens it is sent.
    """

    def __init__(self, layers: Group, is_expert: bool, impacts: Impacts) -> None:
        self.layers = layers
        self.impacts = {layer: impacts[layer] for layer in layers if layer in impacts}
        self.is_expert = is_expert
        weights = [weight_matrix(layer) for layer in layers]
        self.weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        out_features, in_features = self.weight.shape
        self.hessian = Hessian(in_features, self.weight.device)
        # With few outputs it is cheaper to multiply by W batch by batch than once at the end.
        self.applies_weight_early = 2 * out_features < in_features
        rows = out_features if self.applies_weight_early else in_features
        self.drift_sum = self.weight.new_zeros(0 if is_expert else rows, in_features)

    def add(self, batch: int, x: Tensor, dense_x: Tensor | None) -> None:
        weights = None if self.is_expert else token_weights(list(self.impacts.values()), batch, len(x))
        if weights is not None:
            roots = weights.to(x.device).sqrt()[:, None]
            x, dense_x = x * roots, dense_x * roots if dense_x is not None and dense_x.shape == x.shape else None
        self.hessian.add(x)
        # Where a model picks tokens for a layer, they may be others than before, with nothing to compare.
        if dense_x is None or dense_x.shape != x.shape:
            return
        change = dense_x - x
        if change.norm() < _MOST_DRIFT * dense_x.norm():
            self.drift_sum.addmm_(self.weight @ change.T if self.applies_weight_early else change.T, x)

    def drifts(self) -> tuple[Tensor | None, ...]:
        """Returns each layer's drift, as `[out, in]`."""
        if self.is_expert:
            return (None,) * len(self.layers)
        drift = self.drift_sum if self.applies_weight_early else self.weight @ self.drift_sum
        return drift.nan_to_num_(0.0, 0.0, 0.0).split([matrix_shape(layer)[0] for layer in self.layers])


def gptq_block(
    context: BlockContext, keep_roundings: bool = False, impacts: Impacts | None = None
) -> tuple[Stream, dict[nn.Module, Rounding | LevelRounding]]:
    """Packs the layers that the data reaches.

    Returns the block's dense outputs and, with `keep_roundings`, each layer's codes before they were rounded.
    With `impacts`, each token's and each output's error counts for what it costs the whole model.
    """
    groups = input_groups(context.probe, context.schemes)
    places = expert_places(context.block)
    dense_inputs: DenseInputs = defaultdict(dict)

    def keep_input(layer: nn.Module, batch: int, x: Tensor) -> None:
        dense_inputs[layer][batch] = Stored(context.replay.store, x)

    outputs = context.run_dense([group[0] for group in groups if group[0] not in places], keep_input)
    roundings = {}
    for members in _split_into_stages(groups, places):
        stage = {group[0]: _GroupStatistics(group, group[0] in places, impacts or {}) for group in members}
        stage_inputs = {layer: dense_inputs.pop(layer, {}) for layer in stage}
        for batch in context.batches:
            _add_batch(context, batch, stage, stage_inputs)
        while stage:  # each group's statistics are freed as soon as it is rounded
            for layer, rounding in _round_group(context, stage.popitem()[1]):
                install(layer, rounding if isinstance(rounding, QuantWeight) else rounding.packed())
                if keep_roundings and not isinstance(rounding, QuantWeight):  # trellis codes cannot be learnt
                    roundings[layer] = rounding
    return outputs, roundings


def _split_into_stages(groups: list[Group], places: Mapping[nn.Module, ExpertPlace]) -> Iterator[list[Group]]:
    """Yields the groups whose statistics can be collected in one pass, in the order of the block."""
    others = [group[0] for group in groups if group[0] not in places]
    turn = {layer: i // math.ceil(len(others) / _MOST_STAGES) for i, layer in enumerate(others)}
    stages: dict[Hashable, list[Group]] = defaultdict(list)
    for group in groups:
        stages[places.get(group[0]) or turn[group[0]]].append(group)
    for members in stages.values():
        in_features = matrix_shape(members[0][0])[1]
        size = max(1, _HESSIAN_BYTES // (4 * in_features**2))
        for start in range(0, len(members), size):
            yield members[start : start + size]


def _add_batch(
    context: BlockContext, batch: int, stage: Mapping[nn.Module, _GroupStatistics], dense_inputs: DenseInputs
) -> None:
    """Runs the partly packed block on one quantized batch, and adds the stage's inputs to its statistics."""
    inputs: dict[nn.Module, list[Tensor]] = defaultdict(list)
    expected_tokens = {layer: held[batch].shape[0] for layer, held in dense_inputs.items() if batch in held}

    def watch(layer: nn.Module, x: Tensor) -> None:
        inputs[layer].append(as_rows(x))
        complete = (sum(map(len, inputs.get(each, ()))) >= tokens for each, tokens in expected_tokens.items())
        if expected_tokens and all(complete):
            raise _InputsSeen

    with context.memo.serving(context.schemes), watching_inputs(stage, watch), suppress(_InputsSeen):
        context.replay.run(context.step, context.quantized, batch)
    for layer, calls in inputs.items():
        held = dense_inputs[layer].pop(batch, None)
        stage[layer].add(batch, torch.cat(calls), held.load(context.replay.device) if held else None)


def _round_group(
    context: BlockContext, statistics: _GroupStatistics
) -> Iterator[tuple[nn.Module, Rounding | LevelRounding | QuantWeight]]:
    """Yields each layer of the group with its rounding, or nothing if no token reached the group."""
    statistics.hessian.add_other_ranks()
    ranks.add_up([statistics.drift_sum])
    if not statistics.hessian.tokens:
        return
    layers, drifts, hessian = statistics.layers, statistics.drifts(), statistics.hessian.matrix()
    output_weights = {layer: impact.output_weights() for layer, impact in statistics.impacts.items()}
    _add_noise(hessian, statistics.hessian.tokens)
    del statistics  # its copy of the weights would add to the peak of memory below
    if hessian.is_cpu and hessian.nbytes > _LARGE_BYTES:
        trim_heap()
    drift_of = dict(zip(layers, drifts, strict=True))
    rotated = [layer for layer in layers if context.schemes[layer].codebook == TRELLIS]
    plain = [layer for layer in layers if layer not in rotated]
    if plain:
        factor = factorise(hessian.clone() if rotated else hessian)
        for layer in plain:
            yield layer, gptq(weight_matrix(layer), context.schemes[layer], factor, drift_of[layer])
    if rotated:
        shared = factorise_rotated(hessian, [weight_matrix(layer) for layer in rotated])
        for layer in rotated:
            bits = context.schemes[layer].bits
            yield layer, trellis_gptq(weight_matrix(layer), bits, shared, drift_of[layer], output_weights.get(layer))


def _add_noise(hessian: Tensor, tokens: int) -> None:
    """Raises the diagonal in place, so that GPTQ does not fit its samples at the cost of other text."""
    # An expert may well see fewer tokens than it has inputs.
    tokens_per_input = tokens / len(hessian)
    prior = _PRIOR / tokens_per_input if tokens_per_input < _ENOUGH_TOKENS else 0
    diagonal = hessian.diagonal()
    diagonal += (_OWN_NOISE + prior) * diagonal + (_MEAN_NOISE + prior) * diagonal.mean()
