"""What tracing a decoder needs to know about transformers: its caches, and the code that branches on values."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..log import warn_once
from . import patches

# A rotary module's rope type for each kind of layer. The key is None if it has one type for all layers.
_RopeTypes = dict[str | None, str]


def cache_keyword(model: nn.Module) -> str:
    """The name of the model's cache in its arguments and outputs. Later releases call `past_key_values` `cache`."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def key_value_layers(cache: DynamicCache) -> list[DynamicLayer]:
    """The layers of a filled cache. The list is empty if it holds anything but keys and values, as subclasses do."""
    is_plain = type(cache) is DynamicCache and all(
        type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.keys is not None and layer.keys.dim() == 4
        for layer in cache.layers
    )
    return cache.layers if is_plain else []


def _switching_ropes(model: nn.Module) -> Iterator[tuple[nn.Module, _RopeTypes]]:
    """Finds the rotary modules whose frequencies change with the positions."""
    for module in model.modules():
        declared = getattr(module, "rope_type", {})
        types = declared if isinstance(declared, dict) else {None: declared}
        switching = {layer: rope_type for layer, rope_type in types.items() if rope_type in ("dynamic", "longrope")}
        if switching:
            patches.require("rotary_update")
            if hasattr(type(module).forward, "__wrapped__"):  # by `dynamic_rope_update`
                yield module, switching


def rope_reach(model: nn.Module, context: int) -> int:
    """A length beyond every change of frequencies. Dynamic scaling starts where the context ends."""
    is_dynamic = any("dynamic" in types.values() for _, types in _switching_ropes(model))
    return 2 * context if is_dynamic else context


def _longrope_switch(config: PretrainedConfig, layer_type: str | None) -> int:
    """The length past which longrope uses its long frequencies."""
    parameters = getattr(config, "rope_parameters", None)
    if parameters is None:  # before transformers 5
        return getattr(config, "original_max_position_embeddings", config.max_position_embeddings)
    return (parameters[layer_type] if layer_type else parameters)["original_max_position_embeddings"]


def _run_rope_without_state(
    module: nn.Module, types: _RopeTypes, x: Tensor, position_ids: Tensor, layer_type: str | None = None
) -> tuple[Tensor, Tensor]:
    """Computes the frequencies from the positions. transformers picks them with an `if`, and keeps them."""
    options = {} if layer_type is None else {"layer_type": layer_type}
    name = "inv_freq" if layer_type is None else f"{layer_type}_inv_freq"
    original = module._buffers[name]

    def frequencies(length: Tensor | int, rope_type: str) -> Tensor:
        values, _ = ROPE_INIT_FUNCTIONS[rope_type](module.config, x.device, seq_len=length, **options)
        return values

    if rope_type := types.get(layer_type):
        length = position_ids.max() + 1
        if rope_type == "dynamic":
            module._buffers[name] = frequencies(length, rope_type)
        else:
            switch = _longrope_switch(module.config, layer_type)
            is_long = length > switch
            module._buffers[name] = torch.where(
                is_long, frequencies(switch + 1, rope_type), frequencies(switch, rope_type)
            )
            warn_once(
                f"this model changes its rotary frequencies past {switch} tokens, and so does the ONNX graph. "
                "When a sequence grows past that length, drop its cache and run all of it again."
            )
    tables = inspect.unwrap(type(module).forward)(module, x, position_ids, **options)
    module._buffers[name] = original
    return tables


@contextmanager
def traceable(model: nn.Module) -> Iterator[None]:
    """Within this context, the model's rotary modules do not branch on values."""
    ropes = list(_switching_ropes(model))
    for module, types in ropes:
        module.forward = partial(_run_rope_without_state, module, types)
    yield
    for module, _ in ropes:
        del module.forward
