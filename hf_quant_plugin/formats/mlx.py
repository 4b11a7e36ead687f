"""MLX's layout: `weight` is our bit stream in uint32, beside `scales` and, in the affine mode, `biases`.

Experts are stacked along a first axis, with the gate apart from the up projection.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, cast

from ..tensor.scheme import AFFINE, UNIFORM
from . import float_layers
from .contents import LayerKind
from .deferred import decoding, torch
from .headers import FLOATS, Sizes, StoredLayer
from .interface import Exporter, Format, Importer, Layout
from .settings import Foreign, Rounding, Settings, as_word, parse_rounding, require_choice

if TYPE_CHECKING:
    from torch import Tensor

    from ..tensor.weight import QuantWeight

_NAME = "mlx"
# Each mode is the codebook of the same name. These are its bits and group size, which only "affine" can change.
_MODES = {AFFINE: (4, 64), "mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}
AFFINE_WIDTHS = (2, 3, 4, 5, 6, 8)
_NVFP4_LARGEST = 6 * 448  # of a code times its scale; `global_scale` is the value that this stands for


class _Scheme(NamedTuple):
    mode: str
    rounding: Rounding
    has_global_scale: bool


class _Details(NamedTuple):
    usual: _Scheme
    by_layer: Mapping[str, _Scheme]


def _parse_scheme(settings: Settings) -> _Scheme:
    mode = require_choice(_NAME, "mode", as_word(settings.get("mode") or AFFINE), _MODES)
    usual_bits, usual_group_size = _MODES[mode]
    bits, group_size = settings.get("bits") or usual_bits, settings.get("group_size") or usual_group_size
    if mode != AFFINE:
        require_choice(_NAME, "group_size", group_size, [usual_group_size])
    rounding = parse_rounding(_NAME, AFFINE_WIDTHS if mode == AFFINE else [usual_bits], bits, group_size, True)
    return _Scheme(mode, rounding, mode == "nvfp4" and bool(settings.get("global_scale")))


def _parse_config(settings: Settings) -> Foreign:
    usual = _parse_scheme(settings)
    by_layer = {name: _parse_scheme(entry) for name, entry in settings.items() if isinstance(entry, Mapping)}
    return Foreign(_NAME, usual.mode, (usual.rounding,), codebook=usual.mode, details=_Details(usual, by_layer))


def _scheme_of(layer: StoredLayer) -> _Scheme:
    """The shapes alone cannot tell 4 bits in groups of 64 from 8 bits in groups of 32."""
    details = cast(_Details, layer.foreign.details)
    return details.by_layer.get(layer.name, details.usual)


def _measure(layer: StoredLayer) -> Sizes:
    mode, rounding, has_global_scale = _scheme_of(layer)
    is_stack = "weight" in layer and len(layer.headers["weight"].shape) == 3
    *rows, words = layer.require("weight", 3 if is_stack else 2, ("uint32",)).shape
    groups, rest = divmod(32 * words, rounding.bits * rounding.group_size)
    if rest or groups < 1:
        raise ValueError(
            f"{layer.key('weight')} has {words} words in a row, which are not whole groups of {rounding.group_size} "
            f"codes of {rounding.bits} bits. Are bits and group_size in the config right?"
        )
    layer.require_shape("scales", (*rows, groups), *(FLOATS if mode == AFFINE else ["uint8"]))
    if mode == AFFINE:
        layer.require_shape("biases", (*rows, groups), *FLOATS)
    if has_global_scale:
        layer.require_shape("global_scale", tuple(rows[:-1]), *FLOATS)
    for leaf, is_needed in (("biases", mode == AFFINE), ("global_scale", has_global_scale)):
        if leaf in layer and not is_needed:
            raise ValueError(f"{layer.key(leaf)} is in the checkpoint, but the config gives this layer none.")
    return float_layers.matrix_sizes((*rows, groups * rounding.group_size), rounding, mode)


def _decode(layer: StoredLayer, sizes: Sizes, tensors: Mapping[str, Tensor]) -> QuantWeight:
    codes = tensors["weight"]
    if sizes.codebook == AFFINE:
        decoding.check_finite(layer.name, tensors, "scales", "biases")
        offset = decoding.narrowest_float(tensors["biases"].flatten(0, -2))
        return decoding.scaled_weight(codes, tensors["scales"], sizes, group_offset=offset)
    if sizes.codebook == "mxfp8":
        return float_layers.decode_fp8(layer, sizes, tensors, "weight", "scales")
    factor = torch.ones(1, dtype=torch.float32) if sizes.codebook == "nvfp4" else None
    if "global_scale" in layer:
        decoding.check_finite(layer.name, tensors, "global_scale")
        factor = tensors["global_scale"].float() / _NVFP4_LARGEST
    return float_layers.decode_fp4(layer, sizes, codes, "scales", tensors, factor)


def _check_layer(weight: QuantWeight, kind: LayerKind) -> None:
    from .mlx_writer import check_layer  # which imports torch

    check_layer(weight, kind)


FORMAT = Format(
    _NAME,
    layout=Layout(markers=("scales", "biases"), code_dtypes=("uint32",), measure=_measure, measures_by_name=True),
    importer=Importer(
        tensors=("weight", "scales", "biases", "global_scale"),
        parse_config=_parse_config,
        decode=_decode,
        config_key="quantization",
    ),
    exporter=Exporter(
        codebooks=(AFFINE, UNIFORM, "mxfp4", "mxfp8"),
        check_layer=_check_layer,
        default_codebook=lambda bits: AFFINE,
        holds_fractional_zero_points=True,
        writer="mlx",
    ),
)
