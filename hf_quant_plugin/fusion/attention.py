"""Runs a recognised attention module, on the caller's own cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..kernels.cpu import fused
from .calls import Call, Slots, Template
from .norm import Norm

DECLINED = object()  # the result of a call that has to go to the original forward after all
_MOST_NATIVE_TOKENS = 4  # for more, torch's blocked attention in fp32 is faster


@dataclass(frozen=True)
class Rotary:
    """Where the tables come from: an argument, or a call of a submodule."""

    style: str
    width: int
    argument: str | None = None
    module: str | None = None
    call: Template | None = None
    is_by_position: bool = False  # a table of all positions, and not of this call's


@dataclass(frozen=True)
class Scores:
    """`softmax(cap * tanh(scale * q k' / cap) + mask)`. A `cap` of 0 is none."""

    scale: float
    cap: float
    is_causal: bool  # with no mask, counting from the first key


@dataclass(frozen=True)
class Attention:
    first: tuple[str, ...]  # side by side, they give q, k and v
    last: str
    sizes: tuple[int, int, int]  # heads, key heads, head width
    norms: tuple[Norm | None, Norm | None]  # of q and k
    rotary: Rotary | None
    scores: Scores
    names: dict[str, str | None]  # the argument in each role
    mask_has_all_rows: bool
    length: tuple[str, Template] | None  # how it asks the cache for its length
    update: Template | None  # None where the cache is a tuple
    result: Template

    def bind(self, module: nn.Module, call: Call) -> Callable[[Slots], Any] | None:
        if not call.get("hidden").is_cpu:
            return None
        run, hidden = BoundAttention(self, module, "<weights>" in self.result.uses), self.names["hidden"] or ""
        return lambda slots: self.result.fill(slots) if run(slots[hidden], slots) else DECLINED


class BoundAttention:
    """`before`, `after` and `factor` are a block's: the output is then `x + factor * after(attention(before(x)))`."""

    def __init__(
        self,
        spec: Attention,
        module: Any,
        needs_weights: bool,
        before: fused.Norm | None = None,
        after: fused.Norm | None = None,
        factor: float | None = None,
    ) -> None:
        self.spec, self.needs_weights, self.has_residual = spec, needs_weights, factor is not None
        rotary = spec.rotary
        q_norm, k_norm = (norm.bind(module) if norm else None for norm in spec.norms)
        turn = (fused.ROTARY_STYLES.index(rotary.style), rotary.width) if rotary else (0, 0)
        self.heads = fused.Heads(before, fused.layers(module, spec.first), q_norm, k_norm, *spec.sizes, *turn)
        self.branch = fused.Branch((), 0, fused.layers(module, [spec.last]), None, after, factor or 1.0)
        self.rotary_module = module.get_submodule(rotary.module) if rotary and rotary.module else None
        self.index = getattr(module, "layer_idx", None)
        self.mask, self.cache = spec.names["mask"], spec.names["cache"]

    def __call__(self, x: Tensor, slots: Slots) -> bool:
        """Puts its results in `slots`. False, with the cache untouched, where a shape is not the probed one."""
        spec, (batch, tokens, _) = self.spec, x.shape
        heads, key_heads, width = spec.sizes
        mask: Any = slots[self.mask] if self.mask else None
        cache: Any = slots[self.cache] if self.cache else None
        if mask is not None:
            if spec.mask_has_all_rows:
                mask = mask[:, :, slots[spec.names["cache_position"] or ""]]
            if mask.shape[0] not in (1, batch) or mask.shape[1] not in (1, heads) or mask.shape[2] != tokens:
                return False
        value = torch.empty_like(key := x.new_empty((batch, key_heads, tokens, width)))
        slots["<key>"], slots["<value>"], slots["<index>"] = key, value, self.index
        cos = sin = None
        if spec.rotary:
            cos, sin = self._tables(spec.rotary, slots, cache, tokens)
            shape = cos.shape
            if shape != sin.shape or shape[0] not in (1, batch) or shape[1:] != (tokens, spec.rotary.width):
                return False
        query = fused.heads(x, self.heads, cos, sin, key, value)
        if spec.update:
            args, kwargs = spec.update.fill(slots)
            key, value = cache.update(*args, **kwargs)
        elif cache is not None:
            key, value = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
        slots["<keys>"], slots["<values>"], scores = key, value, spec.scores
        if tokens <= _MOST_NATIVE_TOKENS and not self.needs_weights:
            mixed = fused.attend(query, key, value, mask, scores.scale, scores.cap, scores.is_causal)
        else:
            mixed, weights = attend(query, key, value, mask, scores, self.needs_weights)
            slots["<weights>"] = weights.to(x.dtype) if self.needs_weights else None
        slots["<output>"] = fused.branch(mixed, self.branch, x if self.has_residual else None, x.dtype)
        return True

    def _tables(self, rotary: Rotary, slots: Slots, cache: Any, tokens: int) -> tuple[Tensor, Tensor]:
        if rotary.argument:
            cos, sin = slots["<cos>"], slots["<sin>"] = slots[rotary.argument]
            return cos, sin
        slots["<tokens>"], past = tokens, cache[0].shape[2] if type(cache) is tuple else 0
        if self.spec.length:
            args, kwargs = self.spec.length[1].fill(slots)
            past = getattr(cache, self.spec.length[0])(*args, **kwargs)
        slots["<total>"] = past + tokens
        args, kwargs = rotary.call.fill(slots)  # type: ignore[union-attr]
        cos, sin = slots["<cos>"], slots["<sin>"] = self.rotary_module(*args, **kwargs)  # type: ignore[misc]
        if rotary.is_by_position:
            positions = slots[self.spec.names["positions"] or ""]
            return cos.flatten(0, -2)[positions], sin.flatten(0, -2)[positions]
        return cos, sin


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, scores: Scores, needs_weights: bool) -> Any:
    """In fp32: the heads side by side as `[batch, tokens, width]`, and the weights if they are needed."""
    key, value, weights = key.float(), value.float(), None
    if mask is not None:
        mask = mask[..., : key.shape[2]]
        mask = mask.float() if mask.is_floating_point() else mask
    if not scores.cap and not needs_weights:
        mixed = functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=scores.is_causal, scale=scores.scale, enable_gqa=True
        )
    else:
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
        weights = (query @ key.mT).mul_(scores.scale)
        if scores.cap:
            weights.div_(scores.cap).tanh_().mul_(scores.cap)
        if scores.is_causal:
            mask = torch.ones_like(weights[0, 0], dtype=torch.bool).tril_()
        if mask is not None:
            weights.add_(mask) if mask.is_floating_point() else weights.masked_fill_(~mask, torch.finfo().min)
        weights = weights.softmax(-1)
        mixed = weights @ value
    return mixed.transpose(1, 2).flatten(2), weights
