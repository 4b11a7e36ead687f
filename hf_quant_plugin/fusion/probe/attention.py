"""Recognises attention, by trying each known formula against what the module's own code computed.

There are three nested searches: how the layers and norms make q, k and v; how q and k are rotated; and how the
scores are scaled, capped, biased and masked.
"""

from collections.abc import Iterator
from itertools import permutations, product
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.cpu.steps import ROTARY_STYLES
from ...structure.nested import agree, map_leaves
from ..calls import NotFusable, Slots
from ..formulas import apply_rotary, attend_with_weights
from ..plan import (
    ArgumentNames,
    AttentionPlan,
    BiasArgument,
    BiasMethod,
    CachePlan,
    HeadLayout,
    MethodCall,
    NormPlan,
    RotaryArgument,
    RotaryModule,
    RotaryPlan,
    ScorePlan,
    ZeroBias,
)
from ..templates import make_template
from .arguments import CACHE_PARTS, LENGTH_METHODS, MARK, READ, update_name
from .module_run import ATTENTION_OPERATIONS, Section
from .norm import find_norm, scramble
from .run import BATCH, StubCall
from .trace import BIAS_OPERATIONS, SDPA

UNKNOWN_ATTENTION = "its attention differs from the formulas that fusion supports"
LONG_CONTEXT_DIFFERS = "it treats a long context differently, as with a window of its own"
_LENGTH_CALLS = tuple(f"<{name}>" for name in LENGTH_METHODS)
_UPDATES = {update_name(part): part or None for part in ("", *CACHE_PARTS)}
_BiasSource = BiasArgument | BiasMethod | ZeroBias | None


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
    """The way to score that gave the module's own output."""

    plan: ScorePlan
    mask_name: str | None
    bias_source: _BiasSource
    extras: Slots  # what the module may also return


def read_attention(section: Section) -> tuple[AttentionPlan, Slots]:
    """Returns the plan, and the values of this run that the module may return beside its output."""
    _check_structure(section)
    layout = _find_head_layout(section)
    for projection in _search_projections(section, layout):
        for rotation in _search_rotations(section, projection):
            keys_and_values = _find_keys_and_values(section, rotation.key, projection.value)
            if keys_and_values and (scoring := _search_scoring(section, rotation.query, *keys_and_values)):
                return _make_plan(section, layout, projection, rotation, scoring), scoring.extras
    raise NotFusable(UNKNOWN_ATTENTION)


def _takes_memory(section: Section, layer: StubCall) -> bool:
    return agree(layer.input, section.run.call.get("memory"))


def _is_cross(section: Section) -> bool:
    return any(_takes_memory(section, each) for each in section.calls_of_kind("linear"))


def _check_structure(section: Section) -> None:
    """Refuses attention whose calls of its children and its cache fit no known formula."""
    linears, cache = section.calls_of_kind("linear"), section.run.call.get("cache")
    updates = [_UPDATES[each.name] for each in section.calls_named(*_UPDATES)]
    singles = (section.calls_of_kind("rotary"), section.calls_of_kind("bias"), section.calls_named(*_LENGTH_CALLS))
    if len(linears) not in (2, 4) or len(section.calls_of_kind("norm")) > 2 or max(map(len, singles)) > 1:
        raise NotFusable(UNKNOWN_ATTENTION)
    if not _is_cross(section):
        allowed: list[list[str | None]] = [[]] if cache is None or type(cache) is tuple else [[None], [CACHE_PARTS[0]]]
        is_known = updates in allowed and not section.calls_named(MARK, READ)
    elif cache is None:
        is_known = True
    else:
        marks = [each.args for each in section.calls_named(MARK)]
        is_known = updates == [CACHE_PARTS[1]] and len(marks) == 1 and marks[0][1] is True
        is_known = is_known and marks[0][0] is _cache_index(section.calls_named(*_UPDATES)[0])
    if not is_known:
        raise NotFusable(UNKNOWN_ATTENTION)


def _cache_index(update: StubCall) -> object:
    return update.args[2] if len(update.args) > 2 else update.kwargs.get("layer_idx")


def _find_head_layout(section: Section) -> HeadLayout:
    """Reads the head size from the first product of q and k, and the numbers of heads from the layers' sizes."""
    products = section.trace.steps_named(SDPA, "matmul")
    if not products:
        raise NotFusable(UNKNOWN_ATTENTION)
    *qkv, output = section.calls_of_kind("linear")
    head_dim = products[0].shapes[0][-1]
    query_width, qkv_width = output.input.shape[-1], sum(each.output.shape[-1] for each in qkv)
    heads, key_heads = query_width // head_dim, (qkv_width - query_width) // (2 * head_dim)
    if key_heads <= 0 or heads % key_heads or qkv_width != (heads + 2 * key_heads) * head_dim:
        raise NotFusable(UNKNOWN_ATTENTION)
    return HeadLayout(heads, key_heads, head_dim)


def _split_heads(x: Tensor, norm: StubCall | None, head_dim: int) -> Tensor:
    if norm and x.shape[-1] % norm.input.shape[-1] == 0:
        x = scramble(norm.name, x.unflatten(-1, (-1, norm.input.shape[-1]))).flatten(-2)
    return x.reshape(BATCH, -1, x.shape[-1] // head_dim, head_dim).transpose(1, 2)


def _search_projections(section: Section, layout: HeadLayout) -> Iterator[_Projection]:
    """Yields each order of the layers, with each assignment of the norms to q and k."""
    norms = [*section.calls_of_kind("norm"), None, None][:2]
    widths = [heads * layout.head_dim for heads in (layout.heads, layout.key_heads, layout.key_heads)]
    is_cross = _is_cross(section)
    for layers in permutations(section.calls_of_kind("linear")[:-1]):
        parts = [each.output for each in layers]
        if not is_cross:
            parts = list(torch.cat(parts, -1).split(widths, -1))
        elif [_takes_memory(section, each) for each in layers] != [False, True, True]:
            continue
        if [part.shape[-1] for part in parts] != widths:
            continue
        for order in permutations(norms):
            heads = (_split_heads(*each, layout.head_dim) for each in zip(parts, (*order, None), strict=True))
            yield _Projection(layers, order[0], order[1], *heads)


def _search_rotations(section: Section, projection: _Projection) -> Iterator[_Rotation]:
    """Yields each style of rotation, if the module has rotary tables, and then no rotation."""
    for source, (cos, sin) in [] if _is_cross(section) else _list_rotary_sources(section, projection.value):
        tables = {"<cos>": cos, "<sin>": sin}
        if isinstance(source, RotaryModule) and source.covers_all_positions:
            cos, sin = (each.flatten(0, -2)[section.run.call.get("positions")] for each in (cos, sin))
        rotary_dim = cos.shape[-1]
        if rotary_dim % 2 == 0 and rotary_dim <= projection.key.shape[-1]:
            for style in ROTARY_STYLES:
                query, key = (apply_rotary(each, cos, sin, style) for each in (projection.query, projection.key))
                yield _Rotation(RotaryPlan(style, rotary_dim, source), query, key, tables)
    yield _Rotation(None, projection.query, projection.key, {})


def _list_rotary_sources(
    section: Section, value: Tensor
) -> list[tuple[RotaryArgument | RotaryModule, tuple[Tensor, Tensor]]]:
    """Returns where the cos and sin tables may come from, with the tables of this run.

    A block may be given a pair for windows and a pair for the whole context, and use one of them.
    """
    run = section.run
    if calls := section.calls_of_kind("rotary"):
        (rotary,) = calls
        # Its float arguments only lend a dtype and a device, so the values can stand in for any of them.
        arguments = map_leaves((rotary.args, rotary.kwargs), lambda each: value if each.is_floating_point() else each)
        call = make_template(arguments, {**run.slots, "<value>": value, "<total>": run.total}, f"gives {rotary.name}")
        return [(RotaryModule(rotary.name, call, run.covers_all_positions(rotary)), rotary.output)]
    return [(RotaryArgument(name), run.call.values[name]) for name in run.call.names_of("rotary")]


def _find_keys_and_values(section: Section, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor] | None:
    """Returns the cached and the new ones together, or None if the cache was given others than these."""
    cache = section.run.call.get("cache")
    if updates := section.calls_named(*_UPDATES):
        return updates[0].output if agree(updates[0].args[:2], (key, value)) else None
    if type(cache) is tuple:
        return torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
    return key, value


def _search_masks(section: Section, keys: int) -> Iterator[tuple[str | None, Tensor | None]]:
    run = section.run
    for name in run.call.names_of("mask", "cross_mask"):
        mask = run.call.values[name]
        if mask.shape[3] == keys + run.variant.spare_keys:
            yield name, mask[:, :, run.call.get("cache_position")] if mask.shape[2] != run.tokens else mask
    yield None, None


def _search_biases(section: Section, query: Tensor, keys: int) -> Iterator[tuple[_BiasSource, Tensor | None]]:
    run = section.run
    for call in section.calls_of_kind("bias"):
        lengths = {"<tokens>": run.tokens, "<total>": keys, "<past>": run.past, "<device>": query.device}
        module, _, method = call.name.rpartition(".")
        template = make_template((call.args, call.kwargs), {**run.slots, **lengths}, f"gives {method}")
        yield BiasMethod(module, method, template), call.output
    for name in run.call.names_of("bias", "cross_bias"):
        if run.call.values[name].shape[3] == keys:
            yield BiasArgument(name), run.call.values[name]
    if section.trace.steps_named("zeros"):
        yield ZeroBias(), query.new_zeros(1, *query.shape[1:3], keys)
    yield None, None


def _search_scoring(section: Section, query: Tensor, keys: Tensor, values: Tensor) -> _Scoring | None:
    """Returns the scale, cap, mask and bias that give the input of the output layer, if any do."""
    trace, count = section.trace, keys.shape[2]
    scales = [query.shape[-1] ** -0.5, *trace.factors()]
    caps = trace.constants() if trace.steps_named("tanh") else [0.0]
    expected = section.calls_of_kind("linear")[-1].input
    addends = product(_search_masks(section, count), _search_biases(section, query, count))
    for ((mask_name, mask), (bias_source, bias)), scale, cap in product(addends, scales, caps):
        for is_causal in (False, True) if mask is None and query.shape[2] > 1 else (False,):
            plan = ScorePlan(scale, cap, is_causal, uses_sdpa=bool(trace.steps_named(SDPA)))
            attended, weights = attend_with_weights(query, keys, values, mask, bias, plan)
            if agree(expected.reshape(attended.shape), attended):
                trace.allow_only(ATTENTION_OPERATIONS | BIAS_OPERATIONS if bias_source else ATTENTION_OPERATIONS)
                is_made_here = isinstance(bias_source, BiasMethod | ZeroBias)
                extras = {"weights": weights, "keys": keys, "values": values, "bias": bias if is_made_here else None}
                return _Scoring(plan, mask_name, bias_source, extras)
    return None


def _make_plan(
    section: Section, layout: HeadLayout, projection: _Projection, rotation: _Rotation, scoring: _Scoring
) -> AttentionPlan:
    run, call = section.run, section.run.call
    return AttentionPlan(
        qkv=tuple(each.name for each in projection.layers),
        output=section.calls_of_kind("linear")[-1].name,
        layout=layout,
        query_norm=_find_head_norm(section, projection.query_norm),
        key_norm=_find_head_norm(section, projection.key_norm),
        rotary=rotation.plan,
        bias=scoring.bias_source,
        scores=scoring.plan,
        arguments=ArgumentNames(
            memory=call.name_of("memory") if _is_cross(section) else None,
            mask=scoring.mask_name,
            cache=call.name_of("cache"),
            positions=call.name_of("positions"),
            cache_position=call.name_of("cache_position"),
        ),
        mask_has_all_rows=scoring.mask_name is not None and call.values[scoring.mask_name].shape[2] != run.tokens,
        cuts_mask=run.variant.spare_keys > 0,
        cache_length=_describe_length_call(section),
        cache=_describe_update_call(section, rotation, projection.value),
    )


def _find_head_norm(section: Section, norm: StubCall | None) -> NormPlan | None:
    run = section.run
    return find_norm(run.module, norm.name, norm.input.shape[-1], run.probe.settings) if norm else None


def _describe_length_call(section: Section) -> MethodCall | None:
    calls = section.calls_named(*_LENGTH_CALLS)
    if not calls:
        return None
    name, args, kwargs, *_ = calls[0]
    slots: Slots = {**section.run.probe.indices, "<tokens>": object()}
    if name == "<get_usable_length>":
        # The number of tokens is found by its position, as a layer's index may have the same value.
        if args[:1] != (section.run.tokens,):
            raise NotFusable("it asks the cache for room for other tokens than its own")
        args = (slots["<tokens>"], *args[1:])
    return MethodCall(name.strip("<>"), make_template((args, kwargs), slots, "gives the cache"))


def _describe_update_call(section: Section, rotation: _Rotation, value: Tensor) -> CachePlan | None:
    updates = section.calls_named(*_UPDATES)
    if not updates:
        return None
    (update,) = updates
    slots = {**section.run.slots, "<value>": value, **rotation.tables, "<key>": rotation.key}
    arguments, index = (make_template(each, slots, "gives the cache") for each in (update[1:3], _cache_index(update)))
    return CachePlan(_UPDATES[update.name], arguments, index)


def check_cached_cross_attention(plan: AttentionPlan, section: Section) -> None:
    """Checks a run in which the cache already held the keys and values, against the plan of one in which it did not."""
    assert plan.cache is not None
    reads, linears = section.calls_named(READ), section.calls_of_kind("linear")
    if (
        len(reads) != 1
        or section.calls_named(*_UPDATES)
        or [each.name for each in linears] != [plan.qkv[0], plan.output]
    ):
        raise NotFusable(UNKNOWN_ATTENTION)
    norms = [each for each in section.calls_of_kind("norm") if plan.query_norm and each.name == plan.query_norm.module]
    query = _split_heads(linears[0].output, norms[0] if norms else None, plan.layout.head_dim)
    scoring = _search_scoring(section, query, *reads[0].output)
    is_own_layer = make_template(reads[0].args[0], section.run.slots, "gives the cache") == plan.cache.index
    if not is_own_layer or not scoring or scoring[:3] != (plan.scores, plan.arguments.mask, plan.bias):
        raise NotFusable(UNKNOWN_ATTENTION)


def check_attends_to_all(plan: AttentionPlan, long: Section) -> None:
    """Refuses attention with a window of its own, which the short run could not show."""
    run = long.run
    total = run.memory if plan.arguments.memory else run.total
    # Causal attention with no mask may cut the keys to the number of tokens.
    allowed = (total, run.tokens) if plan.scores.is_causal else (total,)
    attended = [
        step.shapes[1][-2] if step.name == SDPA else step.shapes[0][-1]
        for step in long.trace.steps_named(SDPA, "softmax")
    ]
    if len(attended) != 1 or attended[0] not in allowed:
        raise NotFusable(LONG_CONTEXT_DIFFERS)
