"""What no interpreter can show: real sizes, streams, graphs and moves. Run with `pytest -m gpu`."""

import pytest
import torch
from accelerate import dispatch_model
from support.models import IDS, load, quantize, relative_error, run_python
from support.on_gpu import assert_close, layer

from hf_quant_plugin import QuantConfig, report
from hf_quant_plugin.kernels import ops, reference
from hf_quant_plugin.kernels.stacks import with_input_scales
from hf_quant_plugin.kernels.triton import backend as gpu
from hf_quant_plugin.methods import METHODS
from hf_quant_plugin.methods.rtn import rtn

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"], indirect=True)]
ROWS = (1, 4, 16, 64, 300)


def inputs(*shape, device="cuda"):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits.cpu()


@pytest.mark.parametrize(
    ("out", "in_", "bits"), [(14336, 4096, 4), (4096, 14336, 4), *((1024, 4096, bits) for bits in range(1, 9))]
)
def test_real_shapes_match_the_oracle_and_repeat_exactly(launches, out, in_, bits):
    w, dense = layer("cuda", out, in_, bits)
    for rows in ROWS:
        x = inputs(rows, in_)
        y = ops.linear(x, w, None, False)
        assert_close(y, x, dense)
        assert torch.equal(y, ops.linear(x, w, None, False))


@pytest.mark.parametrize("rows", [8, 600, 9000])
def test_many_experts_match_plain_torch(launches, rows):
    w, x = layer("cuda", 160 * 64, 1024, input_scale=False)[0], inputs(rows, 1024)
    index = torch.randint(160, (rows,), device="cuda")
    assert (
        relative_error(with_input_scales(gpu.expert_linear, x, w, index, 64), reference.expert_linear(x, w, index, 64))
        < 1e-2
    )


def every_op(x, w, index):
    return (
        ops.linear(x, w, None, False),
        *ops.linear_many(x, [w, w], [None, None], False),
        ops.gated_linear(x, w, w, None, None, "silu", False),
        with_input_scales(gpu.expert_linear, x, w, index % 4, 64),
        ops.rows(w, index),
        torch.ops.hf_quant_plugin.input_grad(x[:, :256], *w.op_arguments()),
    )


@pytest.mark.parametrize("rows", ROWS)
def test_every_op_runs_with_no_sync_and_replays_from_a_graph(launches, rows):
    w, x, index = layer("cuda", 256, 2048)[0], inputs(rows, 2048), torch.randint(256, (rows,), device="cuda")
    every_op(x, w, index)
    torch.cuda.set_sync_debug_mode("error")
    try:
        every_op(x, w, index)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # on a stream of its own: a launch on any other would not be recorded
        found = every_op(x, w, index)
    x.normal_()
    index.random_(256)
    graph.replay()
    torch.testing.assert_close(found, every_op(x, w, index), rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_layer_runs_on_its_own_device(launches):
    w, dense = layer("cuda:1", 64, 256)
    for rows in ROWS:
        x = inputs(rows, 256, device="cuda:1")
        assert_close(ops.linear(x, w, None, False), x, dense)
    assert torch.cuda.current_device() == 0


def test_an_input_on_another_device_is_named(device):
    with pytest.raises(RuntimeError, match="input is on the CPU, and this layer is on GPU 0"):
        ops.linear(torch.randn(1, 64), layer("cuda", 8, 64)[0], None, False)


def test_an_index_outside_the_table_is_an_error(device, tiny):
    script = (  # in its own process, since a failed assertion ends the CUDA context
        "import os, sys, torch, transformers, hf_quant_plugin as q\n"
        "config = q.QuantConfig(embedding_bits=8)\n"
        "model = transformers.AutoModel.from_pretrained(sys.argv[1], quantization_config=config).cuda()\n"
        "try: model.embed_tokens(torch.tensor([123]).cuda()).cpu()\n"
        "except RuntimeError: print('refused', flush=True); os._exit(0)"
    )
    assert "refused" in run_python("-c", script, tiny())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_moves_keep_the_results_and_the_saved_bytes(launches, tiny, tmp_path, kind):
    model = quantize(tiny(kind), embedding_bits=6, int8_activations=False)
    expected = logits(model)
    model.save_pretrained(tmp_path / "cpu")
    assert relative_error(logits(model.cuda()), expected) < 1e-4
    assert {each.kernel for each in report(model).layers if each.bits} == {"triton"}
    model.save_pretrained(tmp_path / "gpu")
    assert torch.equal(logits(model.cpu()), expected)
    model.save_pretrained(tmp_path / "back")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("cpu", "gpu", "back")}) == 1
    assert relative_error(logits(load(tmp_path / "cpu", device_map="cuda")), expected) < 1e-4


def test_a_model_that_accelerate_moves_later_is_right(launches, tiny):
    model = quantize(tiny(), int8_activations=False)
    expected = logits(model)
    model = dispatch_model(model, {"": 0}, force_hooks=True)
    assert relative_error(logits(model), expected) < 1e-4


def test_weights_bound_for_the_cpu_are_quantized_on_the_gpu(device, tiny, monkeypatch):
    seen = set()
    monkeypatch.setattr(
        "hf_quant_plugin.methods.rtn.rtn", lambda dense, scheme: seen.add(dense.device.type) or rtn(dense, scheme)
    )
    model = quantize(tiny(), method="rtn")
    assert seen == {"cuda"} and all(parameter.is_cpu for parameter in model.parameters())


@pytest.mark.parametrize("method", ["sinq", "hqq", "awq", "gptq", "tuned"])
def test_each_method_runs_on_the_gpu(launches, tiny, method):
    data = {} if not METHODS[method].needs_data else {"calibration": torch.randint(3, 123, (8, 32)).tolist()}
    config = QuantConfig(method=method, bits=8, **data, **({"tuning_steps": 4} if method == "tuned" else {}))
    model = load(tiny(), quantization_config=config, device_map="cuda")
    assert relative_error(logits(model), logits(load(tiny()))) < 0.02


def test_a_calibration_streams_blocks_to_a_card_that_is_nearly_full(launches, tiny, monkeypatch, caplog):
    monkeypatch.setattr("hf_quant_plugin.calibration.limits.free_device_memory", lambda device: 100_000)
    options = {"calibration": "self", "calibration_samples": 4, "calibration_length": 16, "tuning_steps": 4}
    model = load(tiny(), quantization_config=QuantConfig(method="tuned", target_bits=8.0, **options), device_map="auto")
    assert relative_error(logits(model), logits(load(tiny()))) < 0.05 and "does not fit on the GPU" in caplog.text


@pytest.mark.parametrize("batch", [1, 16])
def test_generate_compiles_with_a_static_cache(launches, tiny, batch):
    model = quantize(tiny(), torch.float16).cuda()
    ids = torch.randint(3, 123, (batch, 4), device="cuda")
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    found = model.generate(ids, cache_implementation="static", **options)
    assert hasattr(model, "_compiled_call")
    with torch.no_grad():
        expected = model(found.sequences[:, :-1]).logits[:, 3:]
    assert relative_error(torch.stack(found.logits, 1), expected) < 1e-2
