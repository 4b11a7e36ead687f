"""Follows rows of packed weights through the renamings, splits and merges that transformers 5 applies to dense ones.

No conversion can be run on codes. Each is run on a probe that holds the number of every row, and the
result says where the rows went.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..compat import patches
from ..compat.call import Request
from ..compat.loader import HAS_CONVERSIONS
from ..structure.stacks import StackLayout, find_stacks, packed_name, possible_stacks
from ..tensor.weight import TENSOR_NAMES

if TYPE_CHECKING:
    from transformers.core_model_loading import WeightConverter, WeightRenaming

_COLUMNS = 3  # of a probe: enough to show whether a conversion has changed or reordered a row's values
_KeyMapping = dict[str, str] | None  # the argument of `from_pretrained`
_Value = TypeVar("_Value")


class Route(NamedTuple):
    """Where the rows of one tensor come from."""

    rows: Tensor  # `[rows]` or `[experts, rows]`: their numbers, counted through the sources in order
    transposed: bool


def probe(first: int, *shape: int) -> Tensor:
    """A `[*shape, 3]` stand-in for a weight, whose values give the number of each row, counted from `first`."""
    return (torch.arange(torch.Size(shape).numel() * _COLUMNS) + first * _COLUMNS).view(*shape, _COLUMNS)


def route_of(converted: Tensor) -> Route | None:
    """Reads the row numbers out of a converted probe. Gives None if the conversion did more than move rows."""
    if converted.dim() < 2:
        return None
    for transposed in (False, True):
        values = converted.mT if transposed else converted
        rows = values[..., 0] // _COLUMNS
        if torch.equal(values, rows[..., None] * _COLUMNS + torch.arange(_COLUMNS)):
            return Route(rows.long(), transposed)
    return None


class Merge(NamedTuple):
    """Layers of a checkpoint that the loader would merge or split."""

    converter: "WeightConverter"
    target: str
    sources: list[tuple[str, str]]  # each layer, and the pattern that it matched

    def routes(self, model: PreTrainedModel, heights: Sequence[int]) -> dict[str, Route | None]:
        """The route of each of the model's tensors that this makes. `heights` are the sources' numbers of rows."""
        converter = copy.deepcopy(self.converter)
        first = 0
        for (layer, pattern), height in zip(self.sources, heights, strict=True):
            converter.add_tensor(self.target, f"{layer}.weight", pattern, probe(first, height))
            first += height
        try:
            converted = converter.convert(self.target, model=model, config=model.config)
        except (RuntimeError, ValueError, IndexError, KeyError):  # the sources do not fit together
            return {self.target: None}
        return {name: route_of(each[0] if isinstance(each, list) else each) for name, each in converted.items()}


def by_model_name(
    model: PreTrainedModel, index: Mapping[str, _Value], key_mapping: _KeyMapping
) -> dict[str, _Value | None]:
    """A checkpoint's tensors under the names that the loader will give them, without those that it will drop.

    The value is None where the loader splits or merges tensors first, as the shape in the file then says nothing.
    """
    names = _possible_names(model)
    if HAS_CONVERSIONS:
        renamed = _rename_as_version_5(model, index, key_mapping, names)
    else:
        renamed = _rename_as_version_4(model, index, key_mapping)
    return {name: value for name, value in renamed.items() if name in names}


def _possible_names(model: PreTrainedModel) -> set[str]:
    """The names of the model's tensors, and those that it would have with any layer or stack packed."""
    names = set(model.state_dict())
    names |= {f"{packed_name(name)}.{leaf}" for name in possible_stacks(model) for leaf in ("weight", "layout")}
    layers = [name.removesuffix(".weight") for name in names if name.endswith(".weight")]
    return names | {f"{layer}.{leaf}" for layer in layers for leaf in TENSOR_NAMES}


def _rename_as_version_4(
    model: PreTrainedModel, index: Mapping[str, _Value], key_mapping: _KeyMapping
) -> dict[str, _Value | None]:
    patches.require("key_renaming")
    prefix = model.base_model_prefix
    file_has_prefix = bool(prefix) and any(key.startswith(prefix) for key in index)
    model_has_prefix = bool(prefix) and hasattr(model, prefix)
    strips_prefix = file_has_prefix and not model_has_prefix
    adds_prefix = model_has_prefix and not file_has_prefix
    renamed = model._get_key_renaming_mapping(list(index), key_mapping, strips_prefix, adds_prefix)
    return {name: index[key] for key, name in renamed.items()}


def _rename_as_version_5(
    model: PreTrainedModel, index: Mapping[str, _Value], key_mapping: _KeyMapping, names: Collection[str]
) -> dict[str, _Value | None]:
    from transformers.core_model_loading import rename_source_key

    renamings, converters = _renamings_and_converters(model, key_mapping)
    targets = {source: converter.target_patterns for converter in converters for source in converter.source_patterns}
    known = dict.fromkeys(names, True)
    renamed: dict[str, _Value | None] = {}
    for key, value in index.items():
        name, source = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known and key in known:  # the loader then keeps the file's name
            renamed[key] = value
        elif source is None:
            renamed[name] = value
        else:
            # `name` is that of the converter's first target, and it may have others.
            renamed.update(dict.fromkeys(name.replace(targets[source][0], target) for target in targets[source]))
    return renamed


def _renamings_and_converters(
    model: PreTrainedModel, key_mapping: _KeyMapping
) -> tuple[list["WeightRenaming"], list["WeightConverter"]]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    conversions = get_model_conversion_mapping(model, key_mapping)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    return renamings, converters


def _usual_expert_converters(model: PreTrainedModel, stacks: Mapping[str, StackLayout]) -> list["WeightConverter"]:
    """Converters that stack separate experts, for architectures that are published with their experts stacked.

    transformers has none for those, but other libraries still cut the experts into linear layers, with the gate
    apart from the up projection.
    """
    from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter

    converters = {}
    for name, layout in stacks.items():
        path, _, leaf = name.rpartition(".")
        if not getattr(model.get_submodule(path), "is_concatenated", True):  # gate and up are interleaved
            continue
        holder = path.rpartition(".")[2]
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        steps = [MergeModulelist(0)]
        if len(parts) > 1:
            steps.append(Concatenate(1))
        if layout.transposed:
            steps.append(Transpose(1, 2))
        sources = [f"{holder}.*.{part}.weight" for part in parts]
        converters[holder, leaf] = WeightConverter(sources, f"{holder}.{leaf}", steps)
    return list(converters.values())


def incoming(
    model: PreTrainedModel, layers: Collection[str], key_mapping: _KeyMapping
) -> tuple[dict[str, str], list[Merge]]:
    """Finds where a checkpoint's `layers` go in the model.

    Returns the layers that stay whole, by the model's names for their weights, and the merges that take the rest.
    """
    layer_of = {f"{layer}.weight": layer for layer in layers}
    found = by_model_name(model, layer_of, key_mapping)
    whole = {name: layer for name, layer in found.items() if layer is not None}
    if len(whole) == len(layers) or not HAS_CONVERSIONS:
        return whole, []

    from transformers.core_model_loading import dot_natural_key, rename_source_key

    renamings, converters = _renamings_and_converters(model, key_mapping)
    stacks = find_stacks(model)
    converters += _usual_expert_converters(model, {name: stacks[name] for name in stacks.keys() - found.keys()})
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    known = dict.fromkeys((*found, *stacks), True)
    merges: dict[str, Merge] = {}
    for key in sorted(layer_of, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if pattern is not None and target in known:
            merge = merges.setdefault(target, Merge(converter_of[pattern], target, []))
            merge.sources.append((layer_of[key], pattern))
    return whole, list(merges.values())


def with_joined_index(
    model: PreTrainedModel, request: Request, in_file: Mapping[str, Tensor], in_model: Mapping[str, Tensor]
) -> Request:
    """`request`, with a state dict that joins tensors under the file's names and tensors under the model's."""
    if HAS_CONVERSIONS:
        return replace(request, state_dict={**in_file, **in_model})
    # Version 4 adds or strips the base model's prefix for all names or for none, so the file's are renamed now.
    renamed = by_model_name(model, in_file, request.key_mapping)
    in_file = {name: tensor for name, tensor in renamed.items() if tensor is not None}
    return replace(request, state_dict={**in_file, **in_model}, key_mapping=None)


def outgoing(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The model's `tensors` as its architecture's published checkpoints have them, which other tools expect."""
    if not HAS_CONVERSIONS:
        return dict(tensors)
    patches.require("save_conversions")
    from transformers.core_model_loading import revert_weight_conversion

    as_new = copy.copy(model)
    as_new._weight_conversions = None  # so that the architecture's are undone, and not those of its last checkpoint
    return revert_weight_conversion(as_new, dict(tensors))
