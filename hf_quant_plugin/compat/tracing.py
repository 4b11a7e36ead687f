"""What tracing a decoder needs to know about transformers: its caches, and the code that branches on values."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..log import warn_once


def cache_keyword(model: Any) -> str:
    """Later releases call `past_key_values` `cache`, in arguments and in outputs."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def key_value_layers(cache: Any) -> list[Any]:
    """The layers of a filled cache, or none if it holds anything but keys and values. Subclasses hold more."""
    plain = type(cache) is DynamicCache and all(
        type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.keys is not None and layer.keys.dim() == 4
        for layer in cache.layers
    )
    return cache.layers if plain else []


def _switching_ropes(model: nn.Module) -> Iterator[tuple[Any, dict[str | None, str]]]:
    """Rotary modules whose frequencies follow the positions, with their rope type by kind of layer."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", {})
        kinds = kinds if isinstance(kinds, dict) else {None: kinds}
        switching = {layer: kind for layer, kind in kinds.items() if kind in ("dynamic", "longrope")}
        if switching and hasattr(type(module).forward, "__wrapped__"):  # by `dynamic_rope_update`
            yield module, switching


def rope_reach(model: nn.Module, context: int) -> int:
    """A length beyond every change of frequencies. Dynamic scaling starts where the context ends."""
    return context * (2 if any("dynamic" in kinds.values() for _, kinds in _switching_ropes(model)) else 1)


def _longrope_switch(config: Any, layer_type: str | None) -> int:
    parameters = getattr(config, "rope_parameters", None)
    if parameters is None:  # before transformers 5
        return getattr(config, "original_max_position_embeddings", config.max_position_embeddings)
    return (parameters[layer_type] if layer_type else parameters)["original_max_position_embeddings"]


def _stateless_rope(
    module: Any, kinds: dict[str | None, str], x: Tensor, position_ids: Tensor, layer_type: str | None = None
) -> Any:
    """transformers picks the frequencies with an `if` on the positions, and keeps them. This computes them."""
    options = {} if layer_type is None else {"layer_type": layer_type}
    name = "inv_freq" if layer_type is None else f"{layer_type}_inv_freq"
    kept = module._buffers[name]
    if kind := kinds.get(layer_type):
        length = position_ids.max() + 1
        at = partial(ROPE_INIT_FUNCTIONS[kind], module.config, x.device, **options)
        if kind == "dynamic":
            module._buffers[name] = at(seq_len=length)[0]
        else:
            switch = _longrope_switch(module.config, layer_type)
            module._buffers[name] = torch.where(length > switch, at(seq_len=switch + 1)[0], at(seq_len=switch)[0])
            warn_once(
                f"this model changes its rotary frequencies past {switch} tokens, and so does the ONNX graph. "
                "When a sequence grows past that length, drop its cache and run all of it again."
            )
    tables = inspect.unwrap(type(module).forward)(module, x, position_ids, **options)
    module._buffers[name] = kept
    return tables


@contextmanager
def traceable(model: nn.Module) -> Iterator[None]:
    ropes = list(_switching_ropes(model))
    for module, kinds in ropes:
        module.forward = partial(_stateless_rope, module, kinds)
    yield
    for module, _ in ropes:
        del module.forward
