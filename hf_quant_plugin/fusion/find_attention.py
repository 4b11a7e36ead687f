"""Recognises an attention module: tries each known formula against what its own code computes."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..kernels.cpu.fused import ROTARY_STYLES
from ..structure.nested import agree, map_leaves
from .attention import Attention, Rotary, Scores, attend
from .calls import Call, Slots, Template, Unverified, template
from .norm import find_norm, scramble
from .probe import ANY_INDEX, BATCH, Conditions, Probe, Seen, Stub, is_linear, original_class
from .trace import LINEAR

_SDPA = "scaled_dot_product_attention"
_ALLOWED = LINEAR | {"matmul", "softmax", "tanh", _SDPA}
_UNKNOWN = "it is not a known kind of attention"


def takes_mask(module: nn.Module) -> bool:
    return "attention_mask" in inspect.signature(original_class(module).forward).parameters


def looks_like_attention(module: nn.Module) -> bool:
    return sum(map(is_linear, module.children())) in (2, 4) and takes_mask(module)


@dataclass
class _Run:
    probe: Probe
    call: Call
    result: Any

    def seen(self, *names: str) -> list[Seen]:
        return [each for each in self.probe.seen if each.name in names]


def _kinds_of_children(module: nn.Module) -> dict[str, str]:
    """A guess. Any other child is run as part of the module's own code."""
    kinds = {}
    for name, child in module.named_children():
        if is_linear(child):
            kinds[name] = "linear"
        elif any(True for _ in child.parameters()):
            kinds[name] = "norm"
        elif len(inspect.signature(child.forward).parameters) > 1:
            kinds[name] = "rotary"
    return kinds


def _run(module: nn.Module, call: Call, conditions: Conditions, spare_keys: int, short: _Run | None = None) -> _Run:
    probe = Probe(_ALLOWED, conditions, is_long=short is not None)

    def tables(name: str, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        if short:
            shape = short.seen(name)[0].output[0].shape
            shape = (*shape[:-2], probe.total if _is_by_position(short, name) else probe.tokens, shape[-1])
        else:  # it will be handed tensors that are not yet filled in, so it must not read their values
            blank = map_leaves((args, kwargs), lambda each: each * torch.nan if each.is_floating_point() else each)
            real = probe.copy(module.get_submodule(name), {})(*blank[0], **blank[1])
            if type(real) is not tuple or len(real) != 2 or real[0].isnan().any():
                raise Unverified(f"{name} does not give rotary tables")
            shape = real[0].shape
        return probe.random(*shape), probe.random(*shape)

    stubs = {
        name: probe.linear(name, module.get_submodule(name))
        if kind == "linear"
        else Stub(probe.stub(name, partial(scramble if kind == "norm" else tables, name)))
        for name, kind in _kinds_of_children(module).items()
    }
    made_up = probe.made_up(module, call, spare_keys)
    return _Run(probe, made_up, probe.run(probe.copy(module, stubs), made_up))


def _is_by_position(run: _Run, name: str) -> bool:
    return run.seen(name)[0].output[0].shape[:-1] != (BATCH, run.probe.tokens)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, style: str) -> Tensor:
    width = cos.shape[-1]
    if style == "pairs from the first half":
        cos, sin = (each[..., : width // 2].repeat_interleave(2, -1) for each in (cos, sin))
    part = x[..., :width]
    if style == "halves":
        turned = torch.cat([-part[..., width // 2 :], part[..., : width // 2]], -1)
    else:
        turned = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
    return torch.cat([part * cos[:, None] + turned * sin[:, None], x[..., width:]], -1)


def _rotaries(run: _Run, modules: list[Seen], slots: Slots) -> Iterator[tuple[Rotary | None, Any]]:
    """Each way that it may turn q and k, with the tables for this call."""
    if modules:
        seen, by_position = modules[0], _is_by_position(run, modules[0].name)
        slots["<cos>"], slots["<sin>"] = tables = seen.output
        # Its float arguments only lend a dtype and a device.
        like = map_leaves((seen.args, seen.kwargs), lambda t: slots["<value>"] if t.is_floating_point() else t)
        source = Rotary("", 0, None, seen.name, template(like, slots, f"the call of {seen.name}"), by_position)
        if by_position:
            tables = tuple(each.flatten(0, -2)[run.call.get("positions")] for each in tables)
    elif name := run.call.name_of("rotary"):
        slots["<cos>"], slots["<sin>"] = tables = run.call.values[name]
        source = Rotary("", 0, name)
    if modules or name:
        width = tables[0].shape[-1]
        if width % 2 == 0 and width <= slots["<value>"].shape[-1]:
            yield from ((replace(source, style=style, width=width), tables) for style in ROTARY_STYLES)
    yield None, None


def _keys_attended(run: _Run) -> list[int]:
    steps = run.probe.trace.steps
    return [s.shapes[1][-2] if s.name == _SDPA else s.shapes[0][-1] for s in steps if s.name in (_SDPA, "softmax")]


def _scores(run: _Run, width: int) -> Iterator[Scores]:
    trace = run.probe.trace
    caps = trace.constants() if any(step.name == "tanh" for step in trace.steps) else [0.0]
    causal = (True, False) if run.call.get("mask") is None and run.probe.tokens > 1 else (False,)
    return (Scores(*each) for each in product([width**-0.5, *trace.factors()], caps, causal))


def find_attention(module: nn.Module, call: Call, conditions: Conditions) -> Attention:
    try:  # older code cuts the mask to the keys, and newer code refuses a longer one
        spare_keys, run = 2, _run(module, call, conditions, 2)
    except (RuntimeError, ValueError):
        spare_keys, run = 0, _run(module, call, conditions, 0)
    spec = _explain(module, run, conditions)
    long = _run(module, call, conditions, spare_keys, run)
    run.probe.trace.check_same(long.probe.trace)
    lengths = (long.probe.total, long.probe.tokens) if spec.scores.is_causal else (long.probe.total,)
    kept = [t.shape[2] for t in tree_leaves(long.result) if isinstance(t, Tensor) and t.shape[3:] == spec.sizes[2:]]
    attended, same_calls = _keys_attended(long), [s.name for s in run.probe.seen] == [s.name for s in long.probe.seen]
    if len(attended) != 1 or attended[0] not in lengths or set(kept) - {long.probe.total} or not same_calls:
        raise Unverified("it treats a long context in a way of its own")
    return spec


def _explain(module: nn.Module, run: _Run, conditions: Conditions) -> Attention:
    probe, call, kinds = run.probe, run.call, _kinds_of_children(module)
    linears, norms, rotaries = (run.seen(*(n for n in kinds if kinds[n] == k)) for k in ("linear", "norm", "rotary"))
    updates, lengths = run.seen("<update>"), run.seen("<get_seq_length>", "<get_usable_length>")
    products = [step for step in probe.trace.steps if step.name in (_SDPA, "matmul")]
    cache, mask = call.get("cache"), call.get("mask")
    if len(linears) not in (2, 4) or not products or max(map(len, (rotaries, updates, lengths))) > 1 or len(norms) > 2:
        raise Unverified(_UNKNOWN)
    *first, last = linears
    width, total = products[0].shapes[0][-1], sum(each.output.shape[-1] for each in first)
    heads, key_heads = last.input.shape[-1] // width, (total - last.input.shape[-1]) // (2 * width)
    is_plain = key_heads > 0 and heads % key_heads == 0 and total == (heads + 2 * key_heads) * width
    uses_cache = bool(updates) == (cache is not None and type(cache) is not tuple)
    if not is_plain or not uses_cache or not all(agree(each.input, call.get("hidden")) for each in first):
        raise Unverified(_UNKNOWN)
    has_all_rows = mask is not None and mask.shape[2] != probe.tokens
    mask = mask[:, :, call.get("cache_position")] if has_all_rows else mask

    def as_heads(x: Tensor, norm: Seen | None) -> Tensor:
        if norm and x.shape[-1] % norm.input.shape[-1] == 0:
            x = scramble(norm.name, x.unflatten(-1, (-1, norm.input.shape[-1]))).flatten(-2)
        return x.unflatten(-1, (-1, width)).transpose(1, 2)

    for order, pair in product(permutations(first), permutations([*norms, None, None][:2])):
        parts = torch.cat([each.output for each in order], -1).split([n * width for n in (heads, *[key_heads] * 2)], -1)
        query, key, value = map(as_heads, parts, (*pair, None))
        slots = {**call.values, "<value>": value, "<index>": ANY_INDEX, "<total>": probe.total}
        for rotary, tables in _rotaries(run, rotaries, slots):
            q, k = (rotate(each, tables[0], tables[1], rotary.style) if rotary else each for each in (query, key))
            if updates and not agree(updates[0].args[:2], (k, value)):
                continue
            keys, values = updates[0].output if updates else (k, value)
            if type(cache) is tuple:
                keys, values = torch.cat([cache[0], keys], 2), torch.cat([cache[1], values], 2)
            for scores in _scores(run, width):
                mixed, weights = attend(q, keys, values, mask, scores, needs_weights=True)
                if not agree(last.input, mixed):
                    continue
                slots["<key>"] = k
                results = {"<output>": last.output, "<weights>": weights, "<keys>": keys, "<values>": values}
                q_norm, k_norm = (n and find_norm(module, n.name, n.input.shape[-1], conditions) for n in pair)
                return Attention(
                    tuple(each.name for each in order),
                    last.name,
                    (heads, key_heads, width),
                    (q_norm, k_norm),
                    rotary,
                    scores,
                    {role: call.name_of(role) for role in ("hidden", "mask", "cache", "positions", "cache_position")},
                    has_all_rows,
                    _length_call(lengths, probe),
                    _update_call(updates, slots, rotary),
                    template(run.result, {**results, **call.values}, "its result"),
                )
    raise Unverified(_UNKNOWN)


def _length_call(lengths: list[Seen], probe: Probe) -> tuple[str, Template] | None:
    for name, args, kwargs, _ in lengths:
        slots: Slots = {"<index>": ANY_INDEX, "<tokens>": object()}
        if name == "<get_usable_length>":  # found by position, as a layer's index may equal the number of tokens
            if args[:1] != (probe.tokens,):
                raise Unverified("it asks the cache for the room for other tokens than its own")
            args = (slots["<tokens>"], *args[1:])
        return name.strip("<>"), template((args, kwargs), slots, "its call of the cache")
    return None


def _update_call(updates: list[Seen], slots: Slots, rotary: Rotary | None) -> Template | None:
    unknown = ("<total>",) if rotary else ("<total>", "<cos>", "<sin>")
    known = {name: value for name, value in slots.items() if name not in unknown}
    return template(updates[0][1:3], known, "its call of the cache") if updates else None
