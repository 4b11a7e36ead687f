"""compressed-tensors' config, and its `pack-quantized` layout: our bit stream, with zero points packed along outputs.

Its other layouts are in compressed_tensors_bytes.py. One checkpoint may mix them all.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from . import compressed_tensors_bytes as byte_layouts
from .compressed_tensors_writer import EXPORTER
from .deferred import decoding, packing, torch
from .float_layers import ACTIVATION_TENSORS, E4M3
from .headers import FLOATS, INDICES, Shapes, Sizes, StoredLayer, ceil_div, missing_tensor
from .interface import DecodedLayer, Format, Importer, Layout
from .settings import (
    Foreign,
    Rounding,
    Settings,
    as_word,
    normalize_keys,
    parse_rounding,
    require_choice,
    require_mapping,
    require_unset,
)

if TYPE_CHECKING:
    from torch import Tensor

    from ..tensor.weight import QuantWeight

_NAME = "compressed-tensors"
_VARIANT = "pack-quantized"


class _Group(NamedTuple):
    """One of the config's `config_groups`."""

    rounding: Rounding
    act_order: bool
    targets: tuple[str, ...]  # names of layers or of their classes, or regular expressions after "re:"
    in_bytes: byte_layouts.ByteScheme | None  # None if it is `pack-quantized`


def _parse_rounding(weights: Settings) -> Rounding:
    require_choice(_NAME, "type", as_word(weights.get("type", "int")), ["int"])
    group_size = weights.get("group_size", -1)
    strategy = as_word(weights.get("strategy", "channel" if group_size == -1 else "group"))
    if require_choice(_NAME, "strategy", strategy, ("group", "channel")) == "channel":
        group_size = -1
    return parse_rounding(_NAME, range(1, 9), weights.get("num_bits", 8), group_size, weights.get("symmetric", True))


def _parse_group(group: Settings, default_format: object) -> _Group:
    layout = require_choice(_NAME, "format", group.get("format") or default_format, [_VARIANT, *byte_layouts.LAYOUTS])
    weights = normalize_keys(require_mapping("weights", group.get("weights")))
    in_bytes = None if layout == _VARIANT else byte_layouts.parse_scheme(layout, weights)
    rounding = in_bytes.rounding if in_bytes else _parse_rounding(weights)
    act_order = as_word(weights.get("actorder")) in ("group", "dynamic", "true")
    targets = group.get("targets")
    return _Group(rounding, act_order, tuple(map(str, targets)) if isinstance(targets, list) else ("Linear",), in_bytes)


def _parse_config(settings: Settings) -> Foreign:
    require_unset(_NAME, settings, "transform_config")
    sparsity = require_mapping("sparsity_config", settings.get("sparsity_config", {}))
    require_choice(_NAME, "sparsity format", sparsity.get("format", "dense"), ["dense"])
    listed = [
        require_mapping("each of config_groups", group)
        for group in require_mapping("config_groups", settings.get("config_groups") or None).values()
    ]
    # A group without weights is for the activations of attention.
    with_weights = [group for group in listed if group.get("weights") is not None] or listed
    groups = [_parse_group(group, settings.get("checkpoint_format")) for group in with_weights]
    has_activations = any(group.get("input_activations") or group.get("output_activations") for group in listed)
    return Foreign(
        _NAME,
        as_word(settings.get("checkpoint_format", _VARIANT)),
        tuple(dict.fromkeys(group.rounding for group in groups)),
        act_order=any(group.act_order for group in groups),
        codebook=groups[0].in_bytes.codebook if groups[0].in_bytes else "uniform",
        quantizes_activations=has_activations or bool(settings.get("kv_cache_scheme")),
        details=tuple(groups),
    )


def _byte_schemes(layer: StoredLayer) -> list[byte_layouts.ByteScheme]:
    """Returns the schemes that a layer may have if it is stored in bytes, and none if it is `pack-quantized`."""
    groups = cast(Sequence[_Group], layer.foreign.details)
    schemes = [group.in_bytes for group in groups if group.in_bytes]
    has_words = "weight_shape" in layer or (
        "weight_packed" in layer and layer.headers["weight_packed"].dtype == "int32"
    )
    return [] if has_words and len(schemes) < len(groups) else schemes


def _has_signed_zeros(layer: StoredLayer) -> bool:
    """Older releases stored each zero point as a signed byte, and did not pack them."""
    return "weight_zero_point" in layer and layer.headers["weight_zero_point"].dtype == "int8"


def _measure(layer: StoredLayer) -> Sizes:
    layer.check_dtype("weight_g_idx", INDICES)
    if schemes := _byte_schemes(layer):
        return byte_layouts.measure(layer, schemes)
    layer.require("weight_packed", 2, ("int32",))
    layer.require("weight_scale", 2, FLOATS)
    layer.check_dtype("weight_zero_point", ("int32", "int8"))
    shape = [int(size) for size in layer.require("weight_shape", 1, INDICES).values]
    if len(shape) != 2 or min(shape) < 1:
        raise ValueError(f"{layer.name}.weight_shape is {shape[:8]}; it must be [outputs, inputs].")
    outputs, inputs = shape

    def shapes_for(sizes: Sizes) -> Shapes:
        bits = sizes.rounding.bits
        shapes = {"weight_packed": (outputs, ceil_div(inputs * bits, 32)), "weight_scale": (outputs, sizes.groups)}
        if "weight_zero_point" in layer or not sizes.rounding.symmetric:
            height = outputs if _has_signed_zeros(layer) else ceil_div(outputs * bits, 32)
            shapes["weight_zero_point"] = (height, sizes.groups)
        return shapes

    return layer.match_rounding(outputs, inputs, shapes_for)


def _decode_words(layer: StoredLayer, sizes: Sizes, tensors: Mapping[str, Tensor]) -> QuantWeight:
    decoding.check_finite(layer.name, tensors, "weight_scale")
    bits, scale, zeros = sizes.rounding.bits, tensors["weight_scale"], None
    if _has_signed_zeros(layer):
        zeros = tensors["weight_zero_point"].int() + 2 ** (bits - 1)
    elif "weight_zero_point" in layer:
        zeros = packing.unpack(tensors["weight_zero_point"].T, bits, sizes.outputs).T
    elif bits == 1:  # its symmetric zero point is the code 1, and ours lies between the two codes
        zeros = torch.ones_like(scale)
        sizes = sizes._replace(rounding=sizes.rounding._replace(symmetric=False))
    return decoding.uniform_weight(tensors["weight_packed"], scale, zeros, sizes)


def _decode(layer: StoredLayer, sizes: Sizes, tensors: Mapping[str, Tensor]) -> QuantWeight:
    weight = (byte_layouts.decode if _byte_schemes(layer) else _decode_words)(layer, sizes, tensors)
    group_of = tensors.get("weight_g_idx")
    if group_of is None or (group_of == -1).all():  # its writer starts it at -1, and may never fill it in
        return weight
    return decoding.sort_by_group(f"{layer.name}.weight_g_idx", weight, group_of)


def _names_of(layer: DecodedLayer) -> set[str]:
    return {layer.stored.name, layer.module_name or layer.stored.name}


def _find_named(target: str, names: set[str]) -> set[str]:
    """Returns the layers that a target names."""
    if not target.startswith("re:"):
        return {target} & names
    try:
        return set(filter(re.compile(target.removeprefix("re:")).match, names))
    except re.error as error:
        raise ValueError(f"The target {target!r:.80} in config.json is no regular expression ({error}).") from error


class _GroupFinder:
    """Works out which of the config's groups a layer may belong to."""

    def __init__(self, groups: Sequence[_Group], layers: Sequence[DecodedLayer]) -> None:
        names = {name for layer in layers for name in _names_of(layer)}
        self._naming: dict[str, list[_Group]] = defaultdict(list)
        # A target that names no layer is a class, or a name from another release of transformers.
        self._others: list[_Group] = []
        for group in groups:
            named = [_find_named(target, names) for target in group.targets]
            for name in set().union(*named):
                self._naming[name].append(group)
            if not all(named):
                self._others.append(group)

    def groups_of(self, layer: DecodedLayer) -> list[_Group]:
        return [group for name in _names_of(layer) for group in self._naming.get(name, ())] or self._others


def _lacking_tensor(layer: DecodedLayer, group: _Group) -> str | None:
    """Returns a tensor that the layer would have if it were in this group, but does not."""
    if not group.rounding.symmetric and "weight_zero_point" not in layer.stored:
        return "weight_zero_point"
    if group.act_order and layer.sizes.groups > 1 and "weight_g_idx" not in layer.stored:
        return "weight_g_idx"
    return None


def _check_complete(layers: Sequence[DecodedLayer], foreign: Foreign) -> None:
    """Groups may differ only in their optional tensors, and their targets then say which a layer must have."""
    groups = cast(Sequence[_Group], foreign.details)

    def fits(group: _Group, layer: DecodedLayer) -> bool:
        rounding, found = group.rounding.fitted(layer.sizes.inputs), layer.sizes.rounding
        codebook = group.in_bytes.codebook if group.in_bytes else "uniform"
        return (codebook, rounding.bits, rounding.group_size) == (layer.sizes.codebook, found.bits, found.group_size)

    doubtful = [layer for layer in layers if any(fits(g, layer) and _lacking_tensor(layer, g) for g in groups)]
    if not doubtful:
        return
    finder = _GroupFinder(groups, layers)
    for layer in doubtful:
        lacking = [_lacking_tensor(layer, group) for group in finder.groups_of(layer) if fits(group, layer)]
        if lacking and lacking[0] and all(lacking):
            raise missing_tensor(layer.stored.name, lacking[0], "its group in config_groups needs one")


FORMAT = Format(
    _NAME,
    layout=Layout(
        markers=("weight_packed", "weight_shape", "weight_scale", "weight_global_scale"),
        code_dtypes=(E4M3, "int8"),
        measure=_measure,
        setting_tensors=("weight_shape",),
        uncounted_tensors=("bias", *ACTIVATION_TENSORS),
    ),
    importer=Importer(
        tensors=(
            *("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"),
            *("weight", "weight_global_scale"),
        ),
        parse_config=_parse_config,
        decode=_decode,
        check_complete=_check_complete,
        ignored_tensors=ACTIVATION_TENSORS,
    ),
    exporter=EXPORTER,
)
