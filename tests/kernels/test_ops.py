from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from support.oracle import assert_product, problems, random_weight

from hf_quant_plugin.kernels import cpu, ops, reference
from hf_quant_plugin.kernels.resident import to_stream


@given(problems())
def test_the_plain_torch_path_matches_numpy(problem):
    x, weight, bias, int8 = problem
    with patch.object(cpu, "ISAS", ()):
        assert_product(ops.linear(x, ops.to_resident(weight), bias, int8), x, weight, bias)


def test_the_plain_torch_path_says_so_once(caplog):
    with patch.object(cpu, "ISAS", ()):
        weight = ops.to_resident(random_weight(8, 32, 4, 32))
        for _ in range(3):
            ops.linear(torch.randn(1, 32), weight, None, True)
    assert caplog.text.count("using plain torch") == 1


@pytest.mark.parametrize("isas", [cpu.ISAS, ()])
@pytest.mark.parametrize("rows", [2, 40])
def test_gradients_match_a_dense_layer_and_keep_no_dense_weight(isas, rows):
    weight = random_weight(50, 100, 3, 64)
    x, bias = torch.randn(2, rows, 100, requires_grad=True), torch.randn(50, requires_grad=True)
    kept = []
    with (
        patch.object(cpu, "ISAS", isas),
        torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t),
    ):
        y = ops.linear(x, ops.to_resident(weight), bias, True)
        found = torch.autograd.grad(y.square().sum(), (x, bias))
    expected = torch.autograd.grad((x @ weight.dequantize().T + bias).square().sum(), (x, bias))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)
    assert kept and not any(tensor.is_floating_point() and tensor.numel() == 5000 for tensor in kept)


def test_the_ops_pass_torchs_own_checks():
    weight, x = ops.to_resident(random_weight(20, 70, 4, 32)), torch.randn(3, 70, requires_grad=True)
    torch.library.opcheck(torch.ops.hf_quant_plugin.linear.default, (x, torch.randn(20), False, *weight.op_arguments()))
    torch.library.opcheck(torch.ops.hf_quant_plugin.rows.default, (torch.tensor([3, 19]), *weight.op_arguments()))


@pytest.mark.parametrize("shape", [(70,), (0, 70), (2, 0, 70), (2, 3, 4, 70)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_leading_shape_and_stride_is_taken(shape, dtype):
    weight, x = random_weight(20, 70, 4, 32), torch.randn(*shape, 2, dtype=dtype)[..., 0]
    assert_product(ops.linear(x, ops.to_resident(weight), None, False), x, weight)


def test_autocast_gives_its_dtype():
    weight, x = random_weight(20, 70, 4, 32), torch.randn(40, 70)
    with torch.autocast("cpu", torch.bfloat16):
        y = ops.linear(x, ops.to_resident(weight), None, False)
    assert_product(y, x.bfloat16(), weight)


def test_a_wrong_input_is_named():
    weight = ops.to_resident(random_weight(20, 70, 4, 32))
    with pytest.raises(ValueError, match=r"\[2, 35\].*70"):
        ops.linear(torch.randn(2, 35), weight, None, True)
    with pytest.raises(IndexError, match="20 is outside"):
        ops.rows(weight, torch.tensor([20]))


@pytest.mark.parametrize("tokens", [0, 3, 9])
def test_each_token_meets_its_own_expert_and_an_index_of_none_gives_zeros(tokens):
    weight, x = random_weight(5 * 8, 70, 3, 32), torch.randn(tokens, 70)
    index = torch.tensor([4, 5, -1, 0, 2, 2, 1, 0, 4])[:tokens]
    dense = torch.cat([weight.dequantize().view(5, 8, 70), torch.zeros(1, 8, 70)])
    found = reference.expert_linear(x, to_stream(weight), index, 8)
    torch.testing.assert_close(found, torch.einsum("ni,noi->no", x, dense[index]))


@pytest.mark.parametrize(("name", "module"), [("silu", torch.nn.SiLU()), ("gelu_tanh", torch.nn.GELU("tanh"))])
def test_layers_that_share_an_input_give_what_each_would(name, module):
    weights, x, bias = [random_weight(20, 70, bits, 32) for bits in (3, 4)], torch.randn(2, 70), torch.randn(20)
    expected = [x @ weights[0].dequantize().T, x @ weights[1].dequantize().T + bias]
    gate, up = map(ops.to_resident, weights)
    torch.testing.assert_close(ops.linear_many(x, [gate, up], [None, bias], False), expected)
    found = ops.gated_linear(x, gate, up, None, bias, name, False)
    torch.testing.assert_close(found, module(expected[0]) * expected[1], rtol=1e-4, atol=1e-4)
