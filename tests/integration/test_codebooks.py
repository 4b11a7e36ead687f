"""Models in other codebooks than the uniform one, and the checkpoint format that holds them."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.calibrating import calibrate, same_tensors, unseen_logits, with_outliers
from support.models import IDS, edited_copy, load, logits, quantize, read_config, relative_error

from hf_quant_plugin import QuantConfig, report
from hf_quant_plugin.methods import LEVEL_CODEBOOKS

SAVED = Path(__file__).parents[1] / "saved"
LAYER = "model.layers.0.self_attn.q_proj"
each_made = pytest.mark.parametrize("codebook", LEVEL_CODEBOOKS)


def packed_layers(model):
    return [layer for layer in report(model).layers if layer.bits]


@each_made
@pytest.mark.parametrize("kind", ["llama", "granitemoe"])
def test_a_model_runs_fused_on_the_kernel_and_reloads_exactly(tiny, tmp_path, kind, codebook):
    model = quantize(tiny(kind), codebook=codebook, int8_activations=False)
    found = logits(model)
    assert {layer.codebook for layer in packed_layers(model)} == {codebook}
    assert all(layer.kernel.startswith("cpu-") for layer in packed_layers(model))
    assert packed_layers(model)[0].fusion.startswith(("block", "attention"))
    assert relative_error(found, logits(load(tiny(kind)))) < (0.06 if codebook == "fp8" else 0.2)
    model.save_pretrained(tmp_path)
    assert read_config(tmp_path)["quantization_config"]["format_version"] == 2
    assert torch.equal(logits(quantize(tmp_path, int8_activations=False)), found)
    assert relative_error(logits(model.dequantize()), found) < 1e-5


def test_overrides_mix_codebooks_and_reach_tied_embeddings(tiny, tmp_path):
    overrides = {"c_attn": {"codebook": "fp8"}, "c_fc": {"codebook": "uniform", "bits": 3}, "wte": {"codebook": "nf4"}}
    model = quantize(tiny("gpt2"), torch.bfloat16, codebook="nvfp4", overrides=overrides, embedding_bits=4)
    schemes = {
        layer.name.rpartition(".")[2]: (layer.codebook, layer.bits, layer.group_size) for layer in packed_layers(model)
    }
    assert schemes == {
        **dict.fromkeys(("wte", "lm_head"), ("nf4", 4, 64)),
        **{"c_attn": ("fp8", 8, 96), "c_fc": ("uniform", 3, 64), "c_proj": ("nvfp4", 4, 16)},
    }
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, dtype=torch.bfloat16)), logits(model))


def test_a_model_that_format_1_holds_is_still_saved_in_it(tiny, tmp_path):
    quantize(tiny(), codebook="uniform", overrides={"q_proj": {"codebook": "uniform", "bits": 8}}).save_pretrained(
        tmp_path
    )
    settings = read_config(tmp_path)["quantization_config"]
    assert settings["format_version"] == 1 and "codebook" not in json.dumps(settings)
    assert load_file(tmp_path / "model.safetensors")[f"{LAYER}.weight"].tolist() == [96, 96, 8, 64]


@pytest.mark.parametrize("codebook", ["nf4", "nvfp4"])
def test_calibration_beats_rounding_and_resumes(tiny, tmp_path, codebook):
    folder = with_outliers(tiny(), tmp_path / "dense")
    expected = unseen_logits(load(folder))
    models = [
        quantize(folder, codebook=codebook),
        calibrate(folder, "gptq", codebook=codebook, work_dir=tmp_path / "w"),
    ]
    models.append(calibrate(folder, "tuned", codebook=codebook))
    plain, gptq, tuned = (relative_error(unseen_logits(model), expected) for model in models)
    assert gptq < 0.8 * plain and tuned < 0.8 * plain
    assert same_tensors(calibrate(folder, "gptq", codebook=codebook, work_dir=tmp_path / "w"), models[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codebook": "nf5"}, "Did you mean 'nf4'"),
        ({"codebook": "nf4", "bits": 3}, "nf4 codebook has bits=4"),
        ({"codebook": "mxfp4", "group_size": 64}, "mxfp4 codebook has group_size=32"),
        ({"codebook": "nf4", "overrides": {"mlp": {"bits": 8}}}, r"overrides\['mlp'\].*set codebook to 'uniform'"),
        ({"codebook": "nf4", "method": "hqq"}, "does not work with the nf4 codebook"),
        ({"codebook": "nf4", "target_bits": 3}, "target_bits chooses among uniform codes"),
        ({"codebook": "nf4_nested"}, "only read from other tools' files"),
    ],
)
def test_options_that_do_not_fit_the_codebook_are_named(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        load(tiny(), quantization_config=QuantConfig(**options))


def test_a_checkpoint_of_format_2_opens():
    expected = load_file(SAVED / "format-2.expected.safetensors")
    model = quantize(SAVED / "format-2", int8_activations=False)
    assert relative_error(model(expected["ids"]).logits, expected["logits"]) < 1e-5


def test_every_lost_retyped_or_cut_tensor_of_format_2_is_named(tmp_path):
    stored = load_file(SAVED / "format-2" / "model.safetensors")
    layers = ("model.layers.0.self_attn.q_proj.", "model.layers.0.self_attn.k_proj.", "model.layers.0.mlp.up_proj.")
    damages = (dict.pop, lambda t, key: t.update({key: t[key].double()}), lambda t, key: t.update({key: t[key][:-1]}))
    for key in (key for key in stored if key.startswith(layers)):
        for damage in damages:
            edited_copy(SAVED / "format-2", tmp_path, tensors=lambda tensors: damage(tensors, key))  # noqa: B023
            with pytest.raises(ValueError, match=key.rpartition(".")[0]):
                load(tmp_path)


@pytest.mark.parametrize("key", ["model.layers.0.self_attn.v_proj.qweight", "model.layers.0.self_attn.o_proj.scale"])
def test_a_code_that_stands_for_nan_is_refused(tmp_path, key):
    edited_copy(SAVED / "format-2", tmp_path, tensors=lambda tensors: tensors[key].view(torch.uint8)[1, :1].fill_(0x7F))
    with pytest.raises(ValueError, match=f"{key}.*NaN"):
        load(tmp_path)


@pytest.mark.parametrize("codebook", [*LEVEL_CODEBOOKS, "trellis"])
def test_lora_trains_as_on_the_dense_twin_and_merges_and_reloads(tiny, tmp_path, codebook):
    peft = pytest.importorskip("peft")

    def trained(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")).train()
        optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.5)
        for _ in range(3):
            model(input_ids=IDS, labels=IDS).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.eval()

    base, twin = (quantize(tiny(), codebook=codebook, int8_activations=False, fuse=False) for _ in range(2))
    before = logits(base)
    model = trained(base)
    expected = logits(model)
    assert relative_error(expected, logits(trained(twin.dequantize()))) < 1e-4
    merged = model.merge_and_unload()
    assert relative_error(logits(merged), expected) < 0.7 * relative_error(before, expected)
    merged.save_pretrained(tmp_path)
    assert torch.equal(logits(quantize(tmp_path, int8_activations=False, fuse=False)), logits(merged))
