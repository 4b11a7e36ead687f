"""A model with the habits of published remote code, against the same arithmetic in plain torch."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from support.commands import as_json, publishable, run
from support.models import IDS, logits, relative_error, run_python
from transformers import AutoModelForCausalLM, BartConfig, BartForConditionalGeneration

from hf_quant_plugin import QuantConfig, report

CODE = Path(__file__).parents[2] / "support" / "remote_relic"
DENSE = {"skip": ["*", "**"]}
_SHAPES = {"norm": (64,), "qkv": (192, 64), "out": (64, 64)}
_generator = torch.Generator().manual_seed(3)
WEIGHTS = {"words.weight": torch.randn(123, 64, generator=_generator) / 4} | {
    f"blocks.{block}.{layer}.{leaf}": torch.randn(size, generator=_generator) / 8 + (size == shape == (64,))
    for block in range(2)
    for layer, shape in _SHAPES.items()
    for leaf, size in (("weight", shape), ("bias", shape[:1]))
}


def expected_logits(ids=IDS, stretch=1.0):
    angles = torch.outer(torch.arange(ids.shape[1]) / stretch, 500.0 ** -(torch.arange(32) / 32))

    def rotate(x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    x = WEIGHTS["words.weight"][ids]
    for block in range(2):
        norm, qkv, out = ([WEIGHTS[f"blocks.{block}.{name}.{leaf}"] for leaf in ("weight", "bias")] for name in _SHAPES)
        q, k, v = F.linear(F.layer_norm(x, (64,), *norm), *qkv).chunk(3, -1)
        q = rotate(q) * torch.linspace(0.1, 0.2, 48)[: ids.shape[1], None]
        x = x + F.linear(F.scaled_dot_product_attention(q, rotate(k), v, is_causal=True, scale=1), *out)
    return x @ WEIGHTS["words.weight"].T


def publish(folder, model_class="RelicForCausalLM", **settings):
    shutil.copytree(CODE, folder)
    save_file(WEIGHTS, folder / "model.safetensors", metadata={"format": "pt"})
    classes = {
        "AutoConfig": "configuration_relic.RelicConfig",
        "AutoModel": "modeling_relic_extra.RelicModel",
        "AutoModelForCausalLM": f"modeling_relic.{model_class}",
    }
    settings = {"model_type": "relic", "auto_map": classes, "rope_theta": 500.0, "rope_scaling": None, **settings}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def load(folder, **options):
    config = {"quantization_config": QuantConfig(**options)} if options else {}
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **config)


@pytest.fixture(scope="module")
def relic(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("published") / "relic")


@pytest.mark.parametrize("stretch", [1.0, 4.0])
def test_it_gives_the_logits_that_its_code_describes(tmp_path, stretch):
    scaling = None if stretch == 1 else {"type": "linear", "factor": stretch}
    model = load(publish(tmp_path / "relic", rope_scaling=scaling), **DENSE)
    assert relative_error(logits(model), expected_logits(stretch=stretch)) < 1e-5


@pytest.mark.parametrize("use_cache", [True, False])
def test_it_generates_with_and_without_a_cache(relic, use_cache):
    expected = IDS
    for _ in range(5):
        expected = torch.cat([expected, expected_logits(expected)[:, -1:].argmax(-1)], 1)
    model, lengths = load(relic, **DENSE), []
    model.words.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    found = model.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=5, use_cache=use_cache)
    assert torch.equal(found, expected)
    assert lengths[-1] == (1 if use_cache else 11)


@pytest.mark.parametrize("method", ["rtn", "hqq", "sinq", "awq", "gptq", "tuned"])
def test_each_method_packs_it_with_its_embeddings(relic, method):
    data = {"calibration": IDS, "tuning_steps": 2} if method in ("awq", "gptq", "tuned") else {}
    model = load(relic, method=method, bits=8, embedding_bits=8, **data)
    assert all(layer.bits == 8 for layer in report(model).layers)
    assert relative_error(logits(model), expected_logits()) < 0.03


def test_the_report_lists_the_repairs(relic):
    repairs = " ".join(report(load(relic, bits=8)).repairs)
    named = ["_expand_mask", "inv_freq", "sharpness", "post_init", "get_input_embeddings"]
    named += ["rope_scaling", "max_length", "get_head_mask", "tied"] if transformers.__version__ >= "5" else []
    assert [name for name in named if name not in repairs] == []


def test_a_load_without_the_plugin_fails_as_it_did(relic):
    load(relic, bits=8)
    with pytest.raises(ImportError, match="_expand_mask"):
        load(relic)
    assert not hasattr(transformers.models.bloom.modeling_bloom, "_expand_mask")


def test_a_save_carries_all_its_code_to_a_new_process(tmp_path):
    model = load(publish(tmp_path / "relic"), bits=4, embedding_bits=8)
    model.save_pretrained(tmp_path / "saved")
    shutil.rmtree(tmp_path / "relic")
    assert {path.name for path in (tmp_path / "saved").glob("*.py")} == {path.name for path in CODE.glob("*.py")}
    program = f"""
import hf_quant_plugin, safetensors.torch, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("saved", trust_remote_code=True)
with torch.no_grad():
    safetensors.torch.save_file({{"logits": model(torch.tensor({IDS.tolist()})).logits}}, "found")
"""
    run_python("-c", program, cwd=tmp_path)
    assert torch.equal(load_file(tmp_path / "found")["logits"], logits(model))


@pytest.mark.skipif(transformers.__version__ < "5", reason="configs are left as they are on transformers 4")
def test_a_save_keeps_the_model_type_that_a_part_was_given(tmp_path):
    load(publish(tmp_path / "relic", part_config={"model_type": "other"}), bits=8).save_pretrained(tmp_path / "saved")
    assert load(tmp_path / "saved").config.part_config.model_type == "other"


@pytest.mark.parametrize("model_class", ["ReadsTheSettings", "LoadsItself"])
def test_a_loader_of_its_own_quantizes_and_reloads(tmp_path, model_class):
    model = load(publish(tmp_path / model_class, model_class), bits=8)
    assert report(model).bits_per_weight < 10
    assert relative_error(logits(model), expected_logits()) < 0.03
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load(tmp_path / "saved")), logits(model))


def test_a_tensor_that_nothing_fills_is_named(tmp_path):
    with pytest.raises(ValueError, match="gain"):
        load(publish(tmp_path / "empty", "LeavesATensorEmpty"), bits=8)


def test_lora_trains_on_it(relic):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(load(relic, bits=8), peft.LoraConfig(target_modules=["qkv", "out"]))
    model(IDS).logits.square().mean().backward()
    assert [bool(each.grad.any()) for name, each in model.named_parameters() if "lora_B" in name] == [True] * 4


def test_every_command_takes_it(relic, tmp_path):
    source, out, trust = publishable(relic, tmp_path / "source"), tmp_path / "out", "--trust-remote-code"
    [result] = as_json("quantize", source, out, trust, "--method", "rtn", "--bits", 8, "--eval-windows", 1)
    assert 0 < result["evaluation"]["kl"] < 0.01 and result["evaluation"]["tokens"] <= 48
    assert as_json("eval", out, "--reference", source, trust, "--windows", 1)[0]["kl"] < 0.01
    assert len(as_json("bench", out, trust, "--prompt-tokens", 8, "--new-tokens", 2, "--repeats", 1)) == 1
    assert run("chat", out, trust, "--max-new-tokens", 3, input="hi\n").stdout.strip()
    run("export", out, tmp_path / "exported", "--format", "compressed-tensors", trust)
    assert as_json("inspect", tmp_path / "exported")["format"] == "compressed-tensors"


class OldTranslator(BartForConditionalGeneration):
    """As in vision-language models that wrap one, its hook takes no `inputs_embeds`: only the encoder gets them."""

    def prepare_inputs_for_generation(self, decoder_input_ids, encoder_outputs=None, cache_position=None, **kwargs):
        return {"decoder_input_ids": decoder_input_ids, "encoder_outputs": encoder_outputs, "use_cache": False}


def test_an_encoder_decoder_generates_from_embeddings(tmp_path):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    stock = BartForConditionalGeneration(BartConfig(vocab_size=123, d_model=64, init_std=0.3, **sizes)).eval()
    stock.save_pretrained(tmp_path)
    model = OldTranslator.from_pretrained(tmp_path, quantization_config=QuantConfig(**DENSE))
    options = {"inputs_embeds": torch.randn(1, 5, 64), "max_new_tokens": 4, "use_cache": False}
    assert torch.equal(model.generate(**options), stock.generate(**options))
