"""Follows rows of packed weights through the renamings, splits and merges that transformers 5 applies to dense ones.

No conversion can be run on codes. Each is run on a probe that holds the number of every row, and the
result says where the rows went.
"""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import loader
from ..structure.stacks import StackLayout, find_stacks, packed_name, possible_stacks
from ..tensor.weight import TENSOR_NAMES

_COLUMNS = 3


class Route(NamedTuple):
    """The rows of one tensor, numbered through its sources in order: `[rows]`, or `[experts, rows]`."""

    rows: Tensor
    transposed: bool


def probe(first: int, *shape: int) -> Tensor:
    """`[*shape, 3]`, for the rows numbered from `first`."""
    return (torch.arange(torch.Size(shape).numel() * _COLUMNS) + first * _COLUMNS).view(*shape, _COLUMNS)


def route_of(converted: Tensor) -> Route | None:
    """None where a conversion did more to a probe than move its rows."""
    for transposed in (False, True) if converted.dim() > 1 else ():
        values = converted.mT if transposed else converted
        rows = values[..., 0] // _COLUMNS
        if torch.equal(values, rows[..., None] * _COLUMNS + torch.arange(_COLUMNS)):
            return Route(rows.long(), transposed)
    return None


class Merge(NamedTuple):
    """Layers of a checkpoint that the loader would merge or split."""

    converter: Any
    target: str
    sources: list[tuple[str, str]]  # each layer, and the pattern that it matched

    def routes(self, model: Any, heights: Sequence[int]) -> dict[str, Route | None]:
        """By the names of the model's tensors. `heights` are the sources' numbers of rows."""
        converter, first = copy.deepcopy(self.converter), 0
        for (layer, pattern), height in zip(self.sources, heights, strict=True):
            converter.add_tensor(self.target, f"{layer}.weight", pattern, probe(first, height))
            first += height
        try:
            converted = converter.convert(self.target, model=model, config=model.config)
        except (RuntimeError, ValueError, IndexError, KeyError):  # the sources do not fit together
            return {self.target: None}
        return {name: route_of(each[0] if isinstance(each, list) else each) for name, each in converted.items()}


def by_model_name(model: Any, index: Mapping[str, Tensor], key_mapping: Any) -> dict[str, Tensor | None]:
    """A checkpoint's tensors under the names that the loader will give them. The value is None where it
    will split or merge them first, as the shape in the file then says nothing."""
    names = set(model.state_dict())
    names |= {f"{packed_name(name)}.{each}" for name in possible_stacks(model) for each in ("weight", "layout")}
    names |= {name[: -len("weight")] + packed for name in names if name.endswith(".weight") for packed in TENSOR_NAMES}
    if not loader.HAS_CONVERSIONS:
        prefix = model.base_model_prefix
        in_file = bool(prefix) and any(key.startswith(prefix) for key in index)
        in_model = bool(prefix) and hasattr(model, prefix)
        renamed = model._get_key_renaming_mapping(
            list(index), key_mapping, in_file and not in_model, in_model and not in_file
        )
        return {name: index[key] for key, name in renamed.items() if name in names}

    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions = get_model_conversion_mapping(model, key_mapping)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    targets = {source: each.target_patterns for each in converters for source in each.source_patterns}
    known = dict.fromkeys(names, True)
    found: dict[str, Tensor | None] = {}
    for key, tensor in index.items():
        name, source = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known and key in known:
            name, source = key, None
        if source is None:
            found[name] = tensor
        else:
            found.update(dict.fromkeys(name.replace(targets[source][0], target) for target in targets[source]))
    return {name: tensor for name, tensor in found.items() if name in names}


def _usual_expert_converters(model: Any, stacks: Mapping[str, StackLayout]) -> list[Any]:
    """Where an architecture is published with its experts stacked, transformers has no converter for them. Other
    libraries still cut them into linear layers, with the gate apart from the up projection."""
    from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter

    converters = {}
    for name, layout in stacks.items():
        path, _, leaf = name.rpartition(".")
        holder, is_pair = path.rpartition(".")[2], leaf == "gate_up_proj"
        if getattr(model.get_submodule(path), "is_concatenated", True):  # and not interleaved
            sources = [f"{holder}.*.{part}.weight" for part in (("gate_proj", "up_proj") if is_pair else (leaf,))]
            steps = [MergeModulelist(0), *[Concatenate(1)] * is_pair, *[Transpose(1, 2)] * layout.transposed]
            converters[holder, leaf] = WeightConverter(sources, f"{holder}.{leaf}", steps)
    return list(converters.values())


def incoming(model: Any, layers: Collection[str], key_mapping: Any) -> tuple[dict[str, str], list[Merge]]:
    """Where a checkpoint's `layers` go: the model's name of each weight that stays whole -> its layer, and the rest."""
    marks: dict[str, Any] = {f"{layer}.weight": layer for layer in layers}
    found: dict[str, Any] = by_model_name(model, marks, key_mapping)
    whole = {name: layer for name, layer in found.items() if layer is not None}
    if len(whole) == len(layers) or not loader.HAS_CONVERSIONS:
        return whole, []

    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    conversions = get_model_conversion_mapping(model, key_mapping)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    stacks = find_stacks(model)
    converters += _usual_expert_converters(model, {name: stacks[name] for name in stacks.keys() - found.keys()})
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    known = dict.fromkeys((*found, *stacks), True)
    sources = defaultdict(list)
    for key in sorted(marks, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if pattern is not None and target in known:
            sources[target].append((marks[key], pattern))
    return whole, [Merge(by_pattern[each[0][1]], target, each) for target, each in sources.items()]


def joined_index(model: Any, request: loader.Request, in_file: Any, in_model: Mapping[str, Tensor]) -> loader.Request:
    """`request` for an index with both the file's names and the model's. Version 4 renames all of them or none."""
    if loader.HAS_CONVERSIONS:
        return replace(request, state_dict={**in_file, **in_model})
    renamed: dict[str, Any] = by_model_name(model, in_file, request.key_mapping)
    return replace(request, state_dict={**renamed, **in_model}, key_mapping=None)


def outgoing(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The model's `tensors` as its architecture's published checkpoints have them, which other tools expect."""
    if not loader.HAS_CONVERSIONS:
        return dict(tensors)
    from transformers.core_model_loading import revert_weight_conversion

    as_new = copy.copy(model)
    as_new._weight_conversions = None  # and not those of the checkpoint that it came from
    return revert_weight_conversion(as_new, dict(tensors))
