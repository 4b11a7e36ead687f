"""Makes the caches that a model makes for itself grow in place. One that the caller passes is left as it is."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..compat import patches
from ..compat.caches import takes_old_cache
from ..log import warn_once
from .layers import GrowingLayer, grow

_CACHE_NAMES = ("cache", "past_key_values")
_STOCK_UPDATES = (DynamicLayer.update, DynamicSlidingWindowLayer.update)


@dataclass(frozen=True)
class _CacheHook:
    """A model's forward hook. It takes over the cache that a call has made and returns."""

    bits: int | None

    def __call__(self, model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], output: object) -> None:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or not isinstance(output, Mapping):
            return
        for cache in (value for name, value in output.items() if name in _CACHE_NAMES):
            if not any(cache is each for each in (*args, *kwargs.values())):
                take_over(cache, self.bits)


def register() -> None:
    patches.wrap("generation_cache", _prepare_cache)


def attach(model: nn.Module, bits: int | None) -> None:
    for inner in model.modules():
        if isinstance(inner, PreTrainedModel):
            inner.register_forward_hook(_CacheHook(bits), with_kwargs=True)


def detach(model: nn.Module) -> None:
    for inner in model.modules():
        for key in [key for key, hook in inner._forward_hooks.items() if isinstance(hook, _CacheHook)]:
            del inner._forward_hooks[key], inner._forward_hooks_with_kwargs[key]


def _find_hook(model: nn.Module) -> _CacheHook | None:
    return next((each for each in model._forward_hooks.values() if isinstance(each, _CacheHook)), None)


def packed_cache_argument(model: nn.Module) -> dict[str, DynamicCache]:
    """Returns the argument with which even a first forward pass attends to packed keys, if `kv_bits` is set."""
    owner = next((each for each in model.modules() if _find_hook(each)), None)
    hook = _find_hook(owner) if owner else None
    if not hook or not hook.bits or not getattr(owner, "_supports_default_dynamic_cache", bool)():
        return {}
    assert isinstance(owner, PreTrainedModel)
    take_over(cache := DynamicCache(config=owner.config), hook.bits)
    return {"past_key_values" if takes_old_cache(owner) else "cache": cache}


def _prepare_cache(
    original: Callable[..., object],
    model: nn.Module,
    generation_config: Any,
    model_kwargs: dict[str, object],
    *args: object,
    **kwargs: object,
) -> object:
    """Runs where `generate()` makes its cache."""
    if (hook := _find_hook(model)) is None:
        return original(model, generation_config, model_kwargs, *args, **kwargs)
    given = [model_kwargs.get(name) for name in _CACHE_NAMES]
    result = original(model, generation_config, model_kwargs, *args, **kwargs)
    for cache in map(model_kwargs.get, _CACHE_NAMES):
        if cache is not None and not any(cache is each for each in given):
            take_over(cache, hook.bits)
        elif cache is not None and hook.bits and not any(isinstance(each, GrowingLayer) for each in _layers_of(cache)):
            warn_once("kv_bits has no effect on a cache that you pass. Pass none, or one that this model has returned.")
    return result


def take_over(cache: Any, bits: int | None) -> None:
    """Makes each plain dynamic layer of a cache a growing one."""
    if type(cache) is EncoderDecoderCache and not bits:  # the encoder's keys never grow
        cache = cache.self_attention_cache
    layers = list(_layers_of(cache))
    for layer in filter(_can_grow, layers):
        grow(layer, bits)
    if bits and not any(isinstance(layer, GrowingLayer) for layer in layers):
        warn_once(f"kv_bits has no effect, as this model's cache is a {type(cache).__name__} with no plain keys.")


def _layers_of(cache: Any) -> Iterator[Any]:
    if type(cache) is EncoderDecoderCache:
        yield from _layers_of(cache.self_attention_cache)
        yield from _layers_of(cache.cross_attention_cache)
    elif type(cache) is DynamicCache and not cache.offloading:
        yield from cache.layers


def _can_grow(layer: object) -> bool:
    """A window of 1 is left alone, as transformers keeps all its rows."""
    has_stock_update = isinstance(layer, DynamicLayer) and type(layer).update in _STOCK_UPDATES
    return has_stock_update and getattr(layer, "sliding_window", None) != 1
