"""What a calibration does on a GPU, shown on the CPU and on the meta device."""

import pytest
import torch
from support import meta_gpu
from support.calibrating import SAMPLES, calibrate, same_tensors, unseen_logits
from support.models import load, relative_error
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_quant_plugin import QuantConfig, quantize
from hf_quant_plugin.calibration import limits, run, streaming
from hf_quant_plugin.calibration.drivers import tuned
from hf_quant_plugin.calibration.limits import Limits
from hf_quant_plugin.calibration.replay import Arguments

GB = 10**9
SMALL_CARD = Limits(model_bytes=0, recomputes=True)


@pytest.fixture
def limit(monkeypatch):
    return lambda chosen: monkeypatch.setattr(run, "choose_limits", lambda *_: chosen)


@pytest.mark.parametrize("kind", ["llama", "granitemoe", "t5"])
def test_streaming_and_recomputing_measure_the_same_gradients(tiny, limit, monkeypatch, caplog, kind):
    impacts, measure = [], tuned.measure_impacts
    monkeypatch.setattr(tuned, "measure_impacts", lambda *given: impacts.append(measure(*given)) or impacts[-1])
    expected = calibrate(tiny(kind), "tuned", bits=2, calibration=SAMPLES[:4])
    limit(SMALL_CARD)
    found = calibrate(tiny(kind), "tuned", bits=2, calibration=SAMPLES[:4])
    assert impacts[0].keys() == impacts[1].keys()
    for name, impact in impacts[0].items():
        assert relative_error(impacts[1][name].by_output, impact.by_output) < 1e-4
    assert relative_error(unseen_logits(found), unseen_logits(expected)) < 1e-3
    assert caplog.text.count("does not fit on the GPU") == 1
    assert all(each.resident().is_tiled for each in found.modules() if hasattr(each, "resident"))


def test_streaming_writes_the_same_samples_and_chooses_the_same_bits(tiny, limit):
    options = {"calibration": "self", "calibration_samples": 4, "calibration_length": 12, "target_bits": 4.0}
    expected = calibrate(tiny(), "gptq", **options)
    limit(SMALL_CARD)
    assert same_tensors(calibrate(tiny(), "gptq", **options), expected)


def test_gradients_pass_through_what_a_recomputed_block_writes():
    weight = torch.tensor(3.0, requires_grad=True)

    def first(arguments):
        x, shared = arguments.args
        shared["keys"] = x.clone() * weight
        return x.add_(weight).view(-1), x

    def loss(call):
        shared = {}
        y, _ = call(first, Arguments((torch.tensor([2.0]), shared), {}))
        return call(lambda given: given.args[0] * given.args[1]["keys"], Arguments((y.mul_(2), shared), {}))

    loss(streaming._call_recomputing).backward()
    assert weight.grad == 2 * 2 * (2 + 2 * 3)  # of 2 (x + w) x w


def test_batches_caches_and_the_store_follow_free_memory(monkeypatch):
    model = meta_gpu.weightless_llama(meta_gpu.LLAMA_8B, 32)
    monkeypatch.setattr(limits, "free_host_memory", lambda: 64 * GB)
    found = []
    for free in (4, 12, 80):
        monkeypatch.setattr(limits, "free_device_memory", lambda _, free=free: free * GB)
        found.append(limits.choose_limits(model, meta_gpu.META))
    assert [each.batch_tokens for each in found] == [256, 1024, 4096]
    assert {each.stored_bytes for each in found} == {32 * GB}
    assert limits.choose_limits(model, torch.device("cpu")) == Limits()


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")]
)
def test_a_containers_limit_counts_as_the_hosts_memory(tmp_path, monkeypatch, line, file):
    (tmp_path / "own").write_text(f"3:cpu:/other\n{line}\n")
    (tmp_path / file).parent.mkdir()
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    (tmp_path / file).write_text("max\n")
    assert limits.free_host_memory() > 1000
    (tmp_path / file).write_text("1000\n")
    assert limits.free_host_memory() <= 1000


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"method": "tuned", "tuning_steps": 1, "calibration": torch.ones(2, 512, dtype=torch.long)},
        {"method": "sinq", "target_bits": 4.0, "calibration": "self", "calibration_samples": 8},
    ],
    ids=["tuned", "target_bits"],
)
def test_a_deep_model_is_calibrated_on_a_card_that_would_not_hold_it(options):
    """Its activations alone exceed the card. benchmarks/gpu_memory.py counts Llama-3's shapes."""
    sizes = {"vocab_size": 1000, "hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    card, model = 300_000_000, meta_gpu.weightless_llama(sizes, blocks=8)
    peak, batch_sizes = meta_gpu.calibration_peak(model, card, **options)
    assert peak < card and batch_sizes == [4] * 2 * ("target_bits" in options)


def flash_attention(module, query, key, value, mask, **options):
    """Like the real one, it takes no 4-D mask, and has only 16-bit floats."""
    if query.dtype == torch.float32:
        query, key, value = query.bfloat16(), key.bfloat16(), value.bfloat16()
    return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, None, **options)


def with_flash_attention(folder, monkeypatch, function):
    model = load(folder, dtype=torch.bfloat16)
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flash_attention_2", function)
    model.config._attn_implementation = "flash_attention_2"
    return model


@pytest.mark.parametrize("method", ["awq", "tuned"])
def test_flash_attention_steps_aside_for_a_calibration(tiny, monkeypatch, method):
    config = QuantConfig(method=method, calibration=SAMPLES[:4], **({"tuning_steps": 2} if method == "tuned" else {}))
    model = quantize(with_flash_attention(tiny(), monkeypatch, flash_attention), config)
    assert same_tensors(model, load(tiny(), dtype=torch.bfloat16, quantization_config=config))
    assert model.config._attn_implementation == "flash_attention_2"


def test_the_survey_finds_shared_inputs_where_attention_needs_a_gpu(tiny, monkeypatch):
    model = quantize(with_flash_attention(tiny(), monkeypatch, lambda *_, **__: 1 / 0), QuantConfig())
    assert model.model.layers[0].self_attn._fusion.sharing_input == ("q_proj", "k_proj", "v_proj")


def test_a_class_for_flash_attention_is_refused_before_any_work(tiny, monkeypatch):
    model = with_flash_attention(tiny(), monkeypatch, flash_attention)
    attention = model.model.layers[0].self_attn
    attention.__class__ = type("LlamaFlashAttention2", (type(attention),), {})
    monkeypatch.setattr(type(model.model), "_can_set_attn_implementation", lambda _: False)  # as of old code
    with pytest.raises(ValueError, match='attn_implementation="eager"'):
        quantize(model, QuantConfig(calibration=SAMPLES))
