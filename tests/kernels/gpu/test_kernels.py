"""Each kernel against the oracle: on Triton's interpreter, or with `-m gpu` on a GPU."""

from dataclasses import replace

import pytest
import torch
from support.on_gpu import assert_close, layer
from support.oracle import random_weight

from hf_quant_plugin.kernels import ops
from hf_quant_plugin.kernels.experts import expert_linear
from hf_quant_plugin.kernels.resident import to_stream
from hf_quant_plugin.kernels.stacks import with_input_scales
from hf_quant_plugin.kernels.triton import backend as gpu
from hf_quant_plugin.kernels.triton import variants

HALF, BFLOAT = torch.float16, torch.bfloat16
# Bits, inputs, group size, dtype and options. Most have a short last group, and end inside a word.
SCHEMES = [
    (1, 141, 64, BFLOAT, {"symmetric": True}),
    (2, 141, 32, HALF, {"input_scale": False}),
    (3, 141, 64, BFLOAT, {"scale_dtype": torch.float32}),
    (4, 256, 64, BFLOAT, {}),
    (4, 141, 141, HALF, {"symmetric": True}),
    (4, 100, 48, HALF, {}),
    (5, 70, 32, HALF, {"symmetric": True, "input_scale": False}),
    (6, 45, 6, BFLOAT, {}),
    (7, 45, 7, HALF, {}),
    (8, 141, 128, HALF, {}),
]
EVERY_SCHEME = [
    pytest.param(bits, 203, group_size, dtype, {}, marks=pytest.mark.slow)
    for bits in range(1, 9)
    for group_size, dtype in zip((1, 2, 12, 16, 24, 32, 96, 128, 203), [HALF, BFLOAT] * 5, strict=False)
]


def inputs(device, *shape, dtype=HALF):
    return torch.randn(shape).to(device, dtype)


@pytest.mark.parametrize(("bits", "in_", "group_size", "dtype", "options"), SCHEMES + EVERY_SCHEME)
def test_each_kernel_reads_each_scheme(device, launches, bits, in_, group_size, dtype, options):
    w, dense = layer(device, 7, in_, bits, group_size, gain=0.75, **options)
    bias = inputs(device, 7, dtype=dtype)
    for rows in (1, 5):
        x = inputs(device, rows, in_, dtype=dtype)
        assert_close(ops.linear(x, w, bias, False), x, dense, bias)
    torch.testing.assert_close(ops.dequantize(w, torch.float32).cpu().double(), dense, rtol=1e-6, atol=0)
    assert launches[:2] == ["gemv", "dot"] and launches[-1] == "dense"


@pytest.mark.parametrize(
    ("rows", "dtype", "kernels"),
    [
        (4, torch.float32, ["gemv"]),
        (5, torch.float32, ["dense"]),
        (17, HALF, ["dot"]),
        (70, BFLOAT, ["dot"]),
        (257, BFLOAT, ["dense"]),
    ],
)
def test_the_number_of_rows_chooses_the_kernel(device, launches, rows, dtype, kernels):
    (w, dense), x = layer(device, 21, 96), inputs(device, 1, rows, 96, dtype=dtype)
    assert_close(ops.linear(x, w, None, False), x, dense)
    assert launches == kernels


def test_long_rows_take_several_steps_and_parts(device, launches):
    (w, dense), bias = layer(device, 5, 1100), inputs(device, 5)
    for rows in (2, 6):
        x = inputs(device, rows, 1100)
        assert_close(ops.linear(x, w, bias, False), x, dense, bias)
    assert launches == ["gemv", "dot", "finish"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_float_zero_points_are_read(device, launches, dtype):
    weight = replace(random_weight(7, 96, 4, 32), zero_point=(10 * torch.randn(7, 3)).to(dtype))
    codes = torch.stack([weight.qweight >> 4 * i & 15 for i in range(8)], -1).view(7, 3, 32).double()
    dense = ((codes - weight.zero_point[..., None]) * weight.scale[..., None]).flatten(1) * weight.input_scale
    for x in (inputs(device, 1, 96), inputs(device, 5, 96)):
        assert_close(ops.linear(x, ops.to_resident(weight.to(device)), None, False), x, dense)


@pytest.mark.parametrize(("dtype", "size"), [(BFLOAT, 1e-10), (BFLOAT, 1e15), (HALF, 6e4)])
def test_very_small_and_large_inputs_keep_their_precision(device, launches, dtype, size):
    w, dense = layer(device, 7, 96, gain=2**-8)
    for rows in (1, 5):
        x = (size * torch.rand(rows, 96)).to(device, dtype)  # in fp16, the input scale takes some past its range
        assert_close(ops.linear(x, w, None, False), x, dense)


def test_a_nan_stays_in_its_row(device, launches):
    w, _ = layer(device, 7, 96)
    for rows in (2, 5):
        x = inputs(device, rows, 96)
        x[1, 0] = torch.nan
        y = ops.linear(x, w, None, False)
        assert y[1].isnan().all() and y.isnan().sum() == 7


def test_any_shape_stride_and_alignment_is_taken(device, launches):
    w, dense = layer(device, 8, 96, group_size=32)
    w = w._replace(qweight=w.qweight[1:], scale=w.scale[1:], zero_point=w.zero_point[1:], out_features=7)
    for x in (inputs(device, 97)[1:], inputs(device, 96, 2).T, inputs(device, 2, 0, 96)):
        assert_close(ops.linear(x, w, None, False), x, dense[1:])


def test_a_large_weight_is_multiplied_in_slabs_both_ways(device, launches, monkeypatch):
    monkeypatch.setattr(gpu, "SLAB_ELEMENTS", 8 * 96)
    (w, dense), x = layer(device, 21, 96, gain=0.5), inputs(device, 6, 96, dtype=torch.float32).requires_grad_()
    bias, grad = inputs(device, 21, dtype=x.dtype).requires_grad_(), inputs(device, 6, 21, dtype=x.dtype)
    y = ops.linear(x, w, bias, False)
    y.backward(grad)
    assert_close(y, x, dense, bias)
    assert_close(x.grad, grad, dense.T)
    torch.testing.assert_close(bias.grad, grad.sum(0))
    assert launches == ["dense"] * 6


def test_rows_are_looked_up(device, launches):
    (w, dense), index = layer(device, 30, 600, bits=6), torch.tensor([[29, 0, 7, 7, 3], [1, 2, 3, 4, 29]])
    found = ops.rows(w, index.to(device, torch.int32))
    torch.testing.assert_close(found.cpu().double(), dense[index], rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("rows", "in_", "kernels"),
    [(2, 96, ["gemv"]), (5, 96, ["dot"]), pytest.param(5, 1024, ["dot", "finish"], marks=pytest.mark.slow)],
)
def test_layers_that_share_an_input_take_one_launch(device, launches, rows, in_, kernels):
    weights, dense = zip(layer(device, 9, in_), layer(device, 3, in_, 8, 32, gain=2.0, symmetric=True), strict=True)
    x, biases = inputs(device, rows, in_), (None, inputs(device, 3))
    for y, *each in zip(ops.linear_many(x, weights, biases, False), dense, biases, strict=True):
        assert_close(y, x, *each)
    assert launches == kernels


@pytest.mark.parametrize(("name", "module"), [("silu", torch.nn.SiLU()), ("gelu_tanh", torch.nn.GELU("tanh"))])
@pytest.mark.parametrize(("rows", "kernels"), [(1, ["gemv"]), (5, ["dot", "finish"]), (257, ["dense", "dense"])])
def test_a_gated_pair_gives_one_result(device, launches, name, module, rows, kernels):
    (gate, gate_dense), (up, up_dense) = layer(device, 7, 64), layer(device, 7, 64, bits=2)
    x, bias = inputs(device, rows, 64) / 4, inputs(device, 7)
    exact = x.cpu().double()
    expected = module(exact @ gate_dense.T + bias.cpu()) * (exact @ up_dense.T)
    found = ops.gated_linear(x, gate, up, bias, None, name, False)
    torch.testing.assert_close(found.cpu().double(), expected, rtol=4e-3, atol=4e-3)
    assert launches == kernels


def test_shared_inputs_give_gradients(device, launches):
    (first, first_dense), (second, second_dense) = layer(device, 7, 96), layer(device, 7, 96)
    x, grad = inputs(device, 2, 96, dtype=torch.float32).requires_grad_(), inputs(device, 2, 7, dtype=torch.float32)
    sum(ops.linear_many(x, [first, second], [None, None], False)).backward(grad)
    assert_close(x.grad, grad, (first_dense + second_dense).T)


@pytest.mark.parametrize(
    ("experts", "index", "kernel"),
    [(4, [3, 0, 4, -1, 3], "gemv"), (4, [3, 1, 4, -1, 0] + [1] * 20, "dot"), (4, [-1] * 20 + [2], "dot")],
)
def test_each_row_meets_its_own_expert(device, launches, experts, index, kernel):
    (w, dense), x = layer(device, experts * 8, 96, input_scale=False), inputs(device, len(index), 96)
    y = with_input_scales(gpu.expert_linear, x, w, torch.tensor(index, device=device), 8)
    for row, expert in enumerate(index):
        assert_close(y[row], x[row], dense.view(experts, 8, 96)[expert % experts] * (0 <= expert < experts))
    assert launches == [kernel]


def test_the_ops_compile_whole(device, launches):
    weights, dense = zip(layer(device, 7, 96), layer(device, 7, 96), strict=True)

    def run(x):
        shared = ops.linear_many(x, weights, [None, None], False)
        return *shared, ops.gated_linear(x, *weights, None, None, "silu", False), ops.linear(x, weights[0], None, False)

    x = inputs(device, 1, 96)
    found = torch.compile(run, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")(x)
    assert launches == ["gemv"] * 3
    assert_close(found[1], x, dense[1])
    torch.testing.assert_close(found, run(x), rtol=0, atol=0)


def test_autocast_gives_its_dtype(device, launches):
    (w, dense), x = layer(device, 7, 96), inputs(device, 1, 96, dtype=torch.float32)
    with torch.autocast(device, HALF):
        found = [ops.linear(x, w, None, False), *ops.linear_many(x, [w], [None], False)]
    for y in found:
        assert_close(y, x.half(), dense)


def test_offsets_past_2_to_the_31_are_right(device, launches):
    """The last expert of 2^32 words. On the CPU, the pages before it are never touched."""
    (w, dense), x, count = layer(device, 8, 1024, bits=8, input_scale=False), inputs(device, 1, 1024), 2**24
    try:
        tensors = [each.new_empty((count, *each.shape[1:])) for each in w.tensors().values()]
    except RuntimeError:
        pytest.skip("needs 18 GB of address space")
    for large, small in zip(tensors, w.tensors().values(), strict=True):
        large[-8:] = small
    w = w._replace(qweight=tensors[0], scale=tensors[1], zero_point=tensors[2], out_features=count)
    assert_close(with_input_scales(gpu.expert_linear, x, w, torch.tensor([count // 8 - 1], device=device), 8), x, dense)
    found = ops.rows(w, torch.tensor([count - 1], device=device))
    torch.testing.assert_close(found.cpu().double(), dense[-1:], rtol=1e-6, atol=0)
    last = gpu._fill(x.new_empty((8, 1024), dtype=torch.float32), w, count - 8)
    torch.testing.assert_close(last.cpu().double(), dense, rtol=1e-6, atol=0)


def test_tensors_that_do_not_fit_their_sizes_are_refused(device):
    w, x = layer(device, 7, 96)[0], inputs(device, 1, 96)
    for wrong in ({"qweight": w.qweight[:, :-1]}, {"scale": w.scale[:, :1, :1]}, {"input_scale": w.input_scale[1:]}):
        with pytest.raises(ValueError, match=f"{next(iter(wrong))} is"):
            ops.linear(x, w._replace(**wrong), None, False)
    with pytest.raises(ValueError, match="bias is"):
        ops.linear(x, w, inputs(device, 6), False)
    with pytest.raises(ValueError, match="experts of 5 outputs"):
        expert_linear(x, w, torch.zeros(1, dtype=torch.int64, device=device), 5, False)


def test_scales_that_rows_share_take_the_plain_path(device, caplog):
    weight = random_weight(8, 32, 4, 1)
    weight = replace(weight, scale=weight.scale[:2], zero_point=weight.zero_point[:2])
    x = inputs(device, 1, 32)
    assert_close(ops.linear(x, to_stream(weight.to(device)), None, False), x, weight.dequantize().double())
    assert "using plain torch" in caplog.text


def test_splits_fill_the_device_once():
    form = variants.Form(4096, 4, 64, HALF, torch.uint8, True, False)
    variant = variants.dot(BFLOAT, (form,), 16, variants.Card(132))
    assert [variants.splits(variant, (height,), 16, 132) for height in (1024, 4096, 14336)] == [8, 6, 1]
