"""Random weights in every codebook, and docs/format.md's formulas for them, written again in numpy."""

import numpy as np
import torch
from hypothesis import strategies as st

from hf_quant_plugin.tensor.codebooks import levels
from hf_quant_plugin.tensor.weight import QuantWeight
from support.oracle import random_weight, read_codes, round_activations


def _e4m3(code):
    exponent, mantissa = code >> 3 & 15, code & 7
    return (-1) ** (code >> 7) * (
        mantissa / 8 * 2.0**-6 if exponent == 0 else (1 + mantissa / 8) * 2.0 ** (exponent - 7)
    )


_E4M3, _E8M0 = [_e4m3(code) for code in range(256)], [2.0 ** (code - 127) for code in range(256)]
_E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
# Each codebook's bits, group size, levels (or the code that is zero), form of scale, and whether it has offsets.
FORMS = {
    "affine": (None, None, 0, "float", True),
    "nf4": (4, None, levels.NF4, "float", False),
    "fp4": (4, None, levels.FP4, "float", False),
    "nf4_nested": (4, None, levels.NF4, "dynamic", False),
    "fp4_nested": (4, None, levels.FP4, "dynamic", False),
    "fp8": (8, None, _E4M3, "float", False),
    "mxfp8": (8, 32, _E4M3, "e8m0", False),
    "mxfp4": (4, 32, _E2M1, "e8m0", False),
    "nvfp4": (4, 16, _E2M1, "e4m3", False),
    "q4_0": (4, 32, 8, "float", False),
    "q4_1": (4, 32, 0, "float", True),
    "q5_0": (5, 32, 16, "float", False),
    "q5_1": (5, 32, 0, "float", True),
    "q8_0": (8, 32, 128, "float", False),
    "q2_k": (2, 16, 0, "nibbles", True),
    "q3_k": (3, 16, 4, "int8", False),
    "q4_k": (4, 32, 0, "int8", True),
    "q5_k": (5, 32, 0, "int8", True),
    "q6_k": (6, 16, 32, "int8", False),
    "iq4_xs": (4, 32, levels.IQ4, "int8", False),
    "iq4_nl": (4, 32, levels.IQ4, "float", False),
}


def codebook_weight(name, out, in_, bits=4, group_size=64, supers=1, float_dtype=torch.float16, input_scale=False):
    """Returns a random weight whose values are at most about 0.1. The codebook's own sizes come first."""
    own_bits, own_size, table, form, has_offset = FORMS[name]
    bits, group_size = own_bits or bits, min(own_size or group_size, in_)
    plain = random_weight(out, in_, bits, group_size, input_scale=input_scale)
    shape, qweight = plain.scale.shape, plain.qweight
    step = 0.03 / (2**bits if isinstance(table, int) else max(table))
    if table is _E4M3:
        codes = qweight.view(torch.uint8)
        codes[codes & 0x7F == 0x7F] = 0  # NaN

    def first_level():
        if form == "float":
            return (torch.randn(shape) * step).to(float_dtype)
        exponent = 127 + int(np.log2(step))
        low, high = {"int8": (-128, 128), "e4m3": (0, 127), "e8m0": (exponent - 2, exponent + 2)}.get(form, (0, 256))
        return torch.randint(low, high, shape).to(torch.int8 if form == "int8" else torch.uint8)

    def second_level():
        size = step / {"int8": 128, "nibbles": 16, "e4m3": 448, "dynamic": 1}[form]
        values = torch.randn(out, np.gcd(supers, shape[1])) * size
        return values.half() if form in ("int8", "nibbles") else values

    extra = {"group_offset": first_level()} if has_offset and form != "nibbles" else {}
    if form not in ("float", "e8m0"):
        extra |= {each: second_level() for each in ("super_scale", "super_offset")[: 1 + has_offset]}
    if form == "dynamic":
        extra["scale_shift"] = torch.rand(out, 1) * step
    sizes = (in_, bits, group_size)
    return QuantWeight(qweight, first_level(), None, plain.input_scale, *sizes, codebook=name, extra=extra)


def decode_codebook(weight, byte_levels=False):
    """Returns float64 `[out, in]`, without the input scale. `byte_levels` rounds a table as the int8 kernel does."""
    _, _, table, form, has_offset = FORMS[weight.codebook]
    tensors = {name: tensor.numpy() for name, tensor in weight.tensors().items()}
    codes, stored = read_codes(weight.qweight, weight.bits, weight.in_features), tensors["scale"]
    if byte_levels and table in (levels.NF4, levels.FP4):
        table = np.round(np.array(table) * 127) / 127

    def second_level(name):
        return (
            np.repeat(tensors[name].astype(float), stored.shape[1] // tensors[name].shape[1], 1)
            if name in tensors
            else 1
        )

    coded = {"e4m3": _E4M3, "e8m0": _E8M0, "dynamic": levels.DYNAMIC}
    scale = (
        np.array(coded[form])[stored] if form in coded else (stored % 16 if form == "nibbles" else stored).astype(float)
    )
    scale = scale * second_level("super_scale") + tensors.get("scale_shift", 0)
    group = np.arange(weight.in_features) // weight.group_size
    dense = (codes - table if isinstance(table, int) else np.array(table)[codes]) * scale[:, group]
    if has_offset:
        offset = stored // 16 if form == "nibbles" else tensors["group_offset"]
        dense = dense + (offset.astype(float) * second_level("super_offset"))[:, group]
    return torch.from_numpy(dense)


@st.composite
def codebook_problems(draw, names=tuple(FORMS)):
    """`(x, weight, bias, int8)`, as `oracle.problems` gives. Half have the sizes that files have."""
    torch.manual_seed(draw(st.integers(0, 2**31)))
    in_ = draw(st.one_of(st.integers(1, 200), st.sampled_from([64, 256, 1280, 2112])))
    options = {
        "bits": draw(st.integers(1, 8)),
        "group_size": draw(st.one_of(st.just(64), st.integers(1, 130), st.sampled_from([16, 32, 128, in_]))),
        "supers": draw(st.sampled_from([1, 2, 5, 11, 5280])),
        "float_dtype": draw(st.sampled_from([torch.float16, torch.float32])),
        "input_scale": draw(st.booleans()),
    }
    weight = codebook_weight(draw(st.sampled_from(names)), draw(st.integers(1, 40)), in_, **options)
    dtype = draw(st.sampled_from([torch.float32, torch.float32, torch.float16, torch.bfloat16]))
    x = torch.randn(draw(st.sampled_from([1, 1, 2, 3, 4, 5, 11, 33, 259])), in_).to(dtype)
    return x, weight, torch.randn(weight.out_features).to(dtype) if draw(st.booleans()) else None, draw(st.booleans())


def assert_codebook_product(y, x, weight, bias=None, int8=False, gain=1.0):
    int8 = int8 and FORMS[weight.codebook][2] is not _E4M3  # FP8 always takes exact activations
    inputs = x.float() if weight.input_scale is None else x.float() * weight.input_scale
    inputs = (round_activations(inputs, weight.group_size) if int8 else inputs).double()
    dense = gain * decode_codebook(weight, byte_levels=int8)
    expected = inputs @ dense.T + (0 if bias is None else bias.double())
    bound = 1e-6 * (inputs.abs().sum(-1, keepdim=True) * max(dense.abs().max(), 0.03) + expected.abs())
    assert y.dtype == x.dtype and y.shape == expected.shape
    assert ((y.double() - expected).abs() <= bound + torch.finfo(y.dtype).eps * expected.abs() + 1e-7).all()
