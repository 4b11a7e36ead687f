"""Quantizing while loading."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from support.models import IDS, KINDS, edited_copy, load, logits, quantize, relative_error
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_quant_plugin import QuantConfig, report
from hf_quant_plugin.compat.loader import HAS_CONVERSIONS
from hf_quant_plugin.methods.rtn import rtn
from hf_quant_plugin.nn.layer import QuantLayer

DOWN = "model.layers.1.mlp.down_proj"


def by_name(model):
    return {layer.name: layer for layer in report(model).layers}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("embedding_bits", [None, 8])
def test_eight_bits_stay_close_to_the_dense_model(tiny, kind, embedding_bits):
    model = quantize(tiny(kind), bits=8, embedding_bits=embedding_bits)
    assert 0 < relative_error(logits(model), logits(load(tiny(kind)))) < 0.04
    assert model.dtype == torch.float32


@pytest.mark.parametrize("kind", KINDS)
def test_dequantize_gives_an_ordinary_model_with_the_same_outputs(tiny, kind, tmp_path):
    model = quantize(tiny(kind), bits=3, embedding_bits=5, int8_activations=False)
    expected, dense = logits(model), load(tiny(kind))
    model = model.dequantize()
    assert [type(module) for module in model.modules()] == [type(module) for module in dense.modules()]
    assert dict(model.named_parameters()).keys() == dict(dense.named_parameters()).keys()
    assert relative_error(logits(model), expected) < 1e-5
    model.save_pretrained(tmp_path)
    assert "hf_quant_plugin" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "olmo"])
def test_half_precision_models_keep_their_dtype(tiny, kind, dtype):
    model = quantize(tiny(kind), dtype, bits=8, embedding_bits=8)
    assert model.dtype == logits(model).dtype == model.get_input_embeddings().weight.dtype == dtype
    assert relative_error(logits(model), logits(load(tiny(kind)))) < 0.04


def test_generation_matches_the_dequantized_model(tiny):
    model = quantize(tiny(), int8_activations=False)
    dense = copy.deepcopy(model).dequantize()
    for options in ({}, {"num_beams": 3}):
        options |= {"max_new_tokens": 8, "do_sample": False}
        assert torch.equal(model.generate(IDS, **options), dense.generate(IDS, **options))


def test_activations_are_rounded_only_in_inference(tiny):
    model, exact = quantize(tiny()), logits(quantize(tiny(), int8_activations=False, fuse=False))
    assert 1e-4 < relative_error(logits(model), exact) < 0.02
    assert torch.equal(logits(model.train()), exact)


def test_options_reach_the_layers(tiny):
    overrides = {"layers.0.*.q_proj": {"bits": 8, "group_size": -1}, "self_attn": {"bits": 2, "symmetric": True}}
    model = quantize(tiny(), bits=3, group_size=40, skip=["layers.1.mlp"], overrides=overrides)
    layers = by_name(model)
    expected = {"0.self_attn.q_proj": (8, 96), "1.self_attn.q_proj": (2, 40), "0.mlp.up_proj": (3, 40)}
    for name, scheme in expected.items():
        assert (layers[f"model.layers.{name}"].bits, layers[f"model.layers.{name}"].group_size) == scheme
    assert model.model.layers[1].self_attn.q_proj.zero_point is None
    assert layers[DOWN].reason == "named in skip"
    assert torch.equal(model.get_submodule(DOWN).weight, load(tiny()).get_submodule(DOWN).weight)


def test_the_saved_config_names_the_method_and_the_passed_one_is_unchanged(tiny):
    config = QuantConfig()
    assert load(tiny(), quantization_config=config).config.quantization_config.method == "sinq"
    assert config.method == "auto"


def test_a_tied_pair_stays_one_tensor(tiny):
    model = quantize(tiny("gpt2"), embedding_bits=6)
    model.tie_weights()
    assert model.lm_head.qweight is model.transformer.wte.qweight
    assert by_name(model)["lm_head"].tied_to == "transformer.wte"


def test_routers_and_fp32_modules_stay_dense(tiny):
    gates = [
        layer
        for name, layer in by_name(quantize(tiny("mixtral"))).items()
        if name.removesuffix(".weight").endswith(".gate")
    ]
    assert gates and not any(layer.bits for layer in gates)
    assert (
        by_name(quantize(tiny("t5")))["encoder.block.0.layer.1.DenseReluDense.wo"].reason
        == "the model keeps it in fp32"
    )


def test_a_new_task_head_stays_dense(tiny):
    model = AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=16, quantization_config=QuantConfig())
    assert type(model.score) is torch.nn.Linear and 0.01 < model.score.weight.std() < 0.03


def test_no_dense_weight_outlives_its_turn(tiny, monkeypatch):
    seen, alive = [], []

    def method(weight, scheme, rtn=rtn):
        alive.append(sum(earlier() is not None for earlier in seen))
        seen.append(weakref.ref(weight))
        return rtn(weight, scheme)

    monkeypatch.setattr("hf_quant_plugin.methods.rtn.rtn", method)
    quantize(tiny(), torch.bfloat16, method="rtn")
    assert len(alive) == 14 and max(alive) <= 1


def test_a_model_is_freed_without_the_garbage_collector(tiny):
    model = quantize(tiny())
    gc.collect()
    layer = weakref.ref(model.get_submodule(DOWN))
    del model
    assert layer() is None


@pytest.mark.parametrize("kind", ["gpt2", "falcon"])
def test_a_model_can_be_copied_and_pickled(tiny, kind):
    model = quantize(tiny(kind), embedding_bits=8)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(other), logits(model))


def test_it_compiles_as_one_graph(tiny):
    model = quantize(tiny(), embedding_bits=8)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    # Compiled code is not fused, and a difference in the last bit can change how an activation rounds to int8.
    assert relative_error(logits(compiled), logits(quantize(tiny(), embedding_bits=8, fuse=False))) < 1e-5


def test_gradients_reach_the_inputs(tiny):
    model = quantize(tiny())
    x = torch.randn(2, 5, 96, requires_grad=True)
    found, expected = (
        torch.autograd.grad(each(inputs_embeds=x, labels=IDS[:, :5]).loss, x)[0]
        for each in (model, copy.deepcopy(model).dequantize())
    )
    assert relative_error(found, expected) < 1e-5


def test_an_old_bin_checkpoint_loads(tiny, tmp_path):
    edited_copy(tiny("gpt2"), tmp_path).joinpath("model.safetensors").unlink()
    torch.save(load(tiny("gpt2")).state_dict(), tmp_path / "pytorch_model.bin")  # holds the tied weight twice
    model = quantize(tmp_path, embedding_bits=4)
    assert model.lm_head.qweight is model.transformer.wte.qweight
    assert torch.equal(logits(model), logits(quantize(tiny("gpt2"), embedding_bits=4)))


def test_layers_can_be_offloaded_to_disk(tiny, tmp_path):
    placement = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk", "model.norm": "cpu"}
    options = {
        "device_map": placement | {"model.rotary_emb": "cpu", "lm_head": "cpu"},
        "offload_folder": tmp_path / "off",
    }
    expected = quantize(tiny(), fuse=False)  # an offloaded block runs unfused
    expected.save_pretrained(tmp_path / "saved")
    for folder in (tiny(), tmp_path / "saved"):
        if not HAS_CONVERSIONS:
            with pytest.raises(ValueError, match="disk needs transformers 5"):
                load(folder, quantization_config=QuantConfig(), **options)
            continue
        model = load(folder, quantization_config=QuantConfig(fuse=False), **options)
        assert isinstance(model.get_submodule(DOWN), QuantLayer) and model.get_submodule(DOWN).qweight.is_meta
        assert torch.equal(logits(model), logits(expected))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["down_prj"]}, "skip has 'down_prj'.*Did you mean 'down_proj'"),
        ({"overrides": {"qproj": {"bits": 8}}}, "overrides has 'qproj'.*Did you mean 'q_proj'"),
        ({"overrides": {"lm_head": {"bits": 8}}}, "overrides has 'lm_head'.*set embedding_bits"),
        ({"skip": ["*"]}, "nothing to quantize"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        quantize(tiny(), **options)


def test_a_model_with_no_linear_layer_is_refused(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="nothing to quantize"):
        transformers.AutoModel.from_pretrained(tmp_path, quantization_config=QuantConfig())


@pytest.mark.parametrize("name", [f"{DOWN}.weight", "model.norm.weight", "model.embed_tokens.weight"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors, name: tensors.pop(name), "is missing"),
        (lambda tensors, name: tensors.update({name: tensors[name][1:]}), r"is \[.*the model needs"),
        (lambda tensors, name: tensors[name].view(-1)[7:8].fill_(torch.nan), "holds NaN"),
        (lambda tensors, name: tensors[name].view(-1)[7:8].fill_(-torch.inf), "holds NaN or infinite"),
    ],
)
def test_a_bad_dense_tensor_is_named(tiny, tmp_path, name, spoil, message):
    with pytest.raises(ValueError, match=f"{name} {message}"):
        quantize(edited_copy(tiny(), tmp_path, lambda tensors: spoil(tensors, name)))


def test_a_transposed_weight_does_not_pass(tiny, tmp_path):
    edited_copy(tiny(), tmp_path, lambda t: t.update({f"{DOWN}.weight": t[f"{DOWN}.weight"].T.contiguous()}))
    with pytest.raises(ValueError, match=r"down_proj.weight is \[100, 96\]"):
        quantize(tmp_path)


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes", "someone-elses"])
def test_a_model_quantized_another_way_is_refused(tiny, tmp_path, method):
    edited_copy(tiny(), tmp_path, config=lambda c: c.update(quantization_config={"quant_method": method, "bits": 4}))
    with pytest.raises(ValueError, match=f"already quantized with {method}"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=QuantConfig())


def test_undeclared_fp8_weights_are_refused(tiny, tmp_path):
    edited_copy(tiny(), tmp_path, lambda t: t.update({f"{DOWN}.weight": t[f"{DOWN}.weight"].to(torch.float8_e4m3fn)}))
    with pytest.raises(ValueError, match=r"already quantized.*down_proj.weight is torch.float8"):
        quantize(tmp_path)
