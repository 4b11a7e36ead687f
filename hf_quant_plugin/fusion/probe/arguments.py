"""Makes up the arguments of an attention module or a block, of the same kinds as those of a real call."""

from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial
from types import SimpleNamespace
from typing import NoReturn, TypeGuard, cast

import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache

from ...kernels.cpu.fused import DTYPES
from ..calls import Call, NotFusable, Role, refuse_argument
from ..modules import walk
from .candidates import count_packed
from .run import BATCH, LONG_CONTEXT, Probe

CACHE_PARTS = ("self_attention_cache", "cross_attention_cache")
LENGTH_METHODS = ("get_seq_length", "get_usable_length")
MARK, READ = "<mark cross keys>", "<read cross keys>"
_SHORT_TOKENS = 3
_SHORT_PAST = 11
_SHORT_MEMORY = 5


class MadeUpCall:
    """`call` has `tokens` new tokens after `past` cached ones, and so `total` keys. Cross attention has `memory` keys.

    Its masks have `spare_keys` more columns than there are keys. Given `cross_heads`, their number and size, its cache
    holds the keys of cross attention already.
    """

    def __init__(
        self, probe: Probe, module: nn.Module, real: Call, spare_keys: int, cross_heads: tuple[int, int] | None
    ) -> None:
        if real.hidden.dim() != 3:
            raise NotFusable("its hidden states are not of the shape [batch, tokens, width]")
        self._probe, self._real, self._spare_keys, self._cross_heads = probe, real, spare_keys, cross_heads
        tokens, past = (LONG_CONTEXT, LONG_CONTEXT) if probe.is_long else (_SHORT_TOKENS, _SHORT_PAST)
        self.tokens = 1 if real.hidden.shape[1] == 1 else tokens
        self.past = 0 if real.get("cache") is None else past
        indices = {index for _, inner in walk(module) if type(index := vars(inner).get("layer_idx")) is int}
        while self.past and indices & {self.past, self.past + self.tokens}:
            self.past *= 2  # or a template could not tell the layer's index from a length
        self.total = self.past + self.tokens
        self.memory = LONG_CONTEXT + _SHORT_MEMORY if probe.is_long else _SHORT_MEMORY
        # Cross attention by itself takes its mask and its bias under the usual names.
        is_cross_only = real.get("memory") is not None and count_packed(module) <= 4
        self._usual_columns = self.memory if is_cross_only else self.total
        self.call = real.with_values({name: self._make_argument(name, role) for name, role in real.roles.items()})

    def _make_argument(self, name: str, role: Role) -> object:
        real = self._real.values[name]
        if role == "hidden":
            return self._probe.random(BATCH, self.tokens, real.shape[2])
        if role == "memory":
            return self._probe.random(BATCH, self.memory, _floats(name, real, rank=3).shape[2])
        if role in ("mask", "cross_mask"):
            return self._make_mask(real, self._usual_columns if role == "mask" else self.memory)
        if role in ("bias", "cross_bias"):
            columns = self._usual_columns if role == "bias" else self.memory
            return self._probe.random(BATCH, _floats(name, real, rank=4).shape[1], self.tokens, columns)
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

    def _make_mask(self, real: object, keys: int) -> Tensor:
        if type(real) is not Tensor or real.dim() != 4:
            raise NotFusable("its attention mask is not a 4-D tensor")
        if real.dtype not in (torch.bool, *DTYPES):
            raise NotFusable(f"its attention mask is {real.dtype}")
        keys += self._spare_keys
        has_all_rows = real.shape[2] > self._real.hidden.shape[1]
        values = self._probe.random(BATCH, 1, keys + 1 if has_all_rows else self.tokens, keys)
        if self._probe.is_long:
            return values.to(real.dtype) if real.dtype == torch.bool else values
        values[..., 0] = 1  # every query sees at least one key
        return values > -0.5 if real.dtype == torch.bool else values.masked_fill(values < -0.5, -1e38)

    def _make_cache(self, real: object) -> object:
        if _is_pair_of_tensors(real, rank=4):
            return tuple(self._probe.random(BATCH, each.shape[1], self.past, each.shape[3]) for each in real)
        if not isinstance(real, EncoderDecoderCache):
            return self._make_cache_stub(real, "")
        probe, stub = self._probe, self._make_cache_stub(real, None)
        vars(stub).update({part: self._make_cache_stub(getattr(real, part), part) for part in CACHE_PARTS})
        vars(stub)["is_updated"] = _Table(lambda _: bool(self._cross_heads), probe.record_calls(MARK, lambda *_: None))
        vars(vars(stub)[CACHE_PARTS[1]])["layers"] = _Table(self._read_cross_layer, None)
        return stub

    def _make_cache_stub(self, real: object, part: str | None) -> object:
        """`part` is one of `CACHE_PARTS`, or "" for a plain cache, or None for the cache that holds the two parts."""
        kind = type(real)
        if not hasattr(kind, "update") or isinstance(real, Mapping):
            raise NotFusable(f"its cache is a {kind.__name__}, which fusion does not support")
        stub: object = object.__new__(_make_cache_stub_class(cast(Hashable, kind)))
        if part is not None:
            vars(stub)["update"] = self._probe.record_calls(update_name(part), partial(self._update_cache, part))
        for name in LENGTH_METHODS:
            if hasattr(kind, name) and not part:
                vars(stub)[name] = self._probe.record_calls(f"<{name}>", lambda *_, **__: self.past)
        return stub

    def _update_cache(self, part: str, key: Tensor, value: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        added, total = (self.memory, self.memory) if part == CACHE_PARTS[1] else (self.tokens, self.total)
        if key.dim() != 4 or key.shape != value.shape or key.shape[2] != added:
            raise NotFusable("it caches something other than its keys and values")
        return self._make_rows(key.shape[1], total, key.shape[3])

    def _make_rows(self, heads: int, count: int, width: int) -> tuple[Tensor, Tensor]:
        return self._probe.random(BATCH, heads, count, width), self._probe.random(BATCH, heads, count, width)

    def _read_cross_layer(self, index: object) -> SimpleNamespace:
        if not self._cross_heads:
            raise NotFusable("it reads the cache of cross attention before that is filled")
        if not self._probe.calls_of(READ):
            heads, width = self._cross_heads
            self._probe.record_calls(READ, lambda _: self._make_rows(heads, self.memory, width))(index)
        (read,) = self._probe.calls_of(READ)
        if read.args[0] is not index:
            raise NotFusable("it reads the cache of another layer")
        return SimpleNamespace(keys=read.output[0], values=read.output[1])


def update_name(part: str) -> str:
    """The name under which a probe records the updates of a cache, or of one of its parts."""
    return f"<update {part}>"


class _Table:
    """Stands in for a dict or a list of a cache's, whose keys are opaque layer indices."""

    def __init__(self, read: Callable[[object], object], write: Callable[..., object] | None) -> None:
        self._read, self._write = read, write

    def __getitem__(self, index: object) -> object:
        return self._read(index)

    get = __getitem__

    def __setitem__(self, index: object, value: object) -> None:
        if self._write is None:
            raise NotFusable("it replaces a layer of the cache")
        self._write(index, value)

    def __len__(self) -> int:
        return 1


def _floats(name: str, real: object, rank: int) -> Tensor:
    if type(real) is not Tensor or real.dim() != rank or real.dtype not in DTYPES:
        raise NotFusable(f"{name} is not a {rank}-D tensor of floats")
    return real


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

    return type(kind.__name__, (kind,), {"__getattribute__": get_attribute})
