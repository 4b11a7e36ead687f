"""Runs an attention plan, on the caller's own cache."""

from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.cpu import fused
from ..calls import Call, Slots
from ..formulas import attend_with_sdpa, attend_with_weights
from ..plan import AttentionPlan, RotaryArgument, RotaryModule
from ..templates import compile_template, slots_used
from .norm import Residual, bind_norm
from .runner import DECLINED, Runner, decline

_MOST_NATIVE_TOKENS = 4  # for more, torch's blocked attention in fp32 is faster


def bind_attention(plan: AttentionPlan, module: nn.Module, call: Call) -> Runner:
    attention = BoundAttention(plan, module, needs_weights="<weights>" in slots_used(plan.result))
    hidden, fill_result = plan.arguments.hidden, compile_template(plan.result)
    return lambda slots: DECLINED if attention.run(slots[hidden], slots) is DECLINED else fill_result(slots)


class BoundAttention:
    """An attention plan with its module's layers. Given a block's `residual`, it also runs the norms and the sum."""

    def __init__(
        self, plan: AttentionPlan, module: nn.Module, needs_weights: bool, residual: Residual | None = None
    ) -> None:
        self.plan, self.needs_weights, self.adds_input = plan, needs_weights, residual is not None
        before, after, factor = residual or Residual(None, None, 1.0)
        layout, rotary = plan.layout, plan.rotary
        self.projection = fused.Heads(
            before,
            fused.layers(module, plan.qkv),
            bind_norm(plan.query_norm, module),
            bind_norm(plan.key_norm, module),
            layout.heads,
            layout.key_heads,
            layout.head_dim,
            fused.ROTARY_STYLES.index(rotary.style) if rotary else 0,
            rotary.rotary_dim if rotary else 0,
        )
        self.output = fused.Branch((), 0, fused.layers(module, [plan.output]), None, after, factor)
        scores = plan.scores
        self.native_scores = (scores.scale, scores.cap, scores.is_causal, 0.0 if scores.uses_sdpa else torch.nan)
        self.layer_index = getattr(module, "layer_idx", None)
        self.mask_name, self.cache_name = plan.arguments.mask, plan.arguments.cache
        self.fill_update = compile_template(plan.cache_update) if plan.cache_update else None
        source = rotary.source if rotary else None
        self.tables_name = source.name if isinstance(source, RotaryArgument) else None
        self.rotary_module = _BoundRotaryModule(plan, source, module) if isinstance(source, RotaryModule) else None

    def run(self, x: Tensor, slots: Slots) -> object:
        """Puts the results in `slots`. Returns `DECLINED`, with the cache untouched, for an unsuitable input."""
        plan, layout = self.plan, self.plan.layout
        batch, tokens, _ = x.shape
        if not (batch and tokens):
            return DECLINED
        mask = slots[self.mask_name] if self.mask_name else None
        cache: Any = slots[self.cache_name] if self.cache_name else None
        if mask is not None:
            if plan.mask_has_all_rows:
                mask = mask[:, :, slots[plan.arguments.cache_position or ""]]
            mask_batch, mask_heads, mask_rows, mask_keys = mask.shape
            if mask_batch not in (1, batch) or mask_heads not in (1, layout.heads) or mask_rows != tokens:
                return decline("the attention mask does not have one row for each token")
        key = x.new_empty((batch, layout.key_heads, tokens, layout.head_dim))
        value = torch.empty_like(key)
        slots["<key>"], slots["<value>"], slots["<index>"] = key, value, self.layer_index
        cos = sin = None
        if plan.rotary:
            if self.rotary_module:
                cos, sin = self.rotary_module.make_tables(slots, cache, tokens)
            else:
                cos, sin = slots["<cos>"], slots["<sin>"] = slots[self.tables_name or ""]
            shape = cos.shape
            if shape != sin.shape or shape[0] not in (1, batch) or shape[1:] != (tokens, plan.rotary.rotary_dim):
                return decline("the rotary tables do not have one row for each token")
        try:
            query = fused.heads(x, self.projection, cos, sin, key, value)
        except ValueError as error:  # the kernel checks its tensors before it starts
            return decline(error)

        if self.fill_update:
            args, kwargs = self.fill_update(slots)
            key, value = cache.update(*args, **kwargs)
        elif cache is not None:
            key, value = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
        slots["<keys>"], slots["<values>"] = key, value
        if mask is not None and not plan.cuts_mask and mask_keys > key.shape[2]:  # the original code raises here too
            raise RuntimeError(f"The attention mask has {mask_keys} columns, and there are only {key.shape[2]} keys.")

        # The cache has changed, so the call can no longer be declined. Torch takes whatever the kernel does not.
        attended = None
        if tokens <= _MOST_NATIVE_TOKENS and not self.needs_weights:
            try:  # noqa: SIM105 (`suppress` would cost three Python calls for each block and token)
                attended = fused.attend(query, key, value, mask, *self.native_scores)
            except ValueError:  # such as a mask that broadcasts over the keys, or a cache that returns fp64
                pass
        if attended is None:
            attended = self._attend_in_torch(query, key, value, mask, slots, x.dtype)
        slots["<output>"] = fused.branch(attended, self.output, x if self.adds_input else None, x.dtype)
        return None

    def _attend_in_torch(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, slots: Slots, dtype: torch.dtype
    ) -> Tensor:
        scores = self.plan.scores
        if not scores.cap and not self.needs_weights and (scores.uses_sdpa or _is_finite(query, key, value, mask)):
            return attend_with_sdpa(query, key, value, mask, scores)
        attended, weights = attend_with_weights(query, key, value, mask, scores)
        if self.needs_weights:
            slots["<weights>"] = weights.to(dtype)
        return attended


def _is_finite(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether every value is finite and every query sees a key, so that SDPA has no NaN to turn into zeros."""
    if mask is not None and not mask[..., : key.shape[2]].amax(-1).isfinite().all():
        return False
    return all(each.sum(dtype=torch.float32).isfinite() for each in (query, key, value))


class _BoundRotaryModule:
    """Calls the submodule from which older attention code gets its rotary tables."""

    def __init__(self, plan: AttentionPlan, source: RotaryModule, attention: nn.Module) -> None:
        self.module, self.fill_call = attention.get_submodule(source.name), compile_template(source.call)
        self.positions_name = plan.arguments.positions if source.covers_all_positions else None
        length = plan.cache_length
        self.length_call = (length.method, compile_template(length.arguments)) if length else None

    def make_tables(self, slots: Slots, cache: object, tokens: int) -> tuple[Tensor, Tensor]:
        """Returns cos and sin for this call's tokens."""
        slots["<tokens>"] = tokens
        past = cache[0].shape[2] if type(cache) is tuple else 0
        if self.length_call:
            method, fill_arguments = self.length_call
            args, kwargs = fill_arguments(slots)
            past = getattr(cache, method)(*args, **kwargs)
        slots["<total>"] = past + tokens
        args, kwargs = self.fill_call(slots)
        cos, sin = slots["<cos>"], slots["<sin>"] = self.module(*args, **kwargs)
        if self.positions_name:
            positions = slots[self.positions_name]
            return cos.flatten(0, -2)[positions], sin.flatten(0, -2)[positions]
        return cos, sin
