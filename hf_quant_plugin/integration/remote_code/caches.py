"""Key-value caches with the methods and constructors that they had in transformers 4."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, GenerationMixin, PretrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

OLD_CACHE_NAME = "past_key_values"
_LIBRARY_INPUTS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
# What generate() calls the cache in the installed release.
CACHE_NAME = "cache" if "cache" in _LIBRARY_INPUTS else OLD_CACHE_NAME
REMOVED_CACHE_MEMBERS = frozenset(
    {"seen_tokens", "get_usable_length", "from_legacy_cache", "to_legacy_cache", "key_cache", "get_max_cache_shape"}
)

_Value = TypeVar("_Value")


class _LayerTensors(Sequence[Tensor]):
    """The list that `key_cache` or `value_cache` used to be, as a view of the cache's layers."""

    def __init__(self, layers: list[DynamicLayer], field: str) -> None:
        self.layers, self.field = layers, field

    def _tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers if (tensor := getattr(layer, self.field)) is not None]

    def __len__(self) -> int:
        return len(self._tensors())

    def __getitem__(self, index: int) -> Tensor:  # type: ignore[override]
        return self._tensors()[index]

    def __setitem__(self, index: int, tensor: Tensor) -> None:
        while len(self.layers) <= index:
            self.layers.append(DynamicLayer())
        layer = self.layers[index]
        setattr(layer, self.field, tensor)
        layer.is_initialized, layer.dtype, layer.device = True, tensor.dtype, tensor.device

    def append(self, tensor: Tensor) -> None:
        self[len(self)] = tensor

    def replace(self, tensors: Iterable[Tensor]) -> None:
        new = list(tensors)
        for layer in self.layers[len(new) :]:
            setattr(layer, self.field, None)
        for index, tensor in enumerate(new):
            self[index] = tensor


def _layer_tensors(field: str) -> property:
    return property(
        lambda cache: _LayerTensors(cache.layers, field),
        lambda cache, tensors: _LayerTensors(cache.layers, field).replace(tensors),
    )


class _StandsForBase(type):
    """Makes `isinstance(x, Replacement)` true for every instance of the library class that it replaces."""

    def __instancecheck__(cls, instance: object) -> bool:
        if "_stands_for_base" in vars(cls):
            return isinstance(instance, cls.__bases__[0])
        return super().__instancecheck__(instance)


class _OldMethods:
    """What every cache could do."""

    # Old subclasses assign these, and they are now properties that cannot be set.
    batch_size = max_batch_size = max_cache_len = None

    @property
    def seen_tokens(self: Cache) -> int:
        return int(self.get_seq_length())

    def get_usable_length(self: Cache, new_seq_length: int, layer_idx: int = 0) -> int:
        return int(self.get_seq_length(layer_idx))

    def get_max_length(self, layer_idx: int | None = None) -> int | None:
        """None for a cache that grows. transformers 5 gives -1, with which old code would cut its mask."""
        return None

    get_max_cache_shape = get_max_length


def _add_old_methods(cls: type[_Value]) -> type[_Value]:
    """Copies them in, so that the library's class stays the only base and a cache can change class in place."""
    for name, member in vars(_OldMethods).items():
        if not name.startswith("__"):
            setattr(cls, name, member)
    return cls


@_add_old_methods
class LegacyCacheBase(Cache, metaclass=_StandsForBase):
    """`Cache` as the base of a model's own cache, whose constructor took no arguments."""

    _stands_for_base = True
    is_compileable = False

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **(kwargs if args or kwargs else {"layers": []}))


@_add_old_methods
class LegacyCache(DynamicCache, metaclass=_StandsForBase):
    """A `DynamicCache` with its old methods. It also passes for the tuple that it used to be turned into."""

    _stands_for_base = True
    key_cache = _layer_tensors("keys")
    value_cache = _layer_tensors("values")

    def __new__(cls, *args: object, **kwargs: object) -> "LegacyCache":
        cache = super().__new__(cls)
        DynamicCache.__init__(cache)  # old subclasses often do not call it
        return cache

    def __init__(self, *args: object, **kwargs: object) -> None:
        if not args or not isinstance(args[0], int):  # some releases took the number of layers
            super().__init__(*args, **kwargs)

    @classmethod
    def from_legacy_cache(cls, past_key_values: Iterable[Sequence[Tensor]] | None = None, *_: object) -> Cache:
        if isinstance(past_key_values, Cache):
            return past_key_values
        cache = cls()
        for index, (keys, values) in enumerate(past_key_values or ()):
            cache.update(keys, values, index)
        return cache

    def to_legacy_cache(self) -> "LegacyCache":
        return self

    def __len__(self) -> int:
        """Counts only the layers that hold something, as old code takes an empty cache to be false."""
        return max((index + 1 for index, layer in enumerate(self.layers) if layer.get_seq_length()), default=0)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.layers[index].keys, self.layers[index].values

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return (self[index] for index in range(len(self)))


@_add_old_methods
class LegacyEncoderDecoderCache(EncoderDecoderCache, metaclass=_StandsForBase):
    """An `EncoderDecoderCache` with its old methods."""

    _stands_for_base = True

    @classmethod
    def from_legacy_cache(cls, past_key_values: Sequence[Sequence[Tensor]] | None = None) -> Cache:
        if isinstance(past_key_values, Cache):
            return past_key_values
        own = [layer[:2] for layer in past_key_values or ()]
        cross = [layer[2:] for layer in past_key_values or () if len(layer) > 2]
        return cls(LegacyCache.from_legacy_cache(own), LegacyCache.from_legacy_cache(cross))

    def to_legacy_cache(self) -> "LegacyEncoderDecoderCache":
        return self

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        cross = self.cross_attention_cache[index] if len(self.cross_attention_cache) else ()
        return (*self.self_attention_cache[index], *cross)


class HybridCache(LegacyCache):
    """The cache of models that mix full and sliding-window attention. This one grows, and keeps every key.

    Their code cuts its mask to the window itself, and names that window in each update.
    """

    def __init__(self, *args: object, max_cache_len: int | None = None, **kwargs: object) -> None:
        self.first_length = args[2] if len(args) > 2 else max_cache_len

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, cache_kwargs: dict[str, int] | None = None
    ) -> tuple[Tensor, Tensor]:
        keys, values = super().update(key_states, value_states, layer_idx)
        if window := (cache_kwargs or {}).get("sliding_window"):
            visible = max(window, key_states.shape[2])
            return keys[:, :, -visible:], values[:, :, -visible:]
        return keys, values

    def get_max_length(self, layer_idx: int | None = None) -> int | None:
        """The width of the next step's mask. After the first step, a step is one token."""
        return self.seen_tokens + 1 if self.seen_tokens else self.first_length  # type: ignore[return-value]

    get_max_cache_shape = get_max_length


class MambaCache:
    """The state of each state-space layer: the last inputs of its convolution, and its recurrent state."""

    is_compileable = False

    def __init__(
        self,
        config: PretrainedConfig,
        batch_size: int | None = None,
        dtype: torch.dtype = torch.float16,
        device: torch.device | str | None = None,
        max_batch_size: int | None = None,
    ) -> None:
        self.dtype, self.batch_size = dtype, batch_size or max_batch_size or 1
        shape = (config.num_hidden_layers, self.batch_size, config.intermediate_size)
        self.conv_states = list(torch.zeros(*shape, config.conv_kernel, dtype=dtype, device=device))
        self.ssm_states = list(torch.zeros(*shape, config.state_size, dtype=dtype, device=device))

    def update_conv_state(self, layer_idx: int, new_conv_state: Tensor, cache_position: Tensor) -> Tensor:
        """Appends inputs, [batch, channels, tokens], and returns as many of the latest as the kernel is wide."""
        state = self.conv_states[layer_idx].to(new_conv_state.device)
        joined = torch.cat([state, new_conv_state.to(state.dtype)], dim=-1)
        self.conv_states[layer_idx] = joined[..., -state.shape[-1] :].contiguous()
        return self.conv_states[layer_idx]

    def update_ssm_state(self, layer_idx: int, new_ssm_state: Tensor) -> Tensor:
        self.ssm_states[layer_idx] = new_ssm_state
        return new_ssm_state

    def reorder_cache(self, beams: Tensor) -> None:
        self.conv_states = [state[beams.to(state.device)] for state in self.conv_states]
        self.ssm_states = [state[beams.to(state.device)] for state in self.ssm_states]


def add_old_cache_methods(value: Cache) -> Cache:
    """Gives a cache of the library's its old methods, in place, so that the caller's own object is the one filled.

    Any other value is returned as it is.
    """
    if type(value) is DynamicCache:
        value.__class__ = LegacyCache
        value.layer_class_to_replicate = value.layer_class_to_replicate or DynamicLayer
        for index, layer in enumerate(value.layers):
            if type(layer) is DynamicSlidingWindowLayer and not layer.get_seq_length():
                value.layers[index] = DynamicLayer()  # old code masks its window itself, and counts on every key
    elif type(value) is EncoderDecoderCache:
        value.__class__ = LegacyEncoderDecoderCache
        add_old_cache_methods(value.self_attention_cache)
        add_old_cache_methods(value.cross_attention_cache)
    return value
