"""Whole models with trellis codes."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.calibrating import calibrate, same_tensors, unseen_logits, with_outliers
from support.models import IDS, edited_copy, load, logits, quantize, relative_error

from hf_quant_plugin import QuantConfig, export, report
from hf_quant_plugin.formats import exporters
from hf_quant_plugin.kernels import cpu

SAVED = Path(__file__).parents[1] / "saved"
TRELLIS = {"codebook": "trellis", "int8_activations": False}


def packed_layers(model):
    return [layer for layer in report(model).layers if layer.bits]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "granitemoe", "gpt_oss"])
def test_a_model_runs_fused_on_the_kernel_and_reloads_exactly(tiny, tmp_path, kind):
    model = quantize(tiny(kind), embedding_bits=5, **TRELLIS)
    found = logits(model)
    assert {(layer.codebook, layer.kernel[:4]) for layer in packed_layers(model)} == {("trellis", "cpu-")}
    assert kind == "gpt_oss" or any(layer.fusion for layer in packed_layers(model))
    assert relative_error(found, logits(load(tiny(kind)))) < 0.2
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(quantize(tmp_path, int8_activations=False)), found)
    assert relative_error(logits(model.dequantize()), found) < 1e-5


def test_wide_embeddings_are_uniform_and_overrides_mix_codebooks_in_one_group(tiny):
    overrides = {"k_proj": {"codebook": "uniform", "bits": 8}, "down_proj": {"bits": 2}}
    model = calibrate(tiny(), "gptq", overrides=overrides, embedding_bits=6, **TRELLIS)
    schemes = {
        each.name.rpartition(".")[2]: (each.codebook, each.bits, each.group_size) for each in packed_layers(model)
    }
    assert schemes["embed_tokens"] == ("uniform", 6, 64) and schemes["k_proj"] == ("uniform", 8, 64)
    assert schemes["q_proj"] == ("trellis", 4, 96) and schemes["down_proj"] == ("trellis", 2, 100)
    ours, dense = (each.model.layers[0].self_attn for each in (model, load(tiny())))
    assert relative_error(ours.k_proj.weight, dense.k_proj.weight) < 0.05
    assert relative_error(ours.q_proj.weight, dense.q_proj.weight) < 0.2


@pytest.mark.parametrize("kind", ["llama", "granitemoe"])
def test_calibration_beats_rounding_and_resumes(tiny, tmp_path, kind):
    folder = with_outliers(tiny(kind), tmp_path / "dense")
    expected, options = unseen_logits(load(folder)), {"bits": 3, **TRELLIS}
    models = [quantize(folder, **options), calibrate(folder, "gptq", work_dir=tmp_path / "w", **options)]
    models.append(calibrate(folder, "tuned", **options))
    plain, gptq, tuned = (relative_error(unseen_logits(model), expected) for model in models)
    assert gptq < 0.8 * plain and tuned < 0.8 * plain
    assert same_tensors(calibrate(folder, "gptq", work_dir=tmp_path / "w", **options), models[1])


@pytest.mark.parametrize("method", ["sinq", "gptq"])
def test_target_bits_mixes_widths(tiny, tmp_path, method):
    model = calibrate(tiny(intermediate_size=128), method, target_bits=4.4, **TRELLIS)
    assert 4.2 < report(model).bits_per_weight <= 4.4
    assert len({layer.bits for layer in packed_layers(model)}) > 1
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(quantize(tmp_path, int8_activations=False)), logits(model))


@pytest.mark.skipif(transformers.__version__ < "5", reason="loading straight to disk needs transformers 5")
@pytest.mark.parametrize("kind", ["llama", "granitemoe"])
def test_an_offloaded_model_gives_the_same_logits(tiny, tmp_path, kind):
    pytest.importorskip("accelerate")
    model = quantize(tiny(kind), embedding_bits=4, **TRELLIS)
    model.save_pretrained(tmp_path / "saved")
    on_cpu = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    placement = {"device_map": {**dict.fromkeys(on_cpu, "cpu"), "model.layers.1": "disk"}, "offload_folder": tmp_path}
    offloaded = load(tmp_path / "saved", quantization_config=QuantConfig(int8_activations=False), **placement)
    assert offloaded.model.layers[1].self_attn.q_proj.qweight.is_meta
    assert relative_error(logits(offloaded), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 6}, "trellis codebook has at most 5"),
        ({"overrides": {"mlp": {"bits": 8}}}, r"overrides\['mlp'\].*set codebook to 'uniform'"),
        ({"group_size": 128}, "trellis codebook has group_size=-1"),
        ({"method": "hqq"}, "does not work with the trellis codebook"),
        ({"method": "awq", "calibration": "self"}, "does not work with the trellis codebook"),
        ({"export_format": "gptq"}, "'trellis' codebook.*save_pretrained"),
    ],
)
def test_options_that_do_not_fit_are_named(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        quantize(tiny(), **options, **TRELLIS)


@pytest.mark.parametrize("format", exporters())
def test_every_export_is_refused_by_name(tiny, tmp_path, format):
    if format == "onnx":
        pytest.importorskip("onnxruntime")
    with pytest.raises(ValueError, match=r"'trellis' codebook.*save_pretrained"):
        export(quantize(tiny(), **TRELLIS), tmp_path / "out", format)


def test_without_the_c_kernel_a_checkpoint_opens_and_quantizing_says_why_not(tiny, monkeypatch):
    monkeypatch.setattr(cpu, "ISAS", ())
    assert load(SAVED / "trellis")(IDS % 48).logits.isfinite().all()
    with pytest.raises(RuntimeError, match="needs the C kernel"):
        quantize(tiny(), **TRELLIS)


def test_a_saved_checkpoint_opens():
    expected = load_file(SAVED / "trellis.expected.safetensors")
    model = quantize(SAVED / "trellis", int8_activations=False)
    assert {layer.bits for layer in packed_layers(model)} == {1, 2, 3, 4, 5}
    assert relative_error(model(expected["ids"]).logits, expected["logits"]) < 1e-5


@pytest.mark.parametrize("leaf", ["qweight", "scale", "input_scale", "column_scale"])
def test_a_damaged_tensor_is_named(tmp_path, leaf):
    key = f"model.layers.0.mlp.up_proj.{leaf}"
    damages = [lambda t: t.pop(key), lambda t: t.update({key: t[key].double()}), lambda t: t.update({key: t[key][:-1]})]
    for damage in damages + [lambda t: t[key][0].fill_(torch.nan)] * (leaf != "qweight"):
        edited_copy(SAVED / "trellis", tmp_path, tensors=damage)
        with pytest.raises(ValueError, match=key.rpartition(".")[0]):
            load(tmp_path)


def test_a_weight_can_be_rescaled_or_replaced_but_not_written_in_part(tiny):
    layer = quantize(tiny(), **TRELLIS).model.layers[0].mlp.up_proj
    old, new = layer.weight.clone(), torch.randn(100, 96)
    layer.weight.data.mul_(3)
    assert relative_error(layer.weight, 3 * old) < 1e-6
    with pytest.raises(ValueError, match="trellis codes cannot be written alone"):
        layer.weight.data[4] = 0
    assert relative_error(layer.weight, 3 * old) < 1e-6
    layer.weight.data.copy_(new)
    assert relative_error(layer.weight, new) < 0.09
