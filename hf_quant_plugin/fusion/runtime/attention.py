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
from .runner import DECLINED, Runner

_MOST_NATIVE_TOKENS = 4  # for more, torch's blocked attention in fp32 is faster


def bind_attention(plan: AttentionPlan, module: nn.Module, call: Call) -> Runner:
    attention = BoundAttention(plan, module, needs_weights="<weights>" in slots_used(plan.result))
    hidden, fill_result = plan.arguments.hidden, compile_template(plan.result)
    return lambda slots: fill_result(slots) if attention.run(slots[hidden], slots) else DECLINED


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
        self.layer_index = getattr(module, "layer_idx", None)
        self.mask_name, self.cache_name = plan.arguments.mask, plan.arguments.cache
        self.fill_update = compile_template(plan.cache_update) if plan.cache_update else None
        source = rotary.source if rotary else None
        self.tables_name = source.name if isinstance(source, RotaryArgument) else None
        self.rotary_module = _BoundRotaryModule(plan, source, module) if isinstance(source, RotaryModule) else None

    def run(self, x: Tensor, slots: Slots) -> bool:
        """Puts the results in `slots`. Returns False, with the cache untouched, if a shape is not the probed one."""
        plan, layout = self.plan, self.plan.layout
        batch, tokens, _ = x.shape
        mask = slots[self.mask_name] if self.mask_name else None
        cache: Any = slots[self.cache_name] if self.cache_name else None
        if mask is not None:
            if plan.mask_has_all_rows:
                mask = mask[:, :, slots[plan.arguments.cache_position or ""]]
            mask_batch, mask_heads, mask_rows, _ = mask.shape
            if mask_batch not in (1, batch) or mask_heads not in (1, layout.heads) or mask_rows != tokens:
                return False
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
                return False

        query = fused.heads(x, self.projection, cos, sin, key, value)
        if self.fill_update:
            args, kwargs = self.fill_update(slots)
            key, value = cache.update(*args, **kwargs)
        elif cache is not None:
            key, value = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
        slots["<keys>"], slots["<values>"] = key, value

        scores = plan.scores
        if tokens <= _MOST_NATIVE_TOKENS and not self.needs_weights:
            attended = fused.attend(query, key, value, mask, scores.scale, scores.cap, scores.is_causal)
        elif scores.cap or self.needs_weights:
            attended, weights = attend_with_weights(query, key, value, mask, scores)
            slots["<weights>"] = weights.to(x.dtype) if self.needs_weights else None
        else:
            attended = attend_with_sdpa(query, key, value, mask, scores)
        slots["<output>"] = fused.branch(attended, self.output, x if self.adds_input else None, x.dtype)
        return True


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
