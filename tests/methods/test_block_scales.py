"""Rounding to ggml's types and to MLX's."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import relative_error

from hf_quant_plugin.methods.allocation import Option, allocate
from hf_quant_plugin.methods.awq import search_clip
from hf_quant_plugin.methods.ggml_types import GGML_TYPES
from hf_quant_plugin.methods.gptq import factorise, gptq
from hf_quant_plugin.methods.levels import round_to_levels
from hf_quant_plugin.methods.rtn import rtn
from hf_quant_plugin.methods.tuned import make_learnable
from hf_quant_plugin.methods.widths import own_scheme
from hf_quant_plugin.tensor.scheme import Scheme

each_type = pytest.mark.parametrize("name", GGML_TYPES)
# The relative error of ggml's own quantizer on `gaussian()`, given an importance matrix of ones.
GGML_ERRORS = {
    "q4_0": 0.08128,
    "q4_1": 0.07003,
    "q5_0": 0.04026,
    "q5_1": 0.03375,
    "q8_0": 0.005312,
    "q2_k": 0.2692,
    "q3_k": 0.1447,
    "q4_k": 0.07087,
    "q5_k": 0.03527,
    "q6_k": 0.01725,
    "iq4_nl": 0.07464,
    "iq4_xs": 0.07528,
}


def gaussian():
    return torch.randn(64, 512, generator=torch.Generator().manual_seed(0)) * 0.02


@each_type
def test_the_error_is_below_that_of_ggmls_own_quantizer(name):
    assert relative_error(round_to_levels(gaussian(), own_scheme(name)).dequantize(), gaussian()) < GGML_ERRORS[name]


@settings(max_examples=40)
@given(st.sampled_from(list(GGML_TYPES)), st.integers(-3, 3), st.integers(0, 2**31))
def test_the_gguf_package_reads_what_was_rounded_whatever_the_values(name, exponent, seed):
    gguf = pytest.importorskip("gguf")
    from hf_quant_plugin.formats.gguf.encoders import to_blocks

    torch.manual_seed(seed)
    weight = torch.randn(6, 512) * 10.0**exponent
    weight[0], weight[1], weight[2], weight[3, :300] = 0, weight[1, 0], weight[2].abs(), 0
    weight[4, ::50] *= 30
    packed = rtn(weight, own_scheme(name))
    read = gguf.dequantize(to_blocks(packed).flatten(1).numpy(), gguf.GGMLQuantizationType[name.upper()])
    assert torch.equal(torch.from_numpy(read), packed.dequantize())
    errors = (packed.dequantize() - weight).norm(dim=1)
    assert (errors <= 2.0 ** (2 - packed.bits) * weight.norm(dim=1)).all()


def test_a_weight_too_large_for_fp16_scales_is_refused():
    with pytest.raises(ValueError, match="too large for the 16-bit scales of q4_0"):
        rtn(gaussian() * 1e9, own_scheme("q4_0"))


@each_type
def test_gptq_lowers_the_error_of_the_outputs_and_tuning_starts_from_it(name):
    weight, inputs = gaussian(), torch.randn(2048, 64) @ torch.randn(64, 512) + torch.randn(2048, 512)
    rounding = gptq(weight, own_scheme(name), factorise(inputs.T @ inputs))
    plain, found = (
        relative_error(inputs @ each.dequantize().T, inputs @ weight.T)
        for each in (rtn(weight, own_scheme(name)), rounding.packed())
    )
    assert found < 0.7 * plain
    learnable = make_learnable(rounding)
    assert learnable.packed().equals(rounding.packed())
    learnable.log_gain.data.normal_(std=0.1)
    assert relative_error(learnable.packed().dequantize(), learnable.dense()) < 0.01
    assert not learnable.packed().equals(rounding.packed())


def test_without_data_the_inputs_with_small_weights_count_for_more():
    sizes = torch.rand(512) * 3 + 0.3
    weight, scheme = gaussian() * sizes, own_scheme("iq4_nl")
    errors = [
        ((each.dequantize() - weight) / sizes).norm() for each in (rtn(weight, scheme), round_to_levels(weight, scheme))
    ]
    assert errors[0] < 0.95 * errors[1]


def test_mlxs_scales_are_exact_in_both_16_bit_floats():
    packed = rtn(gaussian(), Scheme(4, 64, codebook="affine"))
    assert relative_error(packed.dequantize(), gaussian()) < 0.09
    for tensor in (packed.scale, packed.extra["group_offset"]):
        assert tensor.dtype == torch.float16 and torch.equal(tensor.bfloat16().half(), tensor)


def test_awq_searches_a_type_with_offsets_as_an_asymmetric_grid():
    weight, hessian = gaussian() + 0.05, torch.eye(512)
    clips = [search_clip(weight, scheme, hessian) for scheme in (own_scheme("q4_k"), Scheme(4, 32, symmetric=False))]
    assert torch.equal(*clips)


def test_a_budget_can_go_past_a_type_that_gains_little():
    stepped, even = [Option(0, 9.0), Option(1, 8.9), Option(2, 1.0)], [Option(0, 9.0), Option(1, 7.0), Option(2, 6.0)]
    assert allocate([stepped, even], budget=2) == [2, 0]
    assert allocate([stepped, even], budget=1) == [0, 1]
