import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from support.oracle import assert_product, decode, problems, random_weight

from hf_quant_plugin.kernels import cpu
from hf_quant_plugin.kernels.cpu import backend
from hf_quant_plugin.kernels.cpu.tiles import from_tiles, to_tiles
from hf_quant_plugin.tensor.packing import pack

each_isa = pytest.mark.parametrize("isa", range(len(cpu.ISAS)), ids=cpu.ISAS)


def test_the_kernel_was_built():
    assert cpu.UNAVAILABLE is None and cpu.ISAS[-1] == "portable"


@each_isa
@settings(max_examples=400)
@given(problems())
def test_products_match_numpy(isa, problem):
    x, weight, bias, int8 = problem
    with patch.object(cpu, "isa", isa):
        y = backend.linear(x, to_tiles(weight)._replace(gain=0.5), bias, int8)
    assert_product(y, x, weight, bias, int8, gain=0.5)


@each_isa
@given(problems())
def test_tiles_hold_the_same_weight(isa, problem):
    weight = problem[1]
    tiled, index = to_tiles(weight), torch.randint(weight.out_features, (7,))
    assert from_tiles(tiled).equals(weight)
    with patch.object(cpu, "isa", isa):
        rows = backend.rows(tiled, index)
    assert torch.equal(rows, weight.dequantize()[index])
    expected = decode(weight.in_features, weight.bits, weight.group_size, **weight.tensors())
    torch.testing.assert_close(rows, expected[index].float())


@each_isa
@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("group_size", [64, 67, 256])
def test_the_largest_products_do_not_overflow(isa, bits, group_size):
    codes = torch.tensor([0, 2**bits - 1], dtype=torch.uint8).repeat(8)[:, None].expand(16, 256)
    weight = replace(
        random_weight(16, 256, bits, group_size, input_scale=False), qweight=pack(codes.contiguous(), bits)
    )
    for rows in (2, 8):
        x = torch.tensor([1.0, -1.0]).repeat(rows // 2)[:, None].expand(rows, 256)
        with patch.object(cpu, "isa", isa):
            assert_product(backend.linear(x, to_tiles(weight), None, True), x, weight, int8=True)


@each_isa
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_input_spoils_its_own_row_only(isa, dtype, bad):
    x = torch.randn(5, 128).to(dtype)
    x[1, 70], x[2] = bad, 0
    with patch.object(cpu, "isa", isa):
        y = backend.linear(x, to_tiles(random_weight(24, 128, 4, 64)), None, True)
    assert not y[1].isfinite().any() and y[[0, 3, 4]].isfinite().all() and not y[2].any()


@each_isa
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_outputs_round_as_torch_rounds(isa, dtype):
    weight = to_tiles(random_weight(512, 8, 8, 8, scale_dtype=torch.float32))
    x = torch.randn(8, 8).to(dtype)
    with patch.object(cpu, "isa", isa):
        for gain in (1e-7, 1e-4, 1.0, 3e4):  # subnormals and overflow too
            w = weight._replace(gain=gain)
            assert torch.equal(backend.linear(x, w, None, True), backend.linear(x.float(), w, None, True).to(dtype))


def test_python_threads_share_a_weight():
    weight = to_tiles(random_weight(256, 512, 4, 64))
    inputs = [torch.randn(1 + i % 9, 512) for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: backend.linear(x, weight, None, True), inputs))
    assert all(torch.equal(y, backend.linear(x, weight, None, True)) for x, y in zip(inputs, found, strict=True))


def test_python_runs_while_the_kernel_does():
    weight, x = to_tiles(random_weight(2048, 2048, 4, 64)), torch.randn(2048, 2048)
    y = torch.full((2048, 2048), torch.nan)
    view = y.numpy()
    worker = threading.Thread(target=cpu._C.linear, args=(0, 1, weight, x, None, y, 2048, 0, True))
    worker.start()
    half_done = False
    while worker.is_alive() and not half_done:  # this loop can see a half-written y only without the GIL
        half_done = view[0, 0] == view[0, 0] and view[-1, -1] != view[-1, -1]
    worker.join()
    assert half_done


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads through /proc")
def test_the_kernel_starts_no_threads_of_its_own():
    weight, x = random_weight(512, 512, 4, 64), torch.randn(64, 512)
    torch.randn(1 << 22).exp()  # starts torch's pool
    before = set(Path("/proc/self/task").iterdir())
    backend.linear(x, to_tiles(weight), None, True)
    assert set(Path("/proc/self/task").iterdir()) <= before


def test_the_result_does_not_depend_on_the_thread_count():
    weight, x = to_tiles(random_weight(300, 512, 4, 64)), torch.randn(9, 512)
    results = [torch.empty(9, 300) for _ in range(3)]
    for threads, y in zip((1, 2, 7), results, strict=True):
        cpu._C.linear(0, threads, weight, x, None, y, 9, 0, True)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("name", ["qweight", "scale", "zero_point", "input_scale", "x", "bias", "y"])
@pytest.mark.parametrize("spoil", [lambda t: t[:-1], lambda t: t.to("meta"), lambda t: t[:1].expand_as(t)])
def test_the_c_code_refuses_a_tensor_that_does_not_fit(name, spoil):
    weight = to_tiles(random_weight(24, 128, 4, 64))
    tensors = {**weight.tensors(), "x": torch.randn(3, 128), "bias": torch.randn(24), "y": torch.empty(3, 24)}
    tensors[name] = spoil(tensors[name])
    weight = weight._replace(**{key: tensors.pop(key) for key in weight.tensors()})
    with pytest.raises(ValueError, match=f"^{name} "):
        cpu._C.linear(0, 1, weight, *tensors.values(), 3, 0, True)


@pytest.mark.parametrize("name", ["out_features", "in_features", "bits", "group_size"])
@pytest.mark.parametrize("value", [0, -1, 2**40])
def test_the_c_code_refuses_a_size_out_of_range(name, value):
    weight = to_tiles(random_weight(24, 128, 4, 64))._replace(**{name: value})
    with pytest.raises(ValueError, match=f"^{name} is {value}"):
        cpu._C.rows(0, 1, weight, torch.tensor([0]), torch.empty(1, 128), 1)


@pytest.mark.parametrize("index", [-1, 21])
def test_the_c_code_refuses_a_row_outside_the_weight(index):
    with pytest.raises(RuntimeError, match="index out of range"):
        backend.rows(to_tiles(random_weight(21, 64, 4, 64)), torch.tensor([0, index]))
