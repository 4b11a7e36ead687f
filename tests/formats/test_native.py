"""Saving and reloading."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import IDS, KINDS, edited_copy, load, logits, quantize, relative_error, run_python
from support.oracle import decode_checkpoint
from transformers import AutoModel, AutoModelForSequenceClassification

from hf_quant_plugin import QuantConfig
from hf_quant_plugin.compat.loader import HAS_CONVERSIONS

DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    quantize(tiny()).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "embedding_bits"), [(torch.float32, None), (torch.bfloat16, 6), (torch.float16, 4)])
def test_a_reload_is_exact_and_saves_the_same_bytes(tiny, tmp_path, kind, dtype, embedding_bits):
    model = quantize(tiny(kind), dtype, embedding_bits=embedding_bits)
    model.save_pretrained(tmp_path / "first")
    again, info = load(tmp_path / "first", dtype="auto", output_loading_info=True)
    assert not any(info.values())
    again.save_pretrained(tmp_path / "second")
    assert torch.equal(logits(again), logits(model))
    assert (tmp_path / "first/model.safetensors").read_bytes() == (tmp_path / "second/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "options",
    [{"bits": bits, "method": ("rtn", "hqq", "sinq")[bits % 3], "symmetric": bits % 2 == 1} for bits in range(1, 9)]
    + [{"group_size": size} for size in (-1, 7, 32, 1000)]
    + [{"embedding_bits": 5, "overrides": {"q_proj": {"bits": 8, "symmetric": True}, "self_attn": {"group_size": 16}}}],
    ids=str,
)
def test_an_independent_reader_gets_the_same_model(tiny, tmp_path, options):
    quantize(tiny(), **options).save_pretrained(tmp_path)
    dense = load(tiny())
    dense.load_state_dict(decode_checkpoint(load_file(tmp_path / "model.safetensors")))
    again = load(tmp_path, quantization_config=QuantConfig(int8_activations=False))
    assert relative_error(logits(again), logits(dense)) < 1e-5


def test_a_tied_weight_is_stored_once(tiny, tmp_path):
    quantize(tiny("gpt2"), embedding_bits=6).save_pretrained(tmp_path)
    assert not any(name.startswith("lm_head") for name in load_file(tmp_path / "model.safetensors"))
    model = load(tmp_path)
    assert model.lm_head.qweight is model.transformer.wte.qweight


def test_a_new_process_needs_the_plugin_and_then_gets_the_same_logits(tiny, tmp_path):
    model = quantize(tiny("gpt2"), embedding_bits=6)
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 3
    # As when other code loads the config and saves it again: only the tensors are left to object.
    edited_copy(tmp_path / "whole", tmp_path / "bare", config=lambda c: c.pop("experts_implementation"))
    save_file({"ids": IDS, "logits": logits(model)}, tmp_path / "expected")
    script = """
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
folders, expected = ["whole", "sharded", "bare"], load_file("expected")
for folder in folders:
    try:
        AutoModelForCausalLM.from_pretrained(folder)
    except (ValueError, RuntimeError) as error:
        print("refused", folder, "import hf_quant_plugin" in str(error))
import hf_quant_plugin
for folder in folders:
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder)
        print("equal", folder, model(expected["ids"]).logits.equal(expected["logits"]))
"""
    output = run_python("-c", script, cwd=tmp_path)
    assert "got hf_quant_plugin" in output
    for folder in ("whole", "sharded", "bare"):
        assert f"refused {folder} {HAS_CONVERSIONS and folder != 'bare'}" in output
        assert f"equal {folder} True" in output


def test_the_checkpoint_of_format_1_still_loads():
    folder = Path(__file__).parents[1] / "saved" / "format-1"
    model = load(folder, quantization_config=QuantConfig(int8_activations=False))
    expected = load_file(folder.with_suffix(".expected.safetensors"))
    with torch.no_grad():
        assert relative_error(model(expected["ids"]).logits, expected["logits"]) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_another_dtype_leaves_the_stored_scales_alone(saved, dtype):
    stored = load_file(saved / "model.safetensors")
    for model in (load(saved, dtype=dtype), load(saved).to(dtype), load(saved).type(dtype)):
        assert logits(model).dtype == model.get_submodule(DOWN).weight.dtype == dtype
        for name in (f"{DOWN}.scale", f"{DOWN}.input_scale", f"{DOWN}.qweight"):
            torch.testing.assert_close(model.state_dict()[name], stored[name], rtol=0, atol=0)


def test_fp32_scales_survive_a_reload(tiny, tmp_path):
    model = quantize(edited_copy(tiny(), tmp_path / "dense", lambda t: t[f"{DOWN}.weight"].mul_(1e-6)))
    model.save_pretrained(tmp_path / "saved")
    again = load(tmp_path / "saved").get_submodule(DOWN).stored()
    assert again.scale.dtype == torch.float32 and again.equals(model.get_submodule(DOWN).stored())


def test_a_checkpoint_loads_under_another_head(saved, tmp_path):
    with torch.no_grad():
        expected = load(saved).model(IDS).last_hidden_state
        base = AutoModel.from_pretrained(saved)
        assert torch.equal(base(IDS).last_hidden_state, expected)
        base.save_pretrained(tmp_path)
        for folder in (saved, tmp_path):
            classifier = AutoModelForSequenceClassification.from_pretrained(folder)
            assert torch.equal(classifier.model(IDS).last_hidden_state, expected)


def test_only_options_that_were_passed_can_contradict_a_checkpoint(tiny, tmp_path):
    model = quantize(tiny(), bits=3, int8_activations=False)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(quantize(tmp_path, int8_activations=False)), logits(model))
    assert not torch.equal(logits(quantize(tmp_path, bits=3, method="auto")), logits(model))
    with pytest.raises(ValueError, match=r"bits=4 was passed.*bits=3"):
        quantize(tmp_path, bits=4)


@pytest.mark.parametrize("leaf", ["weight", "qweight", "scale", "zero_point", "input_scale"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda tensors, name: tensors.pop(name),
        lambda tensors, name: tensors.update({name: tensors[name][1:]}),
        lambda tensors, name: tensors.update({name: tensors[name].bfloat16()}),
    ],
    ids=["missing", "shape", "dtype"],
)
def test_a_bad_packed_tensor_is_named(saved, tmp_path, leaf, spoil):
    with pytest.raises(ValueError, match=f"{DOWN}.{leaf} is"):
        load(edited_copy(saved, tmp_path, lambda tensors: spoil(tensors, f"{DOWN}.{leaf}")))


@pytest.mark.parametrize("name", [f"{DOWN}.scale", f"{DOWN}.input_scale", "model.norm.weight"])
def test_a_non_finite_tensor_is_named(saved, tmp_path, name):
    with pytest.raises(ValueError, match=f"{name} holds NaN"):
        load(edited_copy(saved, tmp_path, lambda tensors: tensors[name].view(-1)[3:4].fill_(torch.nan)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["quantization_config"].update(format_version=3), "format_version is 3"),
        (lambda c: c["quantization_config"].update(bits=8), "qweight is stored with bits=4"),
        (lambda c: c["quantization_config"].update(group_size=60), "group_size=64"),
        (lambda c: c["quantization_config"].update(symmetric=True), "zero_point is in the checkpoint"),
        (lambda c: c.update(vocab_size=10**7), r"embed_tokens.weight is \[123, 96\]"),
        (lambda c: c.update(intermediate_size=10**7), r"gate_proj.qweight holds a \[100, 96\]"),
        (lambda c: c.update(vocab_size=10**12), "vocab_size in the model's config is 1,000,000,000,000"),
        (lambda c: c.update(num_hidden_layers=3), "layers.2.* is missing"),
        (lambda c: c.update(num_hidden_layers=10**6), "num_hidden_layers in the model's config is 1,000,000"),
    ],
)
def test_a_config_that_the_file_does_not_back_is_refused(saved, tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        load(edited_copy(saved, tmp_path, config=change))


@pytest.mark.parametrize("keep", [0, 100, -100])
def test_a_truncated_file_is_named(saved, tmp_path, keep):
    file = edited_copy(saved, tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(ValueError, match=r"model.safetensors is truncated"):
        load(tmp_path)


def test_a_missing_shard_is_named(saved, tmp_path):
    load(saved).save_pretrained(tmp_path, max_shard_size="20KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[2]
    shard.unlink()
    with pytest.raises(OSError, match=shard.name):
        load(tmp_path)
