"""HQQ's layout, as transformers saves it. Each layer's settings are tensors too.

The matrix is reshaped to `[groups, size]` (axis 1) or `[size, groups]` (axis 0). That is cut into slices along its
first dimension, which are laid over each other in one word, the first in the highest bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from . import stock_transformers, vllm
from .contents import Contents, LayerKind, Unfit
from .deferred import decoding, encoding, rows, torch
from .headers import FLOATS, INDICES, INTEGERS, Sizes, StoredLayer, ceil_div, missing_tensor
from .interface import DecodedLayer, Encoder, Exporter, Format, Importer, Layout
from .settings import (
    Foreign,
    Rounding,
    Settings,
    normalize_keys,
    parse_rounding,
    require_choice,
    require_mapping,
    require_unset,
)

if TYPE_CHECKING:
    from torch import Tensor

    from ..tensor.weight import QuantWeight

_NAME = "hqq"
_WIDTHS = (1, 2, 3, 4, 5, 6, 8)
_TERNARY = 1.58  # the `nbits` of three levels, which are stored in two bits
# Each layer's flags, with the values that are written.
_FLAGS = {
    **dict.fromkeys(("view_as_float", "quant_scale", "quant_zero", "offload_meta", "round_zero"), False),
    **dict.fromkeys(("encoded_state_dict", "stores_quant_config", "channel_wise", "optimize"), True),
}
_FIXED_FLAGS = ("quant_scale", "quant_zero", "channel_wise")  # another value means another layout
# The tensors that hold a layer's settings, and the dtypes that each may have.
_SETTINGS = {
    "shape": INDICES,
    "nbits": (*INTEGERS, "float32"),
    **dict.fromkeys(("group_size", "axis", "packing", "compute_dtype", "unpack_view_dtype"), INTEGERS),
    **dict.fromkeys(_FLAGS, (*INTEGERS, "bool")),
}


class _Packing(NamedTuple):
    name: str
    word: str  # its dtype
    word_bytes: int
    shifts: range  # one for each slice

    @staticmethod
    def for_bits(bits: int) -> _Packing:
        if bits == 3:
            return _Packing("3bit_32", "int32", 4, range(27, -1, -3))
        width = 8 if bits > 4 else bits
        return _Packing(f"{width}bit_u8", "uint8", 1, range(8 - width, -1, -width))


def _parse_layer_config(config: Settings) -> tuple[Rounding, int]:
    """Returns the rounding and the axis."""
    require_unset(_NAME, config, "scale_quant_params", "zero_quant_params")
    weights = normalize_keys(require_mapping("weight_quant_params", config.get("weight_quant_params")))
    require_choice(_NAME, "channel_wise", weights.get("channel_wise", True), [True])
    axis = require_choice(_NAME, "axis", weights.get("axis", 1), (0, 1))
    bits = 2 if weights.get("nbits") == _TERNARY else weights.get("nbits")
    return parse_rounding(_NAME, _WIDTHS, bits, weights.get("group_size", -1), symmetric=False), axis


def _parse_config(settings: Settings) -> Foreign:
    """`quant_config` is one layer's config, or maps kinds of layers to theirs."""
    config = require_mapping("quant_config", settings.get("quant_config"))
    by_kind = [] if "weight_quant_params" in config else [each for each in config.values() if each]
    parsed = [_parse_layer_config(require_mapping("quant_config", each)) for each in by_kind or [config]]
    roundings, axes = zip(*parsed, strict=True)
    return Foreign(_NAME, f"axis {min(axes)}", tuple(dict.fromkeys(roundings)))


def _read_setting(layer: StoredLayer, leaf: str, choices: tuple[float, ...]) -> float:
    [value] = layer.require(leaf, 0, _SETTINGS[leaf]).values
    if (value := round(value, 2)) not in choices:
        raise ValueError(f"{layer.name}.{leaf} is {value}; hf_quant_plugin reads only {', '.join(map(str, choices))}.")
    return value


def _read_axis(layer: StoredLayer) -> int:
    return int(_read_setting(layer, "axis", (0, 1)))


def _grouped_shape(elements: int, groups: int, axis: int) -> tuple[int, int]:
    """Returns the shape of the matrix once each group runs along `axis`."""
    size = elements // groups
    return (groups, size) if axis == 1 else (size, groups)


def _read_text(layer: StoredLayer, leaf: str) -> str:
    return bytes(int(code) % 256 for code in layer.require(leaf, 1, INTEGERS).values[:40]).decode(errors="replace")


def _code_dtypes(layer: StoredLayer, packing: _Packing) -> tuple[str, ...]:
    """With `view_as_float`, the words are stored under the compute dtype. A cast to any other would spoil them."""
    if "view_as_float" not in layer:
        return (packing.word, *FLOATS)
    if not _read_setting(layer, "view_as_float", (0, 1)):
        return (packing.word,)
    stated = _read_text(layer, "compute_dtype").removeprefix("torch.") if "compute_dtype" in layer else None
    return (stated,) if stated in FLOATS else FLOATS


def _check_codes(layer: StoredLayer, bits: int, grouped_shape: tuple[int, int]) -> None:
    packing = _Packing.for_bits(bits)
    if (name := _read_text(layer, "packing")) != packing.name:
        raise ValueError(f"{layer.name}.packing is {name!r}; {bits} bits need {packing.name!r}.")
    found = layer.require("W_q", 2, _code_dtypes(layer, packing))
    height, width = ceil_div(grouped_shape[0], len(packing.shifts)), grouped_shape[1]
    element_bytes = {"float16": 2, "bfloat16": 2, "float32": 4}.get(found.dtype, packing.word_bytes)
    if (found.shape[0], found.shape[1] * element_bytes) != (height, width * packing.word_bytes):
        raise ValueError(
            f"{layer.name}.W_q is torch.{found.dtype} {list(found.shape)}; its shape and scales need "
            f"torch.{packing.word} {[height, width]}. The checkpoint is damaged."
        )


def _measure(layer: StoredLayer) -> Sizes:
    for leaf, dtypes in _SETTINGS.items():
        layer.check_dtype(leaf, dtypes)
    for flag in _FIXED_FLAGS:
        if flag in layer:
            _read_setting(layer, flag, (int(_FLAGS[flag]),))
    bits = math.ceil(_read_setting(layer, "nbits", (1, _TERNARY, *_WIDTHS[1:])))
    groups, zero_points = (math.prod(layer.require(leaf, 2, FLOATS).shape) for leaf in ("scale", "zero"))
    shape = [int(size) for size in layer.require("shape", 1, INDICES).values[:3]]
    if len(shape) != 2 or min(shape) < 1 or math.prod(shape) % groups or zero_points != groups:
        raise ValueError(
            f"{layer.name}.shape is {shape}, which {groups} scales and {zero_points} zero points do not divide. "
            "The checkpoint is damaged."
        )
    outputs, inputs = shape
    _check_codes(layer, bits, _grouped_shape(outputs * inputs, groups, _read_axis(layer)))
    return Sizes(outputs, inputs, Rounding(bits, group_size=outputs * inputs // groups, symmetric=False))


def _unpack_codes(layer: StoredLayer, words: Tensor, sizes: Sizes) -> Tensor:
    """Returns uint8 `[out, in]`."""
    bits = sizes.rounding.bits
    packing = _Packing.for_bits(bits)
    words = words.view(getattr(torch, packing.word))
    if len(packing.shifts) == 1 and int(words.max()) >= 2**bits:
        raise ValueError(
            f"{layer.name}.W_q holds {words.max()}, which is not a {bits}-bit code. The checkpoint is damaged."
        )
    slices = torch.empty((len(packing.shifts), *words.shape), dtype=torch.uint8)
    for part, shift in zip(slices, packing.shifts, strict=True):
        part.copy_((words >> shift).bitwise_and_(2**bits - 1))
    return slices.flatten()[: sizes.outputs * sizes.inputs].view(sizes.outputs, sizes.inputs)


def _decode(layer: StoredLayer, sizes: Sizes, tensors: Mapping[str, Tensor]) -> QuantWeight:
    decoding.check_finite(layer.name, tensors, "scale", "zero")
    outputs, inputs, stored_size = sizes.outputs, sizes.inputs, sizes.rounding.group_size
    codes = _unpack_codes(layer, tensors["W_q"], sizes)
    qweight = rows.pack_in_slabs(lambda slab: codes[slab], outputs, inputs, sizes.rounding.bits)
    scale, zeros = tensors["scale"].flatten(), tensors["zero"].flatten()
    if _read_axis(layer) == 0:
        # Each input has a scale of its own, and the pattern repeats every few rows.
        group_size, repeats = 1, inputs // math.gcd(len(scale), inputs)
        scale, zeros = (each.repeat(repeats).view(-1, inputs) for each in (scale, zeros))
    else:
        # A group may run on from one row into the next. Its parts are then groups of their own, on the same grid.
        group_size = math.gcd(stored_size, inputs)
        scale, zeros = (each.repeat_interleave(stored_size // group_size).view(outputs, -1) for each in (scale, zeros))
    sizes = sizes._replace(rounding=sizes.rounding._replace(group_size=group_size))
    return decoding.uniform_weight(qweight, scale, zeros, sizes)


def _check_complete(layers: Sequence[DecodedLayer], foreign: Foreign) -> None:
    """The settings that are saved differ between releases of HQQ, but not between the layers of one checkpoint."""
    saved = {leaf for layer in layers for leaf in layer.stored.headers if leaf in _SETTINGS}
    for layer in layers:
        if lacking := sorted(saved - layer.stored.headers.keys()):
            raise missing_tensor(layer.stored.name, lacking[0], "other layers have one")


def _axis_and_shape(weight: QuantWeight) -> tuple[int, tuple[int, int]]:
    """Returns the axis that the weight's groups run along, and the shape of the reshaped matrix."""
    axis = 0 if weight.shares_scales else 1
    return axis, _grouped_shape(weight.out_features * weight.in_features, weight.scale.numel(), axis)


def _check_layer(weight: QuantWeight, kind: LayerKind) -> None:
    encoding.check_kind(kind, ("linear", "head"))
    encoding.check_bits(weight, _WIDTHS)
    encoding.check_no_order(weight)
    encoding.check_whole_groups(weight)
    _, (height, _) = _axis_and_shape(weight)
    slices = len(_Packing.for_bits(weight.bits).shifts)
    if weight.bits != 3 and height % slices:  # only three bits are padded
        raise Unfit(f"has {height} groups, and HQQ packs {slices} at a time. Name it in skip, or change group_size")


def _pack_codes(weight: QuantWeight, packing: _Packing, grouped_shape: tuple[int, int]) -> Tensor:
    codes = torch.empty((weight.out_features, weight.in_features), dtype=torch.uint8)
    for slab in rows.slabs(*codes.shape):
        codes[slab] = weight.rows(slab).codes()
    height, width = ceil_div(grouped_shape[0], len(packing.shifts)), grouped_shape[1]
    words = torch.zeros((height, width), dtype=getattr(torch, packing.word))
    for part, shift in zip(codes.view(grouped_shape).split(height), packing.shifts, strict=False):
        words[: len(part)] |= part.to(words.dtype) << shift
    return words


def _as_text_tensor(value: object) -> Tensor:
    return torch.tensor(list(str(value).encode()), dtype=torch.uint8)


def _encode(weight: QuantWeight, contents: Contents) -> dict[str, Tensor]:
    axis, grouped_shape = _axis_and_shape(weight)
    packing = _Packing.for_bits(weight.bits)
    words = _pack_codes(weight, packing, grouped_shape)
    scale, zeros = encoding.scale_to_store(weight, contents.dtype), weight.zero()
    if torch.equal(zeros.to(scale.dtype).float(), zeros):
        zeros = zeros.to(scale.dtype)
    scale_shape = (-1, 1) if axis == 1 else (1, -1)
    numbers = {"nbits": weight.bits, "group_size": grouped_shape[axis], "axis": axis}
    return {
        "W_q": words,
        "scale": scale.reshape(scale_shape),
        "zero": zeros.reshape(scale_shape),
        "shape": torch.tensor([weight.out_features, weight.in_features]),
        "packing": _as_text_tensor(packing.name),
        "compute_dtype": _as_text_tensor(contents.dtype),
        "unpack_view_dtype": _as_text_tensor(words.dtype),
        **{leaf: torch.tensor(value, dtype=torch.int32) for leaf, value in numbers.items()},
        **{leaf: torch.tensor(value, dtype=torch.uint8) for leaf, value in _FLAGS.items()},
    }


def _make_config(contents: Contents) -> dict[str, object]:
    """Readers take each layer's settings from its tensors, so this gives only the commonest."""
    rounding = contents.main_rounding
    weights = {
        "nbits": rounding.bits,
        "group_size": None if rounding.group_size == -1 else rounding.group_size,
        "axis": 0 if all(layer.shares_scales for layer in contents.packed.values()) else 1,
        **{flag: _FLAGS[flag] for flag in ("channel_wise", "optimize", "round_zero", "view_as_float")},
    }
    return {
        "quant_method": _NAME,
        "quant_config": {
            "weight_quant_params": weights,
            "scale_quant_params": None,
            "zero_quant_params": None,
            "offload_meta": False,
        },
        "skip_modules": sorted(contents.dense),
    }


def _reader_warnings(contents: Contents) -> Iterator[str]:
    yield from vllm.warnings(_NAME, ["it does not read HQQ; export to 'compressed-tensors'"])
    yield from stock_transformers.warnings(_NAME, stock_transformers.objections_to_experts(contents))


FORMAT = Format(
    _NAME,
    layout=Layout(
        markers=("W_q", "nbits"),
        measure=_measure,
        setting_tensors=("shape", "nbits", "axis", "packing", "compute_dtype", "view_as_float", *_FIXED_FLAGS),
    ),
    importer=Importer(
        tensors=("W_q", "scale", "zero", *_SETTINGS),
        parse_config=_parse_config,
        decode=_decode,
        check_complete=_check_complete,
    ),
    exporter=Exporter(
        codebooks=("uniform",),
        check_layer=_check_layer,
        default_method="hqq",
        holds_fractional_zero_points=True,
        encoder=Encoder(encode=_encode, make_config=_make_config, reader_warnings=_reader_warnings),
    ),
)
