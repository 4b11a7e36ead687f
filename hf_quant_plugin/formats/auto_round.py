"""AutoRound's own format. Its layers have the layout of GPTQ, AWQ or compressed-tensors, as `packing_format` says."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from . import awq, compressed_tensors, gptq
from .float_layers import ACTIVATION_TENSORS, FP4_GROUP_SIZES
from .headers import Sizes, StoredLayer
from .interface import Format, Importer, Layout
from .settings import Foreign, Settings, as_word, parse_rounding, require_choice, require_mapping, unsupported

if TYPE_CHECKING:
    from torch import Tensor

    from ..tensor.weight import QuantWeight

_NAME = "auto-round"
_LAYOUTS = {format.name: format for format in (gptq.FORMAT, awq.FORMAT, compressed_tensors.FORMAT)}
_FLOAT_TYPES = {"mx_fp": "mxfp4", "mx_fp4": "mxfp4", "nv_fp": "nvfp4", "nv_fp4": "nvfp4"}  # by `data_type`
_INTEGER_PACKINGS = {"auto", "auto_round", "auto_gptq", "gptq", "gptqmodel", "auto_awq", "awq", "exllamav2", "triton"}


def _parse_as(format: Format, settings: Settings) -> Foreign:
    assert format.importer
    return format.importer.parse_config(settings)


def _parse_integers(packing: str, schemes: list[Settings]) -> Foreign:
    parts = set(packing.split(":"))
    if not parts <= _INTEGER_PACKINGS:
        raise unsupported(_NAME, "packing_format", packing, "auto_round, auto_round:auto_gptq and auto_round:auto_awq")
    for scheme in schemes:
        require_choice(_NAME, "data_type", as_word(scheme["data_type"]), ("int", "int_sym", "int_asym"))
    is_awq = "awq" in packing
    widths = [4] if is_awq else range(2, 9)
    roundings = (parse_rounding(_NAME, widths, each["bits"], each["group_size"], each["sym"]) for each in schemes)
    stores_one_less = not parts.isdisjoint({"auto", "auto_gptq", "gptq"})
    settings = {} if is_awq else {"checkpoint_format": "gptq" if stores_one_less else "gptq_v2", "desc_act": False}
    return replace(
        _parse_as(awq.FORMAT if is_awq else gptq.FORMAT, settings), roundings=tuple(dict.fromkeys(roundings))
    )


def _parse_floats(schemes: list[Settings]) -> Foreign:
    groups = {}
    for scheme in schemes:
        codebook = _FLOAT_TYPES[require_choice(_NAME, "data_type", as_word(scheme["data_type"]), _FLOAT_TYPES)]
        bits = require_choice(_NAME, "bits", scheme["bits"], [4, 8] if codebook == "mxfp4" else [4])
        group_size = require_choice(_NAME, "group_size", scheme["group_size"], [FP4_GROUP_SIZES[codebook]])
        weights = {"type": "float", "num_bits": bits, "strategy": "group", "group_size": group_size}
        layout = f"{codebook}-pack-quantized" if bits == 4 else "mxfp8-quantized"
        groups[layout] = {"format": layout, "weights": weights}
    return _parse_as(compressed_tensors.FORMAT, {"config_groups": groups})


def _is_below_16(bits: object) -> bool:
    return not isinstance(bits, int | float) or bits < 16


def _parse_config(settings: Settings) -> Foreign:
    base = {"bits": 4, "group_size": 128, "sym": False, "data_type": "int", "act_bits": 16, **settings}
    schemes: list[Settings] = [base]
    for entry in require_mapping("extra_config", settings.get("extra_config", {})).values():
        changes = {key: value for key, value in require_mapping("extra_config", entry).items() if value is not None}
        if _is_below_16(changes.get("bits")):  # other layers are dense
            schemes.append({**base, **changes})
    packing = as_word(settings.get("packing_format", settings.get("backend", "auto")))  # "backend" is the older key
    inner = _parse_floats(schemes) if as_word(base["data_type"]) in _FLOAT_TYPES else _parse_integers(packing, schemes)
    quantizes_activations = any(_is_below_16(scheme["act_bits"]) for scheme in schemes)
    return replace(inner, format=_NAME, variant=packing, quantizes_activations=quantizes_activations, details=inner)


def _in_its_layout(layer: StoredLayer) -> tuple[Format, StoredLayer]:
    inner = cast(Foreign, layer.foreign.details)
    return _LAYOUTS[inner.format], replace(layer, config=inner)


def _measure(layer: StoredLayer) -> Sizes:
    format, layer = _in_its_layout(layer)
    assert format.layout
    return format.layout.measure(layer)


def _decode(layer: StoredLayer, sizes: Sizes, tensors: Mapping[str, Tensor]) -> QuantWeight:
    format, layer = _in_its_layout(layer)
    assert format.importer
    return format.importer.decode(layer, sizes, tensors)


_MARKERS = ("qweight", "qzeros", "weight_packed", "weight_scale")

FORMAT = Format(
    _NAME,
    layout=Layout(
        markers=_MARKERS,
        code_dtypes=("float8_e4m3fn",),
        measure=_measure,
        uncounted_tensors=("bias", *ACTIVATION_TENSORS),
    ),
    importer=Importer(
        tensors=(*_MARKERS, "scales", "g_idx", "weight", "weight_global_scale"),
        parse_config=_parse_config,
        decode=_decode,
        other_names=("intel/auto-round",),
        packs_conv1d=True,
        ignored_tensors=ACTIVATION_TENSORS,
    ),
)
