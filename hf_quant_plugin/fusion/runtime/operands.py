"""Takes the rotary tables, the mask and the position bias of one attention step from a call's arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...kernels.cpu.fused import DTYPES
from ...kernels.cpu.program import Mask, Tables, describe_mask, describe_tables
from ..calls import Slots
from ..plan import AttentionPlan, BiasArgument, BiasMethod, RotaryArgument, RotaryModule
from ..templates import compile_template


class Operands(NamedTuple):
    tables: Tables | None
    mask: Mask | None
    bias: Mask | None


class OperandReader:
    """Its methods change nothing but `slots`, and raise `ValueError` for an operand of the wrong shape."""

    def __init__(self, plan: AttentionPlan, module: nn.Module) -> None:
        self._plan = plan
        source, length = plan.rotary.source if plan.rotary else None, plan.cache_length
        self._length_call = (length.method, compile_template(length.arguments)) if length else None
        if isinstance(source, RotaryModule):
            self._rotary_module, self._fill_rotary_call = (
                module.get_submodule(source.name),
                compile_template(source.call),
            )
        if isinstance(plan.bias, BiasMethod):
            self._fill_bias_call = compile_template(plan.bias.call)
        self.calls_modules = isinstance(source, RotaryModule) or isinstance(plan.bias, BiasMethod)

    def read(self, x: Tensor, slots: Slots) -> Operands:
        plan = self._plan
        if self.calls_modules:
            self._note_lengths(x, slots)
        mask = slots[plan.arguments.mask] if plan.arguments.mask else None
        if mask is not None and plan.mask_has_all_rows:
            mask = mask[:, :, slots[plan.arguments.cache_position or ""]]
        bias = slots[plan.bias.name] if isinstance(plan.bias, BiasArgument) else None
        tables = self._read_tables(x, slots) if plan.rotary else None
        return Operands(tables, self._describe(mask, x), self._describe(bias, x))

    def compute_bias(self, module: nn.Module, keys: int, slots: Slots) -> Tensor:
        """Calls the method with which the module looks up its position bias."""
        source = self._plan.bias
        assert isinstance(source, BiasMethod)
        args, kwargs = self._fill_bias_call({**slots, "<total>": keys})
        return getattr(module.get_submodule(source.module), source.method)(*args, **kwargs)

    def _describe(self, mask: Tensor | None, x: Tensor) -> Mask | None:
        if mask is not None:
            batch, heads, rows, _ = mask.shape
            if batch not in (1, x.shape[0]) or heads not in (1, self._plan.layout.heads) or rows not in (1, x.shape[1]):
                raise ValueError("the attention mask does not have one row for each token")
        return describe_mask(mask)

    def _note_lengths(self, x: Tensor, slots: Slots) -> None:
        cache: Any = slots[self._plan.arguments.cache] if self._plan.arguments.cache else None
        slots["<tokens>"], slots["<device>"] = x.shape[1], x.device
        past = cache[0].shape[2] if type(cache) is tuple else 0
        if self._length_call:
            method, fill_arguments = self._length_call
            args, kwargs = fill_arguments(slots)
            past = int(getattr(cache, method)(*args, **kwargs))
        slots["<past>"], slots["<total>"] = past, past + x.shape[1]

    def _read_tables(self, x: Tensor, slots: Slots) -> Tables:
        rotary = self._plan.rotary
        assert rotary is not None
        if isinstance(rotary.source, RotaryArgument):
            cos, sin = slots["<cos>"], slots["<sin>"] = slots[rotary.source.name]
        else:
            cos, sin = self._call_rotary_module(rotary.source, x, slots)
        shape, (batch, tokens, _) = cos.shape, x.shape
        if shape != sin.shape or shape[0] not in (1, batch) or shape[1:] != (tokens, rotary.rotary_dim):
            raise ValueError("the rotary tables do not have one row for each token")
        if cos.dtype not in DTYPES or sin.dtype not in DTYPES:
            raise ValueError(f"the rotary tables are {cos.dtype}")
        return describe_tables(cos, sin)

    def _call_rotary_module(self, source: RotaryModule, x: Tensor, slots: Slots) -> tuple[Tensor, Tensor]:
        """Older attention code gets its tables from a submodule."""
        layout = self._plan.layout
        slots["<value>"] = torch.empty(
            len(x), layout.key_heads, x.shape[1], layout.head_dim, dtype=x.dtype, device="cpu"
        )
        args, kwargs = self._fill_rotary_call(slots)
        cos, sin = slots["<cos>"], slots["<sin>"] = self._rotary_module(*args, **kwargs)
        if source.covers_all_positions:
            positions = slots[self._plan.arguments.positions or ""]
            return cos.flatten(0, -2)[positions], sin.flatten(0, -2)[positions]
        return cos, sin
