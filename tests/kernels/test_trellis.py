"""Trellis codes on the C kernel and in plain torch, and the search for them, against numpy."""

from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from support.models import relative_error
from support.trellis_weights import assert_trellis_product, decode_trellis, levels_of, trellis_problems, trellis_weight

from hf_quant_plugin.kernels import cpu, ops
from hf_quant_plugin.kernels.cpu import backend
from hf_quant_plugin.kernels.cpu.search import search_trellis
from hf_quant_plugin.kernels.cpu.tiles import from_tiles, to_tiles
from hf_quant_plugin.kernels.experts import expert_linear
from hf_quant_plugin.methods.trellis import DISTORTION, SPREAD
from hf_quant_plugin.nn.experts import stack_weights

each_isa = pytest.mark.parametrize("isa", range(len(cpu.ISAS)), ids=cpu.ISAS)


@each_isa
@settings(max_examples=120)
@given(problem=trellis_problems())
def test_products_and_rows_match_numpy(isa, problem):
    x, weight, bias, int8 = problem
    tiled, index = to_tiles(weight)._replace(gain=0.5), torch.randperm(weight.out_features)
    with patch.object(cpu, "isa", isa):
        y, rows = backend.linear(x, tiled, bias, int8), backend.rows(tiled, index)
    assert_trellis_product(y, x, weight, bias, int8, gain=0.5)
    torch.testing.assert_close(rows.double(), 0.5 * decode_trellis(weight)[index], atol=1e-6, rtol=1e-5)
    assert from_tiles(tiled).equals(weight)


@given(trellis_problems())
def test_the_plain_torch_path_matches_numpy(problem):
    x, weight, bias, int8 = problem
    index = torch.randint(weight.out_features, (3,))
    with patch.object(cpu, "ISAS", ()):
        w = ops.to_resident(weight)
        assert_trellis_product(ops.linear(x, w, bias, int8), x, weight, bias)
        torch.testing.assert_close(ops.rows(w, index).double(), decode_trellis(weight)[index], atol=1e-6, rtol=1e-5)


@each_isa
@pytest.mark.parametrize(("bits", "rows"), list(product([4, 5], [1, 4])))
def test_the_largest_levels_and_activations_overflow_no_sum_in_numpy(isa, bits, rows):
    weight, x = trellis_weight(16, 128, bits), torch.zeros(rows, 128)
    weight.extra["column_scale"].fill_(1 / 40)
    x[:, ::64] = 1  # which the rotation makes equal in every column
    for word in (0, -1):
        weight.qweight.fill_(word)
        with patch.object(cpu, "isa", isa):
            assert_trellis_product(backend.linear(x, to_tiles(weight), None, True), x, weight, int8=True)


@pytest.mark.parametrize("isas", [cpu.ISAS, ()], ids=["kernel", "torch"])
def test_each_expert_has_its_own_trellis_as_in_numpy(isas):
    weights = [trellis_weight(13, 100) for _ in range(3)]
    x, index = torch.randn(5, 100, requires_grad=True), torch.tensor([2, 0, 1, 2, 2])
    dense = torch.stack([decode_trellis(weight) for weight in weights])[index]
    with patch.object(cpu, "ISAS", isas):
        y = expert_linear(x, ops.to_resident(stack_weights(weights)), index, 16, False)[:, :13]
        y.sum().backward()
    assert relative_error(y, (dense @ x.double()[..., None])[..., 0]) < 1e-5
    assert relative_error(x.grad, dense.sum(1)) < 1e-5


def test_the_c_code_refuses_tensors_that_do_not_fit():
    w = to_tiles(trellis_weight(24, 128))
    spoilt = {
        "column_scale has": w._replace(extra={"column_scale": w.extra["column_scale"][1:]}),
        "column_scale is needed": w._replace(extra={}),
        "column_scale is no part": w._replace(codebook="uniform"),
        "have an input scale": w._replace(input_scale=None),
        "bits does not fit": w._replace(bits=6),
    }
    for message, each in spoilt.items():
        with pytest.raises(ValueError, match=message):
            backend.rows(each, torch.tensor([23]))


@each_isa
@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5])
def test_the_search_is_as_good_as_trying_every_path_in_numpy(isa, bits):
    length = 11
    values, importance = torch.randn(6, length) * SPREAD[bits] * 1.5, torch.rand(length) ** 2
    with patch.object(cpu, "isa", isa):
        codes, levels = search_trellis(values, importance, bits)
    assert np.array_equal(levels_of(codes.T.numpy().astype(int), bits).T, levels)
    paths = np.array(list(product((0, 1), repeat=length))).T
    choices = np.stack([levels_of(paths + 2 * high, bits) for high in range(1 << (bits - 1))])
    for wanted, found in zip(values.numpy(), levels.numpy(), strict=True):
        least = (importance.numpy() @ ((choices - wanted[:, None]) ** 2).min(0)).min()
        assert importance.numpy() @ (found - wanted) ** 2 == pytest.approx(least, rel=1e-4)


@pytest.mark.parametrize(("bits", "decibels"), [(1, 5.41), (2, 10.91), (3, 16.54), (4, 22.31), (5, 28.1)])
def test_a_long_gaussian_sequence_gets_the_signal_to_noise_of_a_64_state_trellis(bits, decibels):
    values = torch.randn(2, 150_000)
    _, levels = search_trellis(values * SPREAD[bits], torch.ones(150_000), bits)
    error = (levels / SPREAD[bits] - values).square().mean()
    assert -10 * error.log10() == pytest.approx(decibels, abs=0.12)
    assert error == pytest.approx(DISTORTION[bits], rel=0.03)


@each_isa
def test_the_search_refuses_no_value_and_stays_in_its_tables(isa):
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -1e30, 0.0] * 30)
    with patch.object(cpu, "isa", isa):
        codes, levels = search_trellis(values, torch.ones(180), 3)
    assert codes.max() < 8 and levels.abs().max() <= 60
