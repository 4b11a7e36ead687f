"""torch's packed products, on the stand-ins of support/torch_products.py."""

import gc
from dataclasses import replace

import pytest
import torch
from support import torch_products
from support.codebook_weights import codebook_weight, decode_codebook
from support.models import logits, quantize, relative_error
from support.oracle import decode, random_weight, read_codes
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from hf_quant_plugin import report
from hf_quant_plugin.kernels import backends, ops
from hf_quant_plugin.kernels.aten import backend as aten
from hf_quant_plugin.kernels.aten import tables
from hf_quant_plugin.kernels.aten.products import PRODUCTS
from hf_quant_plugin.kernels.experts import expert_linear
from hf_quant_plugin.kernels.resident import Layout, to_stream
from hf_quant_plugin.kernels.triton import loading
from hf_quant_plugin.tensor.packing import unpack_bytes
from hf_quant_plugin.tensor.scheme import Scheme
from hf_quant_plugin.tensor.weight import blank_weight

BFLOAT, HALF = torch.bfloat16, torch.float16


@pytest.fixture(params=torch_products.DEVICES)
def device(request):
    return request.param


@pytest.fixture
def calls(monkeypatch, device):
    return torch_products.install(monkeypatch, device)


def values_of(weight):
    sizes = (weight.in_features, weight.bits, weight.group_size)
    return decode(*sizes, weight.qweight, weight.scale, weight.zero_point, weight.input_scale)


def run(calls, x, w, bias=None, may_round=True):
    """Returns the product, and what it called once its check is over."""
    ops.linear(x, w, bias, may_round)
    calls.clear()
    return ops.linear(x, w, bias, may_round), list(calls)


def assert_close(y, x, dense, bias=0, eps=None):
    expected = x.double() @ dense.T + bias
    assert y.dtype == x.dtype and y.shape == expected.shape
    assert relative_error(y, expected) < (eps or max(torch.finfo(x.dtype).eps, 1e-6))


@pytest.mark.parametrize("dtype", [BFLOAT, HALF, torch.float32])
@pytest.mark.parametrize(
    ("in_", "bits", "group_size", "options"),
    [
        (256, 4, 64, {}),
        (96, 4, 64, {}),  # a short last group
        (192, 4, 32, {"symmetric": True, "input_scale": False}),
        (1024, 4, 1024, {"scale_dtype": torch.float32}),
        (256, 8, 64, {}),
        (48, 8, 16, {"input_scale": False}),
        (128, 8, 128, {}),
        (128, 8, 128, {"symmetric": True}),
    ],
)
def test_each_scheme_matches_numpy_on_a_packed_product(device, calls, caplog, dtype, in_, bits, group_size, options):
    weight = random_weight(32, in_, bits, group_size, **options)
    w, x, bias = ops.to_resident(weight)._replace(gain=0.5), torch.randn(2, 3, in_).to(dtype), torch.randn(32).to(dtype)
    y, made = run(calls, x, w, bias)
    assert_close(y, x, 0.5 * values_of(weight), bias, torch.finfo(BFLOAT).eps if device == "cuda" else None)
    assert made == [("int8" if (bits, group_size) == (8, in_) and device != "cuda" else "int4", 6)]
    assert not caplog.text


@pytest.mark.parametrize("name", ["affine", "q4_0", "q4_1", "q8_0", "q4_k"])
def test_evenly_spaced_codebooks_take_the_packed_product(calls, name):
    weight, x = codebook_weight(name, 16, 256), torch.randn(2, 256).bfloat16()
    y, made = run(calls, x, ops.to_resident(weight))
    assert_close(y, x, decode_codebook(weight))
    assert made == [("int4", 2)]


@pytest.mark.parametrize(("in_", "bits", "group_size"), [(96, 4, 32), (192, 4, 64), (256, 4, 64), (64, 8, 64)])
def test_a_weight_is_held_once_and_comes_back_exactly(calls, in_, bits, group_size):
    weight = random_weight(32, in_, bits, group_size)
    w, dense, index = ops.to_resident(weight), values_of(weight), torch.tensor([31, 0, 9, 9])
    assert sum(each.nbytes for each in w.tensors().values()) == sum(each.nbytes for each in weight.tensors().values())
    assert ops.to_stored(w).equals(weight)
    torch.testing.assert_close(ops.rows(w, index), dense[index].float())
    torch.testing.assert_close(ops.dequantize(w, torch.float32), dense.float())
    x, grad = torch.randn(2, in_).bfloat16().requires_grad_(), torch.randn(2, 32).bfloat16()
    assert_close(torch.autograd.grad(ops.linear(x, w, None, True), x, grad)[0], grad, dense.T)


@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (8, 64)])
def test_each_expert_has_its_own_rows_and_input_scale(calls, bits, group_size):
    weight = random_weight(3 * 32, 64, bits, group_size, input_scale=False)
    input_scale, index, x = torch.rand(3, 64) + 0.5, torch.tensor([2, 0, 2, 1]), torch.randn(4, 64).bfloat16()
    dense = values_of(weight).view(3, 32, 64) * input_scale[:, None]
    w = ops.to_resident(replace(weight, input_scale=input_scale))
    for _ in range(2):
        calls.clear()
        y = expert_linear(x, w, index, 32, True)
        assert relative_error(y, torch.einsum("ni,noi->no", x.double(), dense[index])) < 1e-2
    assert [rows for _, rows in calls] == [1, 1, 2]


def test_large_inputs_and_input_scales_do_not_overflow_fp16(calls):
    weight = random_weight(32, 64, 8, 32)
    weight = replace(weight, scale=weight.scale.float() / 4096, input_scale=weight.input_scale * 50)
    x = (torch.rand(1, 64) * 60000).half()
    assert_close(ops.linear(x, ops.to_resident(weight), None, True), x, values_of(weight), eps=1e-2)


def test_the_tables_follow_the_weight_and_go_with_it(calls):
    weight, x = random_weight(8, 64, 4, 32), torch.randn(1, 64).bfloat16()
    w = ops.to_resident(weight)
    ops.linear(x, w, None, True)
    first = tables.cached_tables(w, BFLOAT)
    ops.linear(x, w, None, True)
    assert first and tables.cached_tables(w, BFLOAT) is first
    weight.scale.mul_(2)
    assert_close(ops.linear(x, w, None, True), x, values_of(weight))
    weight = replace(weight, input_scale=weight.input_scale.flip(0))
    w = ops.to_resident(weight)
    assert_close(ops.linear(x, w, None, True), x, values_of(weight))
    assert_close(ops.linear(x, w._replace(gain=3.0), None, True), x, 3 * values_of(weight))
    del w, weight
    gc.collect()
    assert not tables._cache


@pytest.mark.parametrize("fault", ["wrong", "missing"])
def test_a_product_that_fails_its_check_is_named_once_and_not_used(calls, monkeypatch, caplog, fault):
    def spoil(product):
        def spoilt(x, codes, *rest):
            if fault == "missing":
                raise NotImplementedError("Could not run it on this device")
            return product(x, codes.flip(1).contiguous(), *rest)

        return spoilt

    for name in ("_weight_int4pack_mm", "_weight_int4pack_mm_with_scales_and_zeros"):
        monkeypatch.setattr(torch, name, spoil(getattr(torch, name)))
    weight, x = random_weight(8, 256, 4, 64), torch.randn(1, 256).bfloat16()
    w = ops.to_resident(weight)
    y, made = run(calls, x, w)
    assert_close(y, x, values_of(weight))
    reason = "differ from plain torch" if fault == "wrong" else "Could not run it"
    assert w.layout is Layout.STREAM and not made and caplog.text.count(reason) == 1
    assert reason in backends.kernel_name("cpu", w)


def test_an_older_card_never_meets_the_kernel_that_would_end_its_context(monkeypatch, caplog):
    calls = torch_products.install(monkeypatch, "cuda", capability=(7, 5))
    for bits in (4, 8):
        weight, x = random_weight(32, 64, bits, 64), torch.randn(1, 64).half()
        assert_close(ops.linear(x, ops.to_resident(weight), None, True), x, values_of(weight))
    assert {name for name, _ in calls} == {"int8"} and "not built for this GPU" in caplog.text


def test_cuda_rounds_inputs_to_bf16_only_where_it_may(monkeypatch, caplog):
    calls, weight, x = torch_products.install(monkeypatch, "cuda"), random_weight(8, 64, 4, 32), torch.randn(1, 64)
    y, made = run(calls, x, ops.to_resident(weight), may_round=False)
    assert_close(y, x, values_of(weight))
    assert not made and "would round" in caplog.text


def test_a_long_prompt_is_dequantized_without_a_warning(monkeypatch, caplog):
    calls, weight = torch_products.install(monkeypatch, "mps"), random_weight(8, 64, 4, 32)
    x = torch.randn(100, 64).half()
    y, made = run(calls, x, ops.to_resident(weight))
    assert_close(y, x, values_of(weight))
    assert not made and not caplog.text


def test_codes_that_were_moved_to_another_device_are_repacked(monkeypatch, caplog):
    weight, x = random_weight(8, 64, 4, 32), torch.randn(1, 64)
    with monkeypatch.context() as patch:
        torch_products.install(patch, "cuda")
        w = ops.to_resident(weight)
    assert w.layout is Layout.FRAGMENTS
    assert_close(ops.linear(x, w, None, False), x, values_of(weight))
    assert "moved without .to()" in caplog.text


@pytest.mark.parametrize("kind", ["llama", "granitemoe"])
def test_a_model_runs_reports_and_saves_the_same_bytes(monkeypatch, tiny, tmp_path, device, kind):
    folder = tiny(kind, intermediate_size=64, vocab_size=128, tie_word_embeddings=True)
    on_cpu = quantize(folder, BFLOAT, embedding_bits=8)
    on_cpu.save_pretrained(tmp_path / "cpu")
    expected = logits(on_cpu.dequantize().float())
    torch_products.install(monkeypatch, device)
    model = quantize(folder, BFLOAT, embedding_bits=8)
    assert relative_error(logits(model), expected) < 0.02
    assert {layer.kernel for layer in report(model).layers if layer.bits} <= {"torch-int4", "torch-int8"}
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "device")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("cpu", "device")}) == 1


@pytest.mark.parametrize("product", [each for device in ("mps", "xpu") for each in PRODUCTS[device]])
def test_torchs_own_rules_for_shapes_accept_each_call(product):
    w = aten.with_layout(to_stream(random_weight(32, 128, 8, 128)), product.layout)
    made = product.make_tables(w, HALF)
    with FakeTensorMode() as mode:
        fakes = tables.Tables(*(each if each is None else mode.from_tensor(each) for each in made))
        y = product.multiply(torch.empty(3, 128, dtype=HALF), mode.from_tensor(w.qweight), fakes)
    assert y.shape == (3, 32) and y.dtype == HALF


def test_without_triton_a_gpu_gets_torchs_products_and_the_remedy(monkeypatch, caplog):
    monkeypatch.setattr(loading, "find_spec", lambda name: None)
    monkeypatch.setattr(loading, "start_triton", loading.start_triton.__wrapped__)
    with FakeTensorMode():
        codes = torch.empty(8, 8, dtype=torch.int32, device="cuda")
        weight = replace(blank_weight(8, 64, Scheme(4, 64), False), qweight=codes)
        assert backends.backend_for(weight) is aten.CUDA
    assert "Triton is not installed" in caplog.text and "pip install triton" in caplog.text


class CountingLaunches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("scheme", "most"), [(Scheme(4, 64), 45), (Scheme(3, 64), 90), (Scheme(4, 64, True, "nf4"), 45)]
)
def test_plain_torch_takes_a_few_steps_for_a_large_layer_on_a_gpu(scheme, most):
    w = to_stream(blank_weight(14336, 4096, scheme, True))
    x = torch.empty(1, 4096, dtype=BFLOAT, device="meta")
    with CountingLaunches() as launches, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())  # which knows no meta device
        backends.reference.linear(x, w, None)
    assert launches.count <= most


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_codes_are_unpacked_by_bytes_as_numpy_reads_them(bits):
    weight = random_weight(5, 70, bits, 70)
    assert (unpack_bytes(weight.qweight, bits, 70).numpy() == read_codes(weight.qweight, bits, 70)).all()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("bits", "group_size"), [(4, 64), (8, 64), (8, 4096)])
@pytest.mark.parametrize("rows", [1, 8, 600])
def test_the_real_products_match_numpy(bits, group_size, rows, caplog):
    real = torch.accelerator.current_accelerator()
    backend, weight = getattr(aten, real.type.upper()), random_weight(1024, 4096, bits, group_size)
    w, x = backend.to_resident(weight.to(real)), torch.randn(rows, 4096).bfloat16()
    assert_close(backend.linear(x.to(real), w, None, True).cpu(), x, values_of(weight))
    assert ops.to_stored(w).equals(weight) and not caplog.text
