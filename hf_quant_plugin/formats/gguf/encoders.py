"""Moves the codes and scales of a `QuantWeight` into ggml's blocks. No value changes.

Each encoder is the inverse of a decoder in blocks.py. It returns the fields of a block in their order.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...methods.ggml_types import GGML_TYPES
from ...tensor.scheme import AFFINE, UNIFORM
from ...tensor.weight import QuantWeight
from ..contents import Unfit
from .block_types import EXACT_SCHEMES, BlockType, type_named

_Parts = dict[str, Tensor]
_FIX = "Quantize the original model with export_format='gguf' (--format gguf)"
# The types that hold evenly spaced codes, by codebook, bits and whether there are no zero points.
_EVEN_TYPES = {
    (scheme.codebook, scheme.bits, scheme.symmetric): name
    for name, scheme in EXACT_SCHEMES.items()
    if scheme.codebook in (UNIFORM, AFFINE) and name != "TQ1_0"
}


def _join(values: Tensor, bits: int, run: int) -> Tensor:
    """Packs the low `bits` of each value. A `run` of bytes takes its lowest fields first, then the next, and so on."""
    fields = (values.view(torch.uint8) & (1 << bits) - 1).unflatten(1, (-1, 8 // bits, run))
    return (fields << torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]).sum(2, dtype=torch.uint8).flatten(1)


def _half(values: Tensor) -> Tensor:
    if not torch.equal(values.half().float(), values.float()):
        raise Unfit(f"has scales that fp16 cannot hold. {_FIX}")
    return values.half().flatten().clone().view(torch.uint8).view(len(values), 2)


def _floats(parts: _Parts) -> list[Tensor]:
    return [_half(parts[name]) for name in ("scale", "group_offset") if name in parts]


def _four_bits(parts: _Parts) -> list[Tensor]:
    return [*_floats(parts), _join(parts["qweight"], 4, 16)]


def _five_bits(parts: _Parts) -> list[Tensor]:
    return [*_floats(parts), _join(parts["qweight"] >> 4, 1, 1), _join(parts["qweight"], 4, 16)]


def _q8_0(parts: _Parts) -> list[Tensor]:
    return [*_floats(parts), parts["qweight"] ^ 0x80]


def _super_scales(parts: _Parts) -> list[Tensor]:
    return [_half(parts["super_scale"]), _half(-parts["super_offset"])]


def _six_bits(values: Tensor) -> Tensor:
    if ((values < 0) | (values > 63)).any():
        raise Unfit(f"has scales that six bits cannot hold. {_FIX}")
    return values.view(torch.uint8)


def _q2_k(parts: _Parts) -> list[Tensor]:
    return [parts["scale"], _join(parts["qweight"], 2, 32), *_super_scales(parts)]


def _q3_k(parts: _Parts) -> list[Tensor]:
    codes, scales = parts["qweight"], _six_bits(parts["scale"] + 32)
    packed_scales = [_join(scales, 4, 8), _join(scales >> 4, 2, 4)]
    return [_join(codes >> 2, 1, 32), _join(codes, 2, 32), *packed_scales, _half(parts["super_scale"])]


def _scales_and_minimums(parts: _Parts) -> list[Tensor]:
    """The 16 bytes that start a Q4_K or Q5_K block. The last four groups' top bits go in the first four's bytes."""
    scales, minimums = _six_bits(parts["scale"]), _six_bits(parts["group_offset"])
    firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, minimums)]
    return [*_super_scales(parts), *firsts, scales[:, 4:] & 15 | minimums[:, 4:] << 4]


def _q4_k(parts: _Parts) -> list[Tensor]:
    return [*_scales_and_minimums(parts), _join(parts["qweight"], 4, 32)]


def _q5_k(parts: _Parts) -> list[Tensor]:
    return [*_scales_and_minimums(parts), _join(parts["qweight"] >> 4, 1, 32), _join(parts["qweight"], 4, 32)]


def _q6_k(parts: _Parts) -> list[Tensor]:
    codes = parts["qweight"]
    return [
        _join(codes, 4, 64),
        _join(codes >> 4, 2, 32),
        parts["scale"].view(torch.uint8),
        _half(parts["super_scale"]),
    ]


def _iq4_xs(parts: _Parts) -> list[Tensor]:
    scales = _six_bits(parts["scale"] + 32)
    return [_half(parts["super_scale"]), _join(scales >> 4, 2, 1), _join(scales, 4, 1), _join(parts["qweight"], 4, 16)]


def _mxfp4(parts: _Parts) -> list[Tensor]:
    return [parts["scale"], _join(parts["qweight"], 4, 16)]


def _tq2_0(parts: _Parts) -> list[Tensor]:
    return [_join(parts["qweight"], 2, 32), _half(parts["scale"])]


def _q1_0(parts: _Parts) -> list[Tensor]:
    return [_half(parts["scale"].float() / 2), _join(parts["qweight"], 1, 1)]


_ENCODERS: dict[str, Callable[[_Parts], list[Tensor]]] = {
    **dict.fromkeys(("Q4_0", "Q4_1", "IQ4_NL"), _four_bits),
    **dict.fromkeys(("Q5_0", "Q5_1"), _five_bits),
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "TQ2_0": _tq2_0,
    "Q1_0": _q1_0,
}


def type_of(weight: QuantWeight) -> BlockType:
    """Returns the type that holds a weight exactly, or raises `Unfit`. The weight may be a blank."""
    if weight.codebook in (*GGML_TYPES, "mxfp4"):
        name = weight.codebook.upper()
    else:
        name = _EVEN_TYPES.get((weight.codebook, weight.bits, weight.zero_point is None), "")
    is_ternary = name == "TQ2_0" and not weight.qweight.is_meta and bool((weight.zero() == 1).all())
    if not name or (name == "TQ2_0" and not is_ternary) or weight.shares_scales:
        zero_points = "" if weight.zero_point is None else " with zero points"
        raise Unfit(f"has {weight.bits}-bit {weight.codebook} codes{zero_points}, which is no type of ggml's. {_FIX}")
    kind = type_named(name)
    splits_blocks = weight.codebook in (UNIFORM, AFFINE) and weight.group_size % kind.values
    if weight.in_features % kind.values or splits_blocks:
        raise Unfit(
            f"has {weight.in_features} inputs in groups of {weight.group_size}, and {name} has blocks of "
            f"{kind.values}. {_FIX}"
        )
    return kind


def to_blocks(weight: QuantWeight) -> Tensor:
    """Returns uint8 `[rows, blocks, bytes]`, with the columns in their stored order."""
    kind, parts = type_of(weight), {**weight.row_tensors(), "qweight": weight.codes()}
    blocks = weight.in_features // kind.values
    for name, tensor in parts.items():
        if tensor.shape[1] < blocks:  # a long group repeats its scale in each of its blocks
            tensor = tensor.repeat_interleave(weight.group_size // kind.values, 1)[:, :blocks]
        parts[name] = tensor.reshape(weight.out_features * blocks, -1)
    return torch.cat(_ENCODERS[kind.name](parts), 1).view(weight.out_features, blocks, kind.bytes)
