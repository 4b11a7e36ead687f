from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import relative_error

from hf_quant_plugin.methods.hqq import hqq
from hf_quant_plugin.methods.rtn import rtn
from hf_quant_plugin.methods.sinq import sinq
from hf_quant_plugin.tensor.scheme import Scheme

each_method = pytest.mark.parametrize("method", [rtn, hqq, sinq])


@given(st.integers(2, 8), st.integers(1, 100), st.integers(1, 100), st.booleans())
def test_rtn_is_never_more_than_half_a_step_off(bits, columns, group_size, symmetric):
    dense = torch.randn(9, columns) + torch.randn(9, 1)
    weight = rtn(dense, Scheme(bits, group_size, symmetric).fitted(columns))
    step = weight.per_input(weight.scale.float().abs())
    assert ((weight.dequantize() - dense).abs() <= step * (0.5 + 2 ** (bits - 11)) + 1e-5).all()
    assert torch.equal(weight.zero(), weight.zero().round()) and weight.input_scale is None


def test_rtn_agrees_with_torchs_own_fake_quantizer():
    dense = torch.randn(40, 64)
    observer = torch.ao.quantization.PerChannelMinMaxObserver(quant_min=0, quant_max=15)
    observer(dense)
    scale, zero = observer.calculate_qparams()
    expected = torch.fake_quantize_per_channel_affine(dense, scale.half().float(), zero.int(), 0, 0, 15)
    torch.testing.assert_close(rtn(dense, Scheme(4, 64)).dequantize(), expected)


@each_method
@pytest.mark.parametrize("symmetric", [False, True])
def test_each_bit_lowers_the_error(method, symmetric):
    dense = torch.randn(64, 200)
    errors = [relative_error(method(dense, Scheme(b, 64, symmetric)).dequantize(), dense) for b in range(1, 9)]
    assert errors[0] < 0.72 and errors[3] < 0.11 and errors[7] < 0.007
    assert all(more < 0.8 * fewer for fewer, more in pairwise(errors))


def test_hqq_lowers_the_absolute_error_of_rounding():
    dense = torch.randn(64, 256)
    ours, plain = ((method(dense, Scheme(3, 64)).dequantize() - dense).abs().mean() for method in (hqq, rtn))
    assert ours < 0.97 * plain


def test_sinq_protects_inputs_with_small_weights():
    sizes = torch.randn(256).exp()
    dense, x = torch.randn(128, 256) * sizes, torch.randn(32, 256) / sizes
    ours, plain = (relative_error(x @ m(dense, Scheme(4, 64)).dequantize().T, x @ dense.T) for m in (sinq, rtn))
    assert ours < 0.1 and plain > 0.5


@each_method
@pytest.mark.parametrize("size", [1e-20, 1e-6, 1e7, 1e25])
def test_scales_outside_fp16_are_kept_in_fp32(method, size):
    dense = torch.randn(16, 128) * size
    weight = method(dense, Scheme(4, 64))
    assert weight.scale.dtype == torch.float32
    assert relative_error(weight.dequantize(), dense) < 0.11


@each_method
@pytest.mark.parametrize("symmetric", [False, True])
def test_dead_and_constant_parts_survive(method, symmetric):
    dense = torch.randn(32, 128)
    dense[0], dense[1], dense[:, 5] = 0, 0.75, 0
    found = method(dense, Scheme(4, 64, symmetric)).dequantize()
    assert not found[0].any() and relative_error(found[1], dense[1]) < 0.06 and relative_error(found, dense) < 0.11
    assert not method(torch.zeros(8, 64), Scheme(4, 64, symmetric)).dequantize().any()


@each_method
def test_the_input_is_left_alone(method):
    dense = torch.randn(16, 64)
    before = dense.clone()
    method(dense, Scheme(4, 32))
    assert torch.equal(dense, before)
