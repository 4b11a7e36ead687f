"""Random weights with trellis codes, and docs/format.md's definition of them, written again in numpy."""

import numpy as np
import torch
from hypothesis import strategies as st

from hf_quant_plugin.tensor.codebooks.trellis import LEVELS
from hf_quant_plugin.tensor.weight import QuantWeight
from support.oracle import random_weight, read_codes, round_activations


def trellis_weight(out, in_, bits=3, scale_dtype=torch.float16):
    """Returns a random weight whose values are at most about 0.1."""
    plain = random_weight(out, in_, bits, in_)
    scale = (torch.randn(out, 1) * 0.02).to(scale_dtype)
    input_scale, extra = plain.input_scale * torch.randn(in_).sign(), {"column_scale": (torch.rand(in_) + 0.5) / 40}
    return QuantWeight(plain.qweight, scale, None, input_scale, in_, bits, in_, codebook="trellis", extra=extra)


def levels_of(codes, bits):
    """Runs the shift register down the rows of `codes`."""
    window, levels = np.zeros(codes.shape[1:], int), []
    for row in codes:
        window = (window << 1 | row & 1) & 127
        high, low = (sum((window & taps) >> bit & 1 for bit in range(7)) % 2 for taps in (0o103, 0o24))
        levels.append(np.array(LEVELS[bits])[4 * (row >> 1) + 2 * high + low])
    return np.stack(levels)


def rotation(size):
    blocks = [64] * (size // 64) + [each for each in (32, 16, 8, 4, 2, 1) if size & each]

    def hadamard(count):
        return np.ones((1, 1)) if count == 1 else np.kron([[1, 1], [1, -1]], hadamard(count // 2)) / 2**0.5

    return torch.block_diag(*(torch.from_numpy(hadamard(count)) for count in blocks))


def _unrotated(weight):
    codes = read_codes(weight.qweight, weight.bits, weight.in_features)
    return torch.from_numpy(levels_of(codes, weight.bits)) * weight.scale.double()


def decode_trellis(weight):
    """Returns float64 `[out, in]`."""
    return (_unrotated(weight) * weight.extra["column_scale"]) @ rotation(weight.in_features) * weight.input_scale


@st.composite
def trellis_problems(draw):
    """`(x, weight, bias, int8)`, as `oracle.problems` gives."""
    torch.manual_seed(draw(st.integers(0, 2**31)))
    in_ = draw(st.one_of(st.integers(1, 200), st.sampled_from([64, 256, 1100])))
    scale_dtype = draw(st.sampled_from([torch.float16, torch.float32]))
    weight = trellis_weight(draw(st.integers(1, 40)), in_, draw(st.integers(1, 5)), scale_dtype)
    dtype = draw(st.sampled_from([torch.float32, torch.float32, torch.float16, torch.bfloat16]))
    x = torch.randn(draw(st.sampled_from([1, 1, 2, 3, 4, 5, 11, 33, 259])), in_).to(dtype)
    return x, weight, torch.randn(weight.out_features).to(dtype) if draw(st.booleans()) else None, draw(st.booleans())


def assert_trellis_product(y, x, weight, bias=None, int8=False, gain=1.0):
    inputs = (x.double() * weight.input_scale) @ rotation(weight.in_features) * weight.extra["column_scale"]
    dense, doubt = gain * _unrotated(weight), torch.zeros_like(inputs)
    if int8:  # an input on the edge between two steps may round either way
        less, inputs, more = (round_activations(inputs + shift, 64) for shift in (-1e-7, 0, 1e-7))
        doubt = (more - less).abs()
    expected = inputs @ dense.T + (0 if bias is None else bias.double())
    bound = (1e-5 * inputs.abs() + doubt) @ dense.abs().T + torch.finfo(y.dtype).eps * expected.abs() + 1e-6
    assert y.dtype == x.dtype and y.shape == expected.shape
    assert ((y.double() - expected).abs() <= bound).all()
