"""Fold sites, and saved search results."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.calibrating import calibrate, same_tensors, unseen_logits, with_outliers
from support.models import edited_copy, load, quantize, read_config, relative_error

from hf_quant_plugin import report
from hf_quant_plugin.calibration import awq_results

ATTENTION = {"self_attn.q_proj": "input_layernorm", "self_attn.o_proj": "self_attn.v_proj"}
GATED = {"mlp.down_proj": "mlp.up_proj"}
SITES = {
    "llama": ATTENTION | GATED | {"mlp.gate_proj": "post_attention_layernorm"},  # grouped heads, biases
    "gemma3_text": ATTENTION | GATED | {"mlp.gate_proj": "pre_feedforward_layernorm"},  # 1 + w, post-norms
    "gpt2": {"attn.c_attn": "ln_1", "attn.c_proj": "attn.c_attn", "mlp.c_fc": "ln_2"},  # fused, Conv1D
    "falcon": {
        "self_attention.query_key_value": "input_layernorm",
        "self_attention.dense": "self_attention.query_key_value",
    },
    "bert": {"attention.output.dense": "attention.self.value"},  # its norms also feed the residual
}


@pytest.mark.parametrize("kind", SITES)
def test_the_sites_found_are_the_right_ones_and_change_no_output(tiny, tmp_path, kind, monkeypatch):
    def uneven(layers, hessian, shared):
        return shared(torch.linspace(0.5, 3, len(hessian)))

    monkeypatch.setattr("hf_quant_plugin.calibration.awq.search_scale", uneven)
    model = calibrate(tiny(kind), "awq", scale_only=True, work_dir=tmp_path)
    scalings = awq_results.read(tmp_path / "awq_results.safetensors").scalings
    found = {
        each.consumers[0].split(".1.")[1]: each.producer.split(".1.")[1] for each in scalings if ".1." in each.producer
    }
    assert found == SITES[kind]
    dense = load(tiny(kind))
    assert relative_error(unseen_logits(model), unseen_logits(dense)) < 1e-5 and not same_tensors(model, dense)


def test_a_site_that_fails_is_reported(tiny):
    reasons = {layer.name: layer.reason for layer in report(calibrate(tiny("gpt2"), "awq")).layers}
    assert "not scaled" in reasons["transformer.h.0.mlp.c_proj"] and reasons["transformer.h.0.mlp.c_fc"] is None


def test_a_scaled_model_saves_as_an_ordinary_one(tiny, tmp_path):
    model = calibrate(with_outliers(tiny(), tmp_path / "dense"), "awq", scale_only=True)
    model.save_pretrained(tmp_path / "scaled")
    assert "hf_quant_plugin" not in str(read_config(tmp_path / "scaled"))
    assert same_tensors(load(tmp_path / "scaled"), model) and not same_tensors(model, load(tmp_path / "dense"))


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt2"])
def test_saved_results_give_the_same_model_with_no_data(tiny, tmp_path, kind):
    folder = with_outliers(tiny(kind), tmp_path / "dense")
    searched = calibrate(folder, "awq", work_dir=tmp_path / "work")
    assert same_tensors(quantize(folder, awq_results=tmp_path / "work" / "awq_results.safetensors"), searched)


def test_llm_awq_results_are_applied_as_it_applies_them(tiny, tmp_path):
    first, second, limit = torch.rand(96).half() + 0.5, torch.rand(384).half() + 0.5, torch.full((384, 3, 1), 0.02)
    block = "transformer.h.0."
    scales = [(block + "ln_2", (block + "mlp.c_fc",), first), (block + "mlp.act", (block + "mlp.c_proj",), second)]
    torch.save({"scale": scales, "clip": [(block + "mlp.c_fc", limit)]}, tmp_path / "results.pt")
    found = quantize(tiny("gpt2"), awq_results=tmp_path / "results.pt", bits=8, group_size=32).transformer.h[0]
    dense = load(tiny("gpt2")).transformer.h[0]
    torch.testing.assert_close(
        (found.ln_2.weight, found.ln_2.bias), (dense.ln_2.weight / first, dense.ln_2.bias / first)
    )
    assert relative_error(found.mlp.c_fc.weight, (dense.mlp.c_fc.weight * first[:, None]).clamp(-0.02, 0.02)) < 0.01
    # llm-awq wraps the activation in a module that divides; an input scale does the same.
    torch.testing.assert_close(found.mlp.c_proj.stored().input_scale, 1 / second.float())
    assert relative_error(found.mlp.c_proj.weight, dense.mlp.c_proj.weight) < 0.01


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"scale": [("norm", ("elsewhere",), torch.ones(96))], "clip": []}, "'elsewhere', which is not"),
        ({"scale": [("norm", (UP,), torch.ones(50))], "clip": []}, "50 scales"),
        ({"scale": [("norm", (UP,), torch.zeros(96))], "clip": []}, "positive, finite"),
        ({"scale": [], "clip": [(UP, torch.ones(100, 3, 1))]}, "group_size=64"),
        ({"weights": torch.ones(3)}, "does not hold AWQ"),
        ({"scale": os.getcwd, "clip": []}, "more than tensors"),
    ],
)
def test_results_that_do_not_fit_are_named(tiny, tmp_path, saved, message):
    torch.save(saved, tmp_path / "results.pt")
    with pytest.raises(ValueError, match=message):
        quantize(tiny(), awq_results=tmp_path / "results.pt")


SAVED = Path(__file__).parents[1] / "saved"
SOURCE = SAVED / "command-1" / "source"
SEARCHED = {"bits": 3, "group_size": 8}  # the options of the saved searches


@pytest.mark.parametrize("version", [1, 2])
def test_results_of_every_version_give_the_weights_that_the_first_release_gave(version, caplog):
    model = quantize(SOURCE, awq_results=SAVED / f"awq-{version}.safetensors", **SEARCHED).dequantize()
    torch.testing.assert_close(model.model.layers.state_dict(), load_file(SAVED / "awq.expected.safetensors"))
    assert "Search again" not in caplog.text


@pytest.mark.parametrize("damage", ["cut", "one bit", "a name"])
def test_damaged_results_are_refused(tmp_path, damage):
    data = (SAVED / "awq-2.safetensors").read_bytes()
    spoilt = {
        "cut": data[:-8],
        "one bit": data[:-4] + bytes([data[-4] ^ 1]) + data[-3:],
        "a name": data.replace(b"self_attn.q_proj", b"self_attn.o_proj", 1),
    }
    (path := tmp_path / "results.safetensors").write_bytes(spoilt[damage])
    with pytest.raises(ValueError, match=r"results\.safetensors is damaged"):
        awq_results.read(path)


def test_results_go_with_their_weights_in_any_dtype(tiny, tmp_path, caplog):
    calibrate(tiny(), "awq", dtype=torch.float16, work_dir=tmp_path / "work")
    results = tmp_path / "work" / "awq_results.safetensors"
    for dtype in (torch.float32, torch.bfloat16):
        quantize(tiny(), dtype, awq_results=results)
    assert "Search again" not in caplog.text
    tuned = edited_copy(tiny(), tmp_path / "tuned", lambda tensors: tensors[f"{UP}.weight"].add_(1e-3))
    with pytest.raises(ValueError, match=f"other weights: {UP}.weight"):
        quantize(tuned, awq_results=results)
    quantize(tuned, awq_results=results, scale_only=True)
    assert "other weights" in caplog.text
    with pytest.raises(ValueError, match=r"searched with group_size=64 for .* now has group_size=50"):
        quantize(tiny(), awq_results=results, group_size=50)  # which gives as many groups


def test_results_for_other_bits_are_named(caplog):
    quantize(SOURCE, awq_results=SAVED / "awq-2.safetensors", overrides={"up_proj": {"bits": 8}}, **SEARCHED)
    assert f"searched with bits=3 for {UP}, which now has bits=8" in caplog.text
