"""`max_size`: chooses `target_bits` and `embedding_bits` from a model's shapes, so that its saved weights fit."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from ..compat.declarations import keeps_fp32
from ..compat.ties import tied_names
from ..config import QuantConfig, has_fixed_bits, is_given, with_options, without_options
from ..methods import method_traits
from ..methods.widths import list_choices, stored_bits
from ..nn.convert import matrix_shape
from ..structure.roles import vocabulary_layers
from .plan import make_plan

# A tensor's entry in a safetensors header, without its name. A packed layer has up to six, with its descriptor.
_ENTRY_BYTES = 80
_ENTRIES_OF_PACKED_LAYER = 6
_MOST_TARGET_BITS = 9.0
# Embeddings may be this much wider than the rest, as llama.cpp's 6 bits are beside its 4.5.
_EMBEDDING_LEAD = 2.0


class _Sizes(NamedTuple):
    """What a model takes with one choice of `embedding_bits`."""

    dense_bytes: int  # with the file's header
    fixed_bits: int  # of the packed layers whose width is set
    fixed_weights: int
    least_bits: int  # of the others
    most_bits: int
    free_weights: int

    def bits_left(self, size: int) -> int:
        return 8 * (size - self.dense_bytes) - self.fixed_bits

    @property
    def smallest(self) -> int:
        return self.dense_bytes + math.ceil((self.fixed_bits + self.least_bits + 8) / 8)


def fit_size(model: PreTrainedModel, config: QuantConfig, available: Collection[str] | None = None) -> QuantConfig:
    """Returns the config with `max_size` turned into those two options. The model needs no weights."""
    if (size := config.max_size) is None:
        return config
    config = without_options(config, "max_size")
    choices = {
        bits: _measure(model, with_options(config, embedding_bits=bits), available) for bits in _widths(model, config)
    }
    fitting = {bits: sizes for bits, sizes in choices.items() if sizes.smallest <= size}
    if not fitting:
        smallest = min(sizes.smallest for sizes in choices.values())
        raise ValueError(
            f"max_size is {size:,} bytes, and the smallest that this model can be with these options is {smallest:,} "
            f"({math.ceil(smallest / 1e5) / 10:,.1f} MB). Raise max_size, or group_size."
        )
    bits = next((bits for bits, sizes in fitting.items() if _is_balanced(bits, sizes, size)), list(fitting)[-1])
    sizes = fitting[bits]
    target = (sizes.bits_left(size) + sizes.fixed_bits) / max(1, sizes.fixed_weights + sizes.free_weights)
    return with_options(config, embedding_bits=bits, target_bits=min(max(target, 2.0), _MOST_TARGET_BITS))


def _is_balanced(embedding_bits: int | None, sizes: _Sizes, size: int) -> bool:
    if embedding_bits is None:  # they stay dense only if nothing else can use the room
        return sizes.bits_left(size) >= sizes.most_bits
    return embedding_bits <= sizes.bits_left(size) / max(1, sizes.free_weights) + _EMBEDDING_LEAD


def _widths(model: PreTrainedModel, config: QuantConfig) -> list[int | None]:
    """The values of `embedding_bits` to choose among, from the widest. ggml has no type of 7 bits."""
    if (is_given(config, "embedding_bits") and config.embedding_bits) or not vocabulary_layers(model):
        return [config.embedding_bits]
    return [None, 8, 6, 5, 4, 3, 2]


def _measure(model: PreTrainedModel, config: QuantConfig, available: Collection[str] | None) -> _Sizes:
    plan, vocabulary = make_plan(model, config, available), vocabulary_layers(model)
    has_input_scale = method_traits(config.method).has_input_scale
    fixed_bits = fixed_weights = least_bits = most_bits = free_weights = dense_bytes = 0
    for group, scheme in plan.schemes.items():
        if layout := plan.stacks.get(group[0]):
            count, shape, is_vocabulary = layout.experts, (layout.height, layout.in_features), False
        else:
            layers = [model.get_submodule(name) for name in group]
            count, shape, is_vocabulary = 1, matrix_shape(layers[0]), not vocabulary.isdisjoint(layers)
        dense_bytes += _ENTRIES_OF_PACKED_LAYER * (_ENTRY_BYTES + len(group[0]))
        if is_vocabulary or has_fixed_bits(config, group):
            fixed_bits += count * stored_bits(*shape, scheme, has_input_scale)
            fixed_weights += count * math.prod(shape)
        else:
            choices = list_choices(scheme, shape[1])
            least_bits += count * stored_bits(*shape, choices[0], has_input_scale)
            most_bits += count * stored_bits(*shape, choices[-1], has_input_scale)
            free_weights += count * math.prod(shape)
    packed, ties = {name for group in plan.schemes for name in group}, tied_names(model)
    for name, tensor in model.state_dict().items():
        is_first_name = ties.get(name, [name])[0] == name
        if isinstance(tensor, torch.Tensor) and is_first_name and name.removesuffix(".weight") not in packed:
            item_size = 4 if keeps_fp32(model, name, model.dtype) else tensor.element_size()
            dense_bytes += tensor.numel() * item_size + _ENTRY_BYTES + len(name)
    return _Sizes(dense_bytes, fixed_bits, fixed_weights, least_bits, most_bits, free_weights)
