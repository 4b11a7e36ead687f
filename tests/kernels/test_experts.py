from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.oracle import assert_product, decode, random_weight

from hf_quant_plugin.kernels import ops, resident
from hf_quant_plugin.kernels.experts import expert_linear
from hf_quant_plugin.nn.experts import stack_weights


def stack(experts=4, rows=13, in_=70, bits=3, group_size=32, **options):
    weights = [random_weight(rows, in_, bits, min(group_size, in_), **options) for _ in range(experts)]
    return weights, stack_weights(weights), -(-rows // 8) * 8


@given(
    sizes=st.tuples(
        st.integers(1, 6), st.integers(1, 30), st.integers(1, 140), st.integers(1, 8), st.sampled_from([7, 32, 64])
    ),
    flags=st.tuples(*[st.booleans()] * 4),
    tokens=st.sampled_from([0, 1, 2, 5, 80]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_each_row_meets_the_expert_that_it_chose(sizes, flags, tokens, dtype):
    symmetric, input_scale, int8, tiled = flags
    weights, weight, height = stack(*sizes, symmetric=symmetric, input_scale=input_scale)
    x, index = torch.randn(tokens, sizes[2]).to(dtype), torch.randint(sizes[0], (tokens,))
    y = expert_linear(x, (ops.to_resident if tiled else resident.to_stream)(weight), index, height, int8)
    assert y.shape == (tokens, height) and not y[:, sizes[1] :].any()
    for number, each in enumerate(weights):
        assert_product(y[index == number, : sizes[1]], x[index == number], each, int8=int8)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_each_expert_has_its_own_float_zero_points(dtype):
    weights = [replace(each, zero_point=torch.randn(each.scale.shape).to(dtype)) for each in stack()[0]]
    x, index = torch.randn(5, 70), torch.tensor([3, 1, 1, 0, 2])
    expected = torch.einsum("ni,noi->no", x, torch.stack([each.dequantize() for each in weights])[index])
    found = expert_linear(x, ops.to_resident(stack_weights(weights)), index, 16, False)[:, :13]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_gradient_is_that_of_the_dense_experts():
    weights, weight, height = stack()
    dense = torch.stack([decode(70, 3, 32, *each.tensors().values()).float() for each in weights])
    x, index, grad = torch.randn(9, 70, requires_grad=True), torch.randint(4, (9,)), torch.randn(9, 13)
    expert_linear(x, ops.to_resident(weight), index, height, True)[:, :13].backward(grad)
    torch.testing.assert_close(x.grad, torch.einsum("no,noi->ni", grad, dense[index]), rtol=1e-4, atol=1e-4)


def test_the_op_obeys_the_rules_of_torch_library():
    _, weight, height = stack()
    call = (
        torch.randn(5, 70, requires_grad=True),
        False,
        height,
        torch.randint(4, (5,)),
        *ops.to_resident(weight).op_arguments(),
    )
    assert set(torch.library.opcheck(torch.ops.hf_quant_plugin.expert_linear, call).values()) == {"SUCCESS"}


@pytest.mark.parametrize("chosen", [4, -1])
def test_an_expert_that_does_not_exist_is_named(chosen):
    _, weight, height = stack()
    with pytest.raises(IndexError, match=f"Expert {chosen} was chosen"):
        expert_linear(torch.randn(2, 70), ops.to_resident(weight), torch.tensor([0, chosen]), height, True)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("tokens", [2, 80])
def test_a_gpu_gives_what_the_cpu_does(tokens):
    _, weight, height = stack(bits=4)
    x, index = torch.randn(tokens, 70), torch.randint(4, (tokens,))
    found = expert_linear(x.cuda(), ops.to_resident(weight.to("cuda")), index.cuda(), height, False)
    expected = expert_linear(x, ops.to_resident(weight), index, height, False)
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-2, atol=1e-2)
