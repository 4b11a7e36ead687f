"""Moves the codes and scales of ggml's blocks into a `QuantWeight`. No value changes.

Each decoder takes uint8 `[blocks, bytes]`. It returns the codes as "qweight", still one to a byte, and the
codebook's other tensors, all with a row for each block. The layouts are those of ggml's `ggml-common.h`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...methods.rtn import rtn
from ...tensor.codebooks import CODEBOOKS, uniform
from ...tensor.codebooks.scaled import ScaledCodebook
from ...tensor.packing import pack
from ...tensor.scheme import Scheme
from ...tensor.weight import QuantWeight, all_finite, blank_weight
from .block_types import FALLBACK_SCHEME, FLOAT_DTYPES, BlockType, import_gguf

_Parts = dict[str, Tensor]


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks fields of `bits` bits. Each `run` of bytes gives all its lowest fields, then all the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (packed.unflatten(1, (-1, 1, run)) >> shifts).bitwise_and_((1 << bits) - 1).flatten(1)


def _half(pair: Tensor) -> Tensor:
    return pair.flatten().clone().view(torch.float16)[:, None]


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _fields(low, 4, 16) | _fields(high, 1, 1) << 4


def _q4_0(blocks: Tensor) -> _Parts:
    scale, codes = blocks.split([2, 16], 1)
    return {"qweight": _fields(codes, 4, 16), "scale": _half(scale)}


def _q4_1(blocks: Tensor) -> _Parts:
    scale, offset, codes = blocks.split([2, 2, 16], 1)
    return {"qweight": _fields(codes, 4, 16), "scale": _half(scale), "group_offset": _half(offset)}


def _q5_0(blocks: Tensor) -> _Parts:
    scale, high, low = blocks.split([2, 4, 16], 1)
    return {"qweight": _five_bits(high, low), "scale": _half(scale)}


def _q5_1(blocks: Tensor) -> _Parts:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], 1)
    return {"qweight": _five_bits(high, low), "scale": _half(scale), "group_offset": _half(offset)}


def _q8_0(blocks: Tensor) -> _Parts:
    scale, signed = blocks.split([2, 32], 1)
    return {"qweight": signed ^ 0x80, "scale": _half(scale)}


def _q2_k(blocks: Tensor) -> _Parts:
    scales, codes, super_scale, super_minimum = blocks.split([16, 64, 2, 2], 1)
    supers = {"super_scale": _half(super_scale), "super_offset": -_half(super_minimum)}
    return {"qweight": _fields(codes, 2, 32), "scale": scales, **supers}


def _signed_six_bits(low: Tensor, high: Tensor) -> Tensor:
    return (low | high << 4).view(torch.int8) - 32


def _q3_k(blocks: Tensor) -> _Parts:
    high, low, scales_low, scales_high, super_scale = blocks.split([32, 64, 8, 4, 2], 1)
    return {
        "qweight": _fields(low, 2, 32) | _fields(high, 1, 32) << 2,
        "scale": _signed_six_bits(_fields(scales_low, 4, 8), _fields(scales_high, 2, 4)),
        "super_scale": _half(super_scale),
    }


def _scales_and_minimums(first_bytes: Tensor) -> _Parts:
    """Reads the 16 bytes that start a Q4_K or Q5_K block. The last four groups' top bits are in the first four's."""
    super_scale, super_minimum, scales, minimums, low = first_bytes.split([2, 2, 4, 4, 4], 1)
    return {
        "scale": torch.cat([scales & 63, low & 15 | scales >> 6 << 4], 1).view(torch.int8),
        "group_offset": torch.cat([minimums & 63, low >> 4 | minimums >> 6 << 4], 1).view(torch.int8),
        "super_scale": _half(super_scale),
        "super_offset": -_half(super_minimum),
    }


def _q4_k(blocks: Tensor) -> _Parts:
    scales, codes = blocks.split([16, 128], 1)
    return {"qweight": _fields(codes, 4, 32), **_scales_and_minimums(scales)}


def _q5_k(blocks: Tensor) -> _Parts:
    scales, high, low = blocks.split([16, 32, 128], 1)
    return {"qweight": _fields(low, 4, 32) | _fields(high, 1, 32) << 4, **_scales_and_minimums(scales)}


def _q6_k(blocks: Tensor) -> _Parts:
    low, high, scales, super_scale = blocks.split([128, 64, 16, 2], 1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return {"qweight": codes, "scale": scales.view(torch.int8), "super_scale": _half(super_scale)}


def _iq4_xs(blocks: Tensor) -> _Parts:
    super_scale, scales_high, scales_low, codes = blocks.split([2, 2, 4, 128], 1)
    scales = _signed_six_bits(_fields(scales_low, 4, 1), _fields(scales_high, 2, 1))
    return {"qweight": _fields(codes, 4, 16), "scale": scales, "super_scale": _half(super_scale)}


def _mxfp4(blocks: Tensor) -> _Parts:
    exponent, codes = blocks.split([1, 16], 1)
    return {"qweight": _fields(codes, 4, 16), "scale": exponent}


def _nvfp4(blocks: Tensor) -> _Parts:
    scales, codes = blocks.split([4, 32], 1)
    unsigned = scales.masked_fill(scales == 0x7F, 0) & 0x7F  # ggml reads NaN as zero, and ignores the sign
    return {"qweight": _fields(codes, 4, 8), "scale": unsigned}


def _ternary(codes: Tensor, scale: Tensor) -> _Parts:
    one = torch.full((len(codes), 1), round(1 / uniform.zero_point_unit(2)), dtype=torch.uint8)
    return {"qweight": codes, "scale": _half(scale), "zero_point": one}


def _base_three_digits(packed: Tensor, digits: int) -> Tensor:
    """A byte is a fraction of 256. Multiplying it by 3, with overflow, drops its first digit."""
    powers = torch.tensor([3**place for place in range(digits)], dtype=torch.uint8)[:, None]
    return ((packed[:, None] * powers).short() * 3 >> 8).byte().flatten(1)


def _tq1_0(blocks: Tensor) -> _Parts:
    first, second, last, scale = blocks.split([32, 16, 4, 2], 1)
    runs = [_base_three_digits(first, 5), _base_three_digits(second, 5), _base_three_digits(last, 4)]
    return _ternary(torch.cat(runs, 1), scale)


def _tq2_0(blocks: Tensor) -> _Parts:
    codes, scale = blocks.split([64, 2], 1)
    return _ternary(_fields(codes, 2, 32), scale)


def _q1_0(blocks: Tensor) -> _Parts:
    size, signs = blocks.split([2, 16], 1)
    return {"qweight": _fields(signs, 1, 1), "scale": 2 * _half(size)}


_DECODERS: dict[str, Callable[[Tensor], _Parts]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _q4_0,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "TQ1_0": _tq1_0,
    "TQ2_0": _tq2_0,
    "Q1_0": _q1_0,
}


def can_decode(kind: BlockType) -> bool:
    if kind.is_float or kind.name in _DECODERS:
        return True
    try:
        _dequantize_with_gguf(torch.zeros((1, kind.bytes), dtype=torch.uint8), kind)
    except NotImplementedError:
        return False
    return True


def to_weight(rows: Tensor, kind: BlockType, matrix_scale: float = 1.0) -> QuantWeight:
    """Decodes uint8 `[rows, bytes]` of a quantized type. NVFP4 has a `matrix_scale`, which is kept apart from it."""
    if kind.name not in _DECODERS:
        values = _dequantize_with_gguf(rows, kind)
        if not all_finite(values):
            raise ValueError("its blocks stand for NaN or infinite values")
        return rtn(values, FALLBACK_SCHEME)
    parts = _DECODERS[kind.name](rows.reshape(-1, kind.bytes))
    parts = {name: tensor.reshape(len(rows), -1) for name, tensor in parts.items()}
    blank = blank_weight(len(rows), parts["qweight"].shape[1], kind.scheme, has_input_scale=False)
    parts["qweight"] = pack(parts["qweight"], blank.bits)
    if kind.name == "NVFP4":
        parts["super_scale"] = torch.full((len(rows), 1), matrix_scale, dtype=torch.float32)
    return blank.with_tensors(parts)


def to_floats(rows: Tensor, kind: BlockType, matrix_scale: float = 1.0) -> Tensor:
    """Returns the values of uint8 `[rows, bytes]`. For a type of floats, that is a view."""
    if kind.is_float:
        return rows.view(getattr(torch, FLOAT_DTYPES[kind.name]))
    if kind.name in _DECODERS:
        return to_weight(rows, kind, matrix_scale).dequantize()
    return _dequantize_with_gguf(rows, kind)


def _dequantize_with_gguf(rows: Tensor, kind: BlockType) -> Tensor:
    gguf = import_gguf()
    return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[kind.name]))


def common_scheme(schemes: set[Scheme]) -> Scheme:
    """Returns a scheme that holds the values of each of these, so that their weights can be joined."""
    if len(schemes) == 1:
        return next(iter(schemes))
    formulas = [getattr(CODEBOOKS[scheme.codebook], "formula", None) for scheme in schemes]
    has_table = any(formula and formula.levels for formula in formulas)
    bits = 8 if has_table else max(scheme.bits for scheme in schemes)
    return Scheme(bits, min(scheme.group_size for scheme in schemes), True, "affine")


def widen(weight: QuantWeight, scheme: Scheme) -> QuantWeight:
    """Returns the same values in a scheme from `common_scheme`. If that is a new one, its scales are fp32."""
    if weight.scheme == scheme:
        return weight
    codebook, tensors, codes = CODEBOOKS[weight.codebook], weight.tensors(), weight.codes()
    if not isinstance(codebook, ScaledCodebook):
        scale = weight.scale.float()
        offset = -uniform.zero_points(tensors, weight.bits) * scale
    elif (formula := codebook.formula).levels is None:
        scale = formula.scales(tensors)
        offset = formula.offsets(tensors) if formula.has_offset else -formula.zero * scale
    else:  # each of ggml's tables holds small whole numbers, or halves
        step = 1.0 if all(level == int(level) for level in formula.levels) else 0.5
        codes = (formula.code_values(codes) / step + 128).byte()
        scale = formula.scales(tensors) * step
        offset = -128 * scale
    groups = {"scale": scale, "group_offset": offset}
    groups = {name: each.repeat_interleave(weight.group_size // scheme.group_size, 1) for name, each in groups.items()}
    blank = blank_weight(weight.out_features, weight.in_features, scheme, has_input_scale=False)
    return blank.with_tensors({"qweight": pack(codes, scheme.bits), **groups})
