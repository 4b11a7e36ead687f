"""Trellis codes on the Triton kernels, against numpy."""

import pytest
import torch
from support.models import relative_error
from support.trellis_weights import decode_trellis, trellis_weight

from hf_quant_plugin.kernels import ops
from hf_quant_plugin.kernels.experts import expert_linear
from hf_quant_plugin.nn.experts import stack_weights


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5])
def test_each_kernel_matches_numpy(device, launches, bits):
    weight = trellis_weight(11, 100, bits)
    w, dense = ops.to_resident(weight.to(device)), decode_trellis(weight)
    x, bias = torch.randn(5, 100).half(), torch.randn(11).half() / 10
    for rows in (1, 5):
        y = ops.linear(x[:rows].to(device), w, bias.to(device), False)
        assert relative_error(y.cpu(), x[:rows].double() @ dense.T + bias) < 2e-3
    torch.testing.assert_close(ops.rows(w, torch.tensor([10, 0, 3], device=device)).cpu(), dense[[10, 0, 3]].float())
    assert launches == ["gemv", "dot", "dense"]


@pytest.mark.parametrize("index", [[1], [1, 0, 1, 1, 0]], ids=["gemv", "dot"])
def test_each_expert_has_its_own_trellis(device, launches, index):
    weights, x = [trellis_weight(8, 64) for _ in range(2)], torch.randn(len(index), 64).half()
    stack = ops.to_resident(stack_weights(weights).to(device))
    y = expert_linear(x.to(device), stack, torch.tensor(index, device=device), 8, False)
    dense = torch.stack([decode_trellis(weight) for weight in weights])[index]
    assert relative_error(y.cpu(), (dense @ x.double()[..., None])[..., 0]) < 2e-3


def test_a_gated_pair_and_inputs_near_the_end_of_fp16(device, launches):
    gate, up = (trellis_weight(8, 64) for _ in range(2))
    x, pair = torch.randn(1, 64).half(), [ops.to_resident(weight.to(device)) for weight in (gate, up)]
    first, second = (x.double() @ decode_trellis(weight).T for weight in (gate, up))
    y = ops.gated_linear(x.to(device), *pair, None, None, "silu", False)
    assert relative_error(y.cpu(), torch.nn.functional.silu(first) * second) < 5e-3
    gate.input_scale.mul_(1000)
    gate.scale.div_(100)
    y = ops.linear(x.to(device) * 3000, ops.to_resident(gate.to(device)), None, False)
    assert relative_error(y.cpu(), 3000 * x.double() @ decode_trellis(gate).T) < 2e-3
