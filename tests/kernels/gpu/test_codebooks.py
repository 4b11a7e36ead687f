"""Every codebook on the Triton kernels, against numpy."""

import pytest
import torch
from support.codebook_weights import FORMS, codebook_weight, decode_codebook
from support.on_gpu import assert_close

from hf_quant_plugin.kernels import ops
from hf_quant_plugin.kernels.experts import expert_linear
from hf_quant_plugin.nn.experts import stack_weights


@pytest.mark.parametrize("name", FORMS)
def test_each_kernel_matches_numpy(device, launches, name):
    weight = codebook_weight(name, 7, 192, supers=3)
    w, dense = ops.to_resident(weight.to(device)), decode_codebook(weight)
    x = torch.randn(5, 192).to(device, torch.float16)
    for rows in (1, 5):
        assert_close(ops.linear(x[:rows], w, None, False), x[:rows], dense)
    torch.testing.assert_close(ops.rows(w, torch.tensor([6, 0], device=device)).cpu(), dense[[6, 0]].float())
    assert launches == ["gemv", "dot", "dense"]


def test_experts_and_layers_that_share_an_input_may_have_codebooks(device, launches):
    weights = [codebook_weight(name, 8, 64) for name in ("q4_k", "q4_k", "q6_k")]
    x = torch.randn(1, 64).to(device, torch.float16)
    stack = ops.to_resident(stack_weights(weights[:2]).to(device))
    assert_close(expert_linear(x, stack, torch.tensor([1], device=device), 8, False), x, decode_codebook(weights[1]))
    found = ops.linear_many(x, [ops.to_resident(weight.to(device)) for weight in weights[1:]], [None, None], False)
    for y, weight in zip(found, weights[1:], strict=True):
        assert_close(y, x, decode_codebook(weight))
    assert launches == ["gemv", "gemv"]


def test_an_extra_tensor_that_does_not_fit_is_refused(device):
    w = ops.to_resident(codebook_weight("q4_k", 8, 128, supers=2).to(device))
    for name, tensor in w.extra.items():
        with pytest.raises(ValueError, match=f"{name} is"):
            ops.dequantize(w.with_tensors({name: tensor[:-1]}), torch.float32)
