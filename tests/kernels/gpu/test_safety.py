"""The check at first use, and the ways back to plain torch."""

import pytest
import torch
from support.on_gpu import assert_close, layer

from hf_quant_plugin.kernels import ops
from hf_quant_plugin.kernels.stacks import with_input_scales
from hf_quant_plugin.kernels.triton import backend as gpu
from hf_quant_plugin.kernels.triton import loading


@pytest.fixture
def binary(device, monkeypatch):
    """The class that launches kernels, with none checked yet."""
    from hf_quant_plugin.kernels.triton.binary import Binary

    monkeypatch.setattr(loading, "kernels", {})
    return Binary


def run_every_op(device):
    (w, dense), index = layer(device, 8, 32, input_scale=False), torch.zeros(5, dtype=torch.int64, device=device)
    x = torch.randn(300, 32).to(device, torch.float16)
    for rows in (1, 5, 300):
        assert_close(ops.linear(x[:rows], w, None, False), x[:rows], dense)
    assert_close(ops.linear_many(x[:1], [w, w], [None, None], False)[1], x[:1], dense)
    assert_close(with_input_scales(gpu.expert_linear, x[:5], w, index, 8), x[:5], dense)
    assert_close(torch.ops.hf_quant_plugin.input_grad(x[:3, :8], *w.op_arguments()), x[:3, :8], dense.T)
    torch.testing.assert_close(ops.rows(w, index).cpu(), dense[index.cpu()].float())


def test_a_kernel_that_does_not_compile_is_tried_once_and_named_once(device, binary, monkeypatch, caplog):
    tries = []

    def fail(*_):
        tries.append(None)
        raise RuntimeError("def kernel():\n    ^\nptxas is missing")

    monkeypatch.setattr(binary, "__call__", fail)
    run_every_op(device)
    count = len(tries)
    run_every_op(device)
    assert len(tries) == count == len(loading.failures)
    assert len(caplog.records) == 1 and "(RuntimeError: ptxas is missing)" in caplog.text


def one_code_wrong(layer):
    qweight = layer.qweight.clone()
    qweight[-1, -1] ^= 1 << 31
    return layer._replace(qweight=qweight)


FAULTS = {
    "one code": one_code_wrong,
    "no gain": lambda layer: layer._replace(gain=1.0),
    "no bias": lambda layer: layer._replace(bias=torch.zeros_like(layer.bias)),
    "no input scale": lambda layer: layer._replace(input_scale=torch.ones_like(layer.input_scale)),
    "whole zero points": lambda layer: layer._replace(zero_point=layer.zero_point & 0xF0),
    "nothing written": lambda layer: layer._replace(height=0),
}


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_caught_even_when_its_first_input_is_zero(device, binary, monkeypatch, caplog, fault, rows):
    launch = binary.__call__

    def faulty(self, grid, x, layers, *rest):
        launch(self, grid, x, tuple(map(FAULTS[fault], layers)), *rest)

    monkeypatch.setattr(binary, "__call__", faulty)
    (w, dense), bias = layer(device, 7, 128), torch.randn(7).to(device, torch.bfloat16)
    ops.linear(bias.new_zeros(rows, 128), w, bias, False)
    assert "differ from plain torch" in caplog.text
    x = torch.randn(rows, 128).to(bias)
    assert_close(ops.linear(x, w, bias, False), x, dense, bias)
    assert loading.kernel_name(x.get_device(), w).startswith("torch in place of triton")
    assert loading.kernel_name(x.get_device(), w._replace(bits=3)) == "triton"


def test_the_check_leaves_the_callers_state_alone(device, binary, launches):
    w, x = layer(device, 7, 32)[0], torch.randn(1, 32).to(device, torch.float16)
    state = torch.get_rng_state()
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu", torch.float16):
        ops.linear(x, w, None, False)
    assert torch.equal(state, torch.get_rng_state()) and launches == ["gemv"]


def test_running_out_of_memory_does_not_condemn_a_kernel(device, binary, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(binary, "__call__", fail)
    with pytest.raises(torch.OutOfMemoryError):
        ops.linear(torch.ones(1, 32, device=device), layer(device, 7, 32)[0], None, False)
    assert not loading.failures


def test_nothing_is_checked_or_trusted_during_a_capture(device, binary, launches, monkeypatch, caplog):
    (w, dense), x = layer(device, 7, 32), torch.randn(1, 32).to(device, torch.float16)
    for capturing, launched in ((True, []), (False, ["gemv"]), (True, ["gemv", "gemv"])):
        monkeypatch.setattr(loading.cuda, "is_current_stream_capturing", lambda capturing=capturing: capturing)
        assert_close(ops.linear(x, w, None, False), x, dense)
        assert launches == launched
    assert caplog.text.count("CUDA graph") == 1
