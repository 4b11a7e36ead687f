"""Recognises an attention module, by trying each known formula against what its own code computed.

There are three nested searches: how the layers and norms make q, k and v; how q and k are rotated; and how the
scores are scaled, capped and masked.
"""

from collections.abc import Iterator
from itertools import permutations, product
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...kernels.cpu.fused import ROTARY_STYLES
from ...structure.nested import agree, map_leaves
from ..calls import Call, NotFusable, Slots
from ..formulas import apply_rotary, attend_with_weights
from ..plan import (
    ArgumentNames,
    AttentionPlan,
    HeadLayout,
    MethodCall,
    NormPlan,
    RotaryArgument,
    RotaryModule,
    RotaryPlan,
    ScorePlan,
    Template,
)
from ..templates import make_template
from .attention_run import AttentionRun
from .candidates import check_matrices_are_packed
from .norm import find_norm, scramble
from .run import OPAQUE_INDEX, ProbeSettings, StubCall
from .trace import SDPA

_UNKNOWN = "its attention differs from the formulas that fusion supports"
_LENGTH_METHODS = ("<get_seq_length>", "<get_usable_length>")


class _Projection(NamedTuple):
    """One way to make q, k and v, each `[batch, heads, tokens, head_dim]`, from the outputs of the layers."""

    layers: tuple[StubCall, ...]
    query_norm: StubCall | None
    key_norm: StubCall | None
    query: Tensor
    key: Tensor
    value: Tensor


class _Rotation(NamedTuple):
    """One way to rotate q and k."""

    plan: RotaryPlan | None
    query: Tensor
    key: Tensor
    tables: Slots  # cos and sin as their source gave them


class _Scoring(NamedTuple):
    """The way to score that gave the module's own output, with the values that the module may also return."""

    plan: ScorePlan
    weights: Tensor
    keys: Tensor
    values: Tensor


def find_attention(module: nn.Module, call: Call, settings: ProbeSettings) -> AttentionPlan:
    check_matrices_are_packed(module)
    try:  # older code cuts the mask to the keys, and newer code refuses a longer one
        short = AttentionRun(module, call, settings, spare_keys=2)
    except (RuntimeError, ValueError):
        short = AttentionRun(module, call, settings, spare_keys=0)
    plan = _search_formulas(short)
    _check_long_context(plan, short, AttentionRun(module, call, settings, short.spare_keys, short))
    return plan


def _search_formulas(run: AttentionRun) -> AttentionPlan:
    _check_structure(run)
    layout = _find_head_layout(run)
    for projection in _search_projections(run, layout):
        for rotation in _search_rotations(run, projection):
            if scoring := _search_scoring(run, rotation, projection.value):
                return _make_plan(run, layout, projection, rotation, scoring)
    raise NotFusable(_UNKNOWN)


def _check_structure(run: AttentionRun) -> None:
    """Refuses a module whose calls of its children and its cache fit no known formula."""
    linears, updates = run.calls_of_kind("linear"), run.probe.calls_of("<update>")
    cache = run.call.get("cache")
    if len(linears) not in (2, 4) or len(run.calls_of_kind("norm")) > 2:
        raise NotFusable(_UNKNOWN)
    if len(run.calls_of_kind("rotary")) > 1 or len(run.probe.calls_of(*_LENGTH_METHODS)) > 1:
        raise NotFusable(_UNKNOWN)
    if len(updates) != (0 if cache is None or type(cache) is tuple else 1):
        raise NotFusable(_UNKNOWN)
    if not all(agree(each.input, run.call.hidden) for each in linears[:-1]):
        raise NotFusable(_UNKNOWN)


def _find_head_layout(run: AttentionRun) -> HeadLayout:
    """Reads the head size from the first product of q and k, and the numbers of heads from the layers' sizes."""
    products = run.probe.trace.steps_named(SDPA, "matmul")
    if not products:
        raise NotFusable(_UNKNOWN)
    *qkv, output = run.calls_of_kind("linear")
    head_dim = products[0].shapes[0][-1]
    query_width, qkv_width = output.input.shape[-1], sum(each.output.shape[-1] for each in qkv)
    heads, key_heads = query_width // head_dim, (qkv_width - query_width) // (2 * head_dim)
    if key_heads <= 0 or heads % key_heads or qkv_width != (heads + 2 * key_heads) * head_dim:
        raise NotFusable(_UNKNOWN)
    return HeadLayout(heads, key_heads, head_dim)


def _search_projections(run: AttentionRun, layout: HeadLayout) -> Iterator[_Projection]:
    """Yields each order of the layers, with each assignment of the norms to q and k."""
    norms = [*run.calls_of_kind("norm"), None, None][:2]
    widths = [heads * layout.head_dim for heads in (layout.heads, layout.key_heads, layout.key_heads)]

    def split_heads(x: Tensor, norm: StubCall | None) -> Tensor:
        if norm and x.shape[-1] % norm.input.shape[-1] == 0:
            x = scramble(norm.name, x.unflatten(-1, (-1, norm.input.shape[-1]))).flatten(-2)
        return x.unflatten(-1, (-1, layout.head_dim)).transpose(1, 2)

    for layers in permutations(run.calls_of_kind("linear")[:-1]):
        query, key, value = torch.cat([each.output for each in layers], -1).split(widths, -1)
        for query_norm, key_norm in permutations(norms):
            heads = split_heads(query, query_norm), split_heads(key, key_norm), split_heads(value, None)
            yield _Projection(layers, query_norm, key_norm, *heads)


def _search_rotations(run: AttentionRun, projection: _Projection) -> Iterator[_Rotation]:
    """Yields each style of rotation, if the module has rotary tables, and then no rotation."""
    if found := _find_rotary_source(run, projection.value):
        source, (cos, sin) = found
        tables = {"<cos>": cos, "<sin>": sin}
        if isinstance(source, RotaryModule) and source.covers_all_positions:
            cos, sin = (each.flatten(0, -2)[run.call.get("positions")] for each in (cos, sin))
        rotary_dim = cos.shape[-1]
        if rotary_dim % 2 == 0 and rotary_dim <= projection.key.shape[-1]:
            for style in ROTARY_STYLES:
                query, key = (apply_rotary(each, cos, sin, style) for each in (projection.query, projection.key))
                yield _Rotation(RotaryPlan(style, rotary_dim, source), query, key, tables)
    yield _Rotation(None, projection.query, projection.key, {})


def _find_rotary_source(
    run: AttentionRun, value: Tensor
) -> tuple[RotaryArgument | RotaryModule, tuple[Tensor, Tensor]] | None:
    """Returns where the cos and sin tables come from, and the tables of this run."""
    if calls := run.calls_of_kind("rotary"):
        (rotary,) = calls
        # Its float arguments only lend a dtype and a device, so the values can stand in for any of them.
        arguments = map_leaves((rotary.args, rotary.kwargs), lambda each: value if each.is_floating_point() else each)
        slots = {**run.call.values, "<value>": value, "<index>": OPAQUE_INDEX, "<total>": run.total}
        call = make_template(arguments, slots, f"gives {rotary.name}")
        return RotaryModule(rotary.name, call, run.covers_all_positions(rotary)), rotary.output
    if name := run.call.name_of("rotary"):
        return RotaryArgument(name), run.call.values[name]
    return None


def _search_scoring(run: AttentionRun, rotation: _Rotation, value: Tensor) -> _Scoring | None:
    """Returns the scale, cap and causality that give the input of the output layer, if any do."""
    keys, values, cache = rotation.key, value, run.call.get("cache")
    if updates := run.probe.calls_of("<update>"):
        if not agree(updates[0].args[:2], (keys, values)):
            return None
        keys, values = updates[0].output
    elif type(cache) is tuple:
        keys, values = torch.cat([cache[0], keys], 2), torch.cat([cache[1], values], 2)
    mask = run.call.get("mask")
    if _mask_has_all_rows(run):
        mask = mask[:, :, run.call.get("cache_position")]

    trace = run.probe.trace
    scales = [value.shape[-1] ** -0.5, *trace.factors()]
    caps = trace.constants() if trace.steps_named("tanh") else [0.0]
    causalities = (True, False) if mask is None and run.tokens > 1 else (False,)
    expected = run.calls_of_kind("linear")[-1].input
    for scale, cap, is_causal in product(scales, caps, causalities):
        plan = ScorePlan(scale, cap, is_causal, uses_sdpa=bool(trace.steps_named(SDPA)))
        attended, weights = attend_with_weights(rotation.query, keys, values, mask, plan)
        if agree(expected, attended):
            return _Scoring(plan, weights, keys, values)
    return None


def _mask_has_all_rows(run: AttentionRun) -> bool:
    mask = run.call.get("mask")
    return mask is not None and mask.shape[2] != run.tokens


def _make_plan(
    run: AttentionRun, layout: HeadLayout, projection: _Projection, rotation: _Rotation, scoring: _Scoring
) -> AttentionPlan:
    call, output = run.call, run.calls_of_kind("linear")[-1]
    results = {
        "<output>": output.output,
        "<weights>": scoring.weights,
        "<keys>": scoring.keys,
        "<values>": scoring.values,
    }
    return AttentionPlan(
        qkv=tuple(each.name for each in projection.layers),
        output=output.name,
        layout=layout,
        query_norm=_find_head_norm(run, projection.query_norm),
        key_norm=_find_head_norm(run, projection.key_norm),
        rotary=rotation.plan,
        scores=scoring.plan,
        arguments=ArgumentNames(
            hidden=call.hidden_name,
            mask=call.name_of("mask"),
            cache=call.name_of("cache"),
            positions=call.name_of("positions"),
            cache_position=call.name_of("cache_position"),
        ),
        mask_has_all_rows=_mask_has_all_rows(run),
        cuts_mask=run.spare_keys > 0,
        cache_length=_describe_length_call(run),
        cache_update=_describe_update_call(run, rotation, projection.value),
        result=make_template(run.result, {**results, **call.values}, "returns"),
    )


def _find_head_norm(run: AttentionRun, norm: StubCall | None) -> NormPlan | None:
    return find_norm(run.module, norm.name, norm.input.shape[-1], run.probe.settings) if norm else None


def _describe_length_call(run: AttentionRun) -> MethodCall | None:
    calls = run.probe.calls_of(*_LENGTH_METHODS)
    if not calls:
        return None
    name, args, kwargs, _ = calls[0]
    slots: Slots = {"<index>": OPAQUE_INDEX, "<tokens>": object()}
    if name == "<get_usable_length>":
        # The number of tokens is found by its position, as a layer's index may have the same value.
        if args[:1] != (run.tokens,):
            raise NotFusable("it asks the cache for room for other tokens than its own")
        args = (slots["<tokens>"], *args[1:])
    return MethodCall(name.strip("<>"), make_template((args, kwargs), slots, "gives the cache"))


def _describe_update_call(run: AttentionRun, rotation: _Rotation, value: Tensor) -> Template | None:
    updates = run.probe.calls_of("<update>")
    if not updates:
        return None
    slots = {**run.call.values, "<value>": value, "<index>": OPAQUE_INDEX, **rotation.tables, "<key>": rotation.key}
    return make_template((updates[0].args, updates[0].kwargs), slots, "gives the cache")


def _check_long_context(plan: AttentionPlan, short: AttentionRun, long: AttentionRun) -> None:
    """Refuses a module that has a window or a switch which the short run could not show."""
    short.probe.trace.check_same_arithmetic(long.probe.trace)
    # Causal attention with no mask may cut the keys to the number of tokens.
    allowed = (long.total, long.tokens) if plan.scores.is_causal else (long.total,)
    attended = [
        step.shapes[1][-2] if step.name == SDPA else step.shapes[0][-1]
        for step in long.probe.trace.steps_named(SDPA, "softmax")
    ]
    returned = [each for each in tree_leaves(long.result) if isinstance(each, Tensor)]
    returned_lengths = {each.shape[2] for each in returned if each.shape[3:] == (plan.layout.head_dim,)}
    attends_to_all = len(attended) == 1 and attended[0] in allowed
    if not attends_to_all or returned_lengths - {long.total} or short.probe.call_order() != long.probe.call_order():
        raise NotFusable("it treats a long context differently, as with a window of its own")
