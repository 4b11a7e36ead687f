"""Makes up the arguments of an attention module or a block, of the same kinds as those of a real call."""

from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import NoReturn, TypeGuard, cast

import torch
from torch import Tensor, nn

from ...kernels.cpu.fused import DTYPES
from ..calls import Call, NotFusable, Role, refuse_argument
from .run import BATCH, LONG_CONTEXT, Probe

_SHORT_TOKENS = 3
_SHORT_PAST = 11


class MadeUpCall:
    """`call` has `tokens` new tokens after `past` cached ones, and so `total` keys.

    Its mask has `spare_keys` more columns than there are keys.
    """

    def __init__(self, probe: Probe, module: nn.Module, real: Call, spare_keys: int = 0) -> None:
        if real.hidden.dim() != 3:
            raise NotFusable("its hidden states are not of the shape [batch, tokens, width]")
        self._probe, self._real, self._spare_keys = probe, real, spare_keys
        tokens, past = (LONG_CONTEXT, LONG_CONTEXT) if probe.is_long else (_SHORT_TOKENS, _SHORT_PAST)
        self.tokens = 1 if real.hidden.shape[1] == 1 else tokens
        self.past = 0 if real.get("cache") is None else past
        if self.past and getattr(module, "layer_idx", None) in (self.past, self.past + self.tokens):
            self.past *= 2  # or a template could not tell the layer's index from a length
        self.total = self.past + self.tokens
        self.call = real.with_values({name: self._make_argument(name, role) for name, role in real.roles.items()})

    def _make_argument(self, name: str, role: Role) -> object:
        real = self._real.values[name]
        if role == "hidden":
            return self._probe.random(BATCH, self.tokens, real.shape[2])
        if role == "mask":
            return self._make_mask(real)
        if role == "rotary":
            return self._make_rotary_tables(name, real)
        if role == "cache":
            return self._make_cache(real)
        if role == "unused":
            return _make_unreadable_tensor(name)
        return real if role == "flag" else self._make_positions(name, role, real)

    def _make_rotary_tables(self, name: str, real: object) -> tuple[Tensor, ...]:
        if not _is_pair_of_tensors(real, rank=3):
            raise NotFusable(f"{name} is not a pair of cos and sin tables of the shape [batch, tokens, width]")
        return tuple(self._probe.random(BATCH, self.tokens, each.shape[-1]) for each in real)

    def _make_positions(self, name: str, role: Role, real: object) -> Tensor:
        """Makes position ids, cache positions or a padding mask."""
        if type(real) is not Tensor or real.dim() != (1 if role == "cache_position" else 2):
            raise NotFusable(f"{name} has a shape that fusion does not support")
        positions = torch.arange(self.past, self.total, device=self._probe.device)
        if role == "positions":
            positions = torch.stack([positions, positions.flip(0) // 2])
        elif role != "cache_position":
            positions = positions.new_ones(BATCH, self.total)
        return positions.to(real.dtype)

    def _make_mask(self, real: object) -> Tensor:
        if type(real) is not Tensor or real.dim() != 4:
            raise NotFusable("its attention mask is not a 4-D tensor")
        if real.dtype not in (torch.bool, *DTYPES):
            raise NotFusable(f"its attention mask is {real.dtype}")
        keys = self.total + self._spare_keys
        has_all_rows = real.shape[2] > self._real.hidden.shape[1]
        values = self._probe.random(BATCH, 1, keys + 1 if has_all_rows else self.tokens, keys)
        if self._probe.is_long:
            return values.to(real.dtype) if real.dtype == torch.bool else values
        values[..., 0] = 1  # every query sees at least one key
        return values > -0.5 if real.dtype == torch.bool else values.masked_fill(values < -0.5, -1e38)

    def _make_cache(self, real: object) -> object:
        if _is_pair_of_tensors(real, rank=4):
            return tuple(self._probe.random(BATCH, each.shape[1], self.past, each.shape[3]) for each in real)
        kind = getattr(type(real), "_stands_for", type(real))  # a block's probe passes its stub on to attention's
        if not hasattr(kind, "update") or isinstance(real, Mapping):
            raise NotFusable(f"its cache is a {kind.__name__}, which fusion does not support")
        methods: dict[str, Callable[..., object]] = {
            "update": self._update_cache,
            "get_seq_length": self._get_cache_length,
            "get_usable_length": self._get_cache_length,
        }
        stub: object = object.__new__(_make_cache_stub_class(cast(Hashable, kind)))
        for name, method in methods.items():
            if hasattr(kind, name):
                vars(stub)[name] = self._probe.record_calls(f"<{name}>", method)
        return stub

    def _get_cache_length(self, *_: object, **__: object) -> int:
        return self.past

    def _update_cache(self, key: Tensor, value: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        if key.dim() != 4 or key.shape != value.shape or key.shape[2] != self.tokens:
            raise NotFusable("it caches something other than its keys and values")
        shape = (*key.shape[:2], self.total, key.shape[3])
        return self._probe.random(*shape), self._probe.random(*shape)


def _make_unreadable_tensor(name: str) -> Tensor:
    """Returns a tensor that can only be passed on. Reading anything of it, even its shape, ends the probe."""

    class Unreadable(Tensor):
        @classmethod
        def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
            refuse_argument(name)

    return torch.empty(0, device="cpu").as_subclass(Unreadable)


def _is_pair_of_tensors(value: object, rank: int) -> TypeGuard[tuple[Tensor, Tensor]]:
    return type(value) is tuple and [type(each) is Tensor and each.ndim for each in value] == [rank, rank]


@cache
def _make_cache_stub_class(kind: type) -> type:
    """Returns a subclass of a cache's class, as code may test for that, which offers only its instance's attributes."""

    def get_attribute(self: object, name: str) -> object:
        if name.startswith("__"):
            return object.__getattribute__(self, name)
        if name not in vars(self):
            raise NotFusable(f"it uses the cache for more than keys and values ({name})")
        return vars(self)[name]

    return type(kind.__name__, (kind,), {"__getattribute__": get_attribute, "_stands_for": kind})
