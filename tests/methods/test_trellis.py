"""Rounding a matrix to trellis codes, and changing it afterwards."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import relative_error

from hf_quant_plugin.methods.gptq import factorise, gptq
from hf_quant_plugin.methods.rewrite import requantize
from hf_quant_plugin.methods.sinq import sinq
from hf_quant_plugin.methods.trellis import DISTORTION, round_to_trellis
from hf_quant_plugin.methods.trellis_gptq import factorise_rotated, trellis_gptq
from hf_quant_plugin.tensor.scheme import Scheme


def rounded(weight, bits=3):
    return round_to_trellis(weight, Scheme(bits, weight.shape[1], codebook="trellis"))


def heavy_tailed(rows, columns):
    return torch.distributions.StudentT(5).sample((rows, columns)) * torch.rand(rows, 1).add(0.5) * 0.02


@pytest.mark.parametrize("bits", [1, 2, 3, 4])
def test_heavy_tails_lose_little_more_than_a_gaussian_and_less_than_in_larger_uniform_codes(bits):
    weight = heavy_tailed(300, 192)
    error = relative_error(rounded(weight, bits).dequantize(), weight) ** 2
    assert error < 1.12 * DISTORTION[bits]
    assert error < 0.85 * relative_error(sinq(weight, Scheme(bits, 64)).dequantize(), weight) ** 2


@given(st.integers(1, 20), st.integers(1, 140), st.sampled_from([1e-25, 1e-6, 1.0, 1e25]), st.booleans())
def test_any_shape_and_size_of_values_is_rounded_and_zeros_stay_zeros(rows, columns, size, has_data):
    weight = torch.randn(rows + 1, columns, generator=torch.Generator().manual_seed(columns)) * size
    weight[0] = 0
    shared = factorise_rotated(torch.eye(columns), [weight])
    found = (trellis_gptq(weight, 4, shared) if has_data else rounded(weight, 4)).dequantize()
    assert not found[0].any() and relative_error(found, weight) < 0.3
    assert not rounded(torch.zeros_like(weight)).dequantize().any()


def test_gptq_beats_rounding_and_uniform_gptq_even_with_a_massive_input():
    weight, x = heavy_tailed(256, 128), torch.randn(2000, 128) @ (torch.randn(128, 128) * torch.randn(128, 1).exp())
    x[:, 5] *= 100
    hessian = x.T @ x
    ours = trellis_gptq(weight, 3, factorise_rotated(hessian.clone(), [weight]))
    uniform = gptq(weight, Scheme(3, 64), factorise(hessian.clone())).packed()
    errors = [relative_error(x @ each.dequantize().T, x @ weight.T) for each in (ours, rounded(weight), uniform)]
    assert errors[0] < 0.5 * errors[1] and errors[0] < errors[2]


def test_gptq_makes_up_for_the_drift_of_its_inputs():
    weight, dense_x = heavy_tailed(64, 96) * torch.rand(96).add(0.2), torch.randn(2000, 96)
    x = dense_x + 0.3 * dense_x.roll(1, 1)
    shared = factorise_rotated(x.T @ x, [weight])
    without, with_drift = (
        relative_error(x @ trellis_gptq(weight, 4, shared, drift).dequantize().T, dense_x @ weight.T)
        for drift in (None, weight @ (dense_x - x).T @ x)
    )
    assert with_drift < 0.5 * without


def test_outputs_that_count_for_more_get_less_error():
    weight, counts = torch.randn(400, 64), torch.tensor([20.0, 1, 1, 1] * 100)
    shared = factorise_rotated(torch.eye(64), [weight])
    plain, weighed = (
        (trellis_gptq(weight, 3, shared, None, each).dequantize() - weight).square().sum(1) @ counts
        for each in (None, counts)
    )
    assert weighed < 0.8 * plain


@pytest.mark.parametrize("size", [0.01, 0.1, 2.0])
def test_a_merge_keeps_a_change_of_any_size_on_average(size):
    weight = rounded(heavy_tailed(512, 512))
    old = weight.dequantize()
    change = torch.randn(512, 4) @ torch.randn(4, 512) * old.std() * size / 2
    made = requantize(weight, old + change, torch.ones_like(old, dtype=torch.bool), unbiased=True).dequantize() - old
    assert (made * change).sum() / change.square().sum() == pytest.approx(1, abs=0.15)
    assert (made - change).square().mean() < (0.2 if size == 0.01 else 1.6) * DISTORTION[3] * (old + change).var()


def test_rows_cannot_be_written_or_moved_alone():
    weight = rounded(torch.randn(16, 128))
    changed = torch.zeros(16, 128, dtype=torch.bool).index_fill_(0, torch.tensor(3), True)
    with pytest.raises(ValueError, match=r"trellis codes cannot be written alone.*dequantize"):
        requantize(weight, torch.zeros(16, 128), changed)
    for cut in (lambda: weight.rows(slice(8, 16)), lambda: weight.rows(torch.arange(3)), lambda: weight.columns(0, 32)):
        with pytest.raises(ValueError, match="trellis codes"):
            cut()
    assert torch.equal(weight.rows(slice(5)).columns(64, 128).dequantize(), weight.dequantize()[:5, 64:])


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_one_huge_weight_is_not_clipped(bits):
    """SmolLM2-1.7B has weights of 70 standard deviations, and its KL is above 1 if they are cut."""
    weight = torch.randn(256, 4096, generator=torch.Generator().manual_seed(0))
    weight[5, 1000] = 70
    rounded = round_to_trellis(weight, Scheme(bits, 4096, codebook="trellis")).dequantize()
    assert rounded[5, 1000] == pytest.approx(70, rel=0.15)
