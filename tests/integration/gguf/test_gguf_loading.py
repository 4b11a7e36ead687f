"""Opening a GGUF file with `from_pretrained`: its types, its parts, the call's arguments, training and saving."""

import shutil
import sys

import numpy as np
import pytest
import torch
from support.foreign import stored_weights
from support.gguf_files import (
    EVERY_TYPE,
    EXPECTED,
    SAVED,
    TOKENS,
    Type,
    converted,
    edited,
    gguf,
    open_packed,
    outputs,
    to_floats,
)
from support.models import relative_error
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_quant_plugin import QuantConfig, report
from hf_quant_plugin.formats.gguf import tensors as reading
from hf_quant_plugin.formats.gguf.block_types import EXACT_SCHEMES
from hf_quant_plugin.formats.gguf.header import read_header
from hf_quant_plugin.nn.layer import QuantLayer

MISTRAL, EXPERTS = SAVED / "mistral.gguf", SAVED / "granitemoe.gguf"
EXACT = QuantConfig(int8_activations=False)


def as_dense(path, tmp_path):
    """The model that a file stands for, as the gguf package decodes it."""
    dense = edited(path, tmp_path / "dense.gguf", to_floats)
    return open_packed(dense, quantization_config=QuantConfig(skip=["*", "**"], fuse=False))


def test_every_type_in_one_file_gives_the_logits_of_llama_cpp(caplog, monkeypatch):
    monkeypatch.setattr(reading, "_SLAB_ELEMENTS", 4096)
    header = read_header(EVERY_TYPE)
    assert {tensor.type.name for tensor in header.tensors.values()} == {*EXACT_SCHEMES, "F32"}
    model = open_packed(EVERY_TYPE)
    assert relative_error(outputs(model, spacing=1), EXPECTED["every-type"]) < 1e-5
    assert model.lm_head.quant is model.model.embed_tokens.quant
    assert sum(each.nbytes for each in model.parameters()) <= 1.05 * header.bytes_by_type().total()
    assert not caplog.text
    assert [layer.name for layer in report(model).layers if layer.reason] == []


@pytest.mark.parametrize("path", [EVERY_TYPE, EXPERTS], ids=lambda path: path.stem)
def test_it_reloads_exactly_without_the_file(path, tmp_path):
    copy = tmp_path / path.name
    shutil.copy(path, copy)
    model = open_packed(copy)
    copy.write_bytes(b"")
    model.save_pretrained(tmp_path / "saved")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", quantization_config=EXACT)
    assert torch.equal(outputs(reloaded), outputs(model))
    assert reloaded.generation_config.eos_token_id == 2


def test_the_models_dtype_changes_no_packed_weight():
    narrow, wide = (stored_weights(open_packed(EVERY_TYPE, dtype=dtype)) for dtype in (torch.bfloat16, torch.float32))
    assert all(weight.equals(wide[layer]) for layer, weight in narrow.items())


def test_lora_trains_and_its_adapter_reloads(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(open_packed(EVERY_TYPE), peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=1e-2)
    losses = []
    for _ in range(5):
        losses.append(model(input_ids=TOKENS, labels=TOKENS).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    model.eval().save_pretrained(tmp_path)
    assert torch.equal(outputs(peft.PeftModel.from_pretrained(open_packed(EVERY_TYPE), tmp_path)), outputs(model))
    by_name = AutoModelForCausalLM.from_pretrained(str(tmp_path), gguf_file=EVERY_TYPE.name, quantization_config=EXACT)
    assert relative_error(outputs(by_name), outputs(model)) < 1e-5


def test_a_split_file_opens_from_any_part_and_needs_them_all(tmp_path):
    edited(MISTRAL, tmp_path / "model.gguf", split_max_tensors=5, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 4
    for part in (parts[0], parts[2]):
        assert relative_error(outputs(open_packed(part)), EXPECTED["mistral"]) < 1e-5
    alone = parts[0].rename(tmp_path / "alone.gguf")
    with pytest.raises(FileNotFoundError, match=r"model-00001-of-00004\.gguf is missing"):
        open_packed(parts[1])
    with pytest.raises(ValueError, match="one of 4 parts"):
        open_packed(alone)


def test_a_lattice_type_is_held_at_8_bits_with_one_warning(tmp_path, caplog):
    def use_lattices(tensors):
        tensors["blk.1.ffn_gate.weight"] = tensors["blk.1.ffn_up.weight"]  # the gguf package cannot decode Q1_0
        for name, kind in (("blk.0.attn_q.weight", Type.IQ2_XXS), ("blk.1.attn_v.weight", Type.IQ3_S)):
            shape = len(tensors[name][1]), gguf.GGML_QUANT_SIZES[kind][1]
            content = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
            content[:, :2] = np.float16([5e-4]).view(np.uint8)
            tensors[name] = kind, content

    path = edited(EVERY_TYPE, tmp_path / "lattices.gguf", use_lattices)
    model = open_packed(path)
    [warning] = caplog.messages
    assert "2 tensors of this file are IQ2_XXS, IQ3_S" in warning
    assert model.model.layers[0].self_attn.q_proj.quant.bits == 8
    assert relative_error(outputs(model), outputs(as_dense(path, tmp_path))) < 0.01


@pytest.mark.parametrize(("kind", "warning"), [(Type.MXFP4, "in a wider form"), (Type.F32, "held dense")])
def test_experts_whose_gate_and_up_differ_in_type_keep_their_values(kind, warning, tmp_path, caplog):
    def change_gate(tensors):
        tensors["blk.0.ffn_gate_exps.weight"] = converted(tensors["blk.0.ffn_gate_exps.weight"], kind)

    path = edited(EXPERTS, tmp_path / "mixed.gguf", change_gate)
    model = open_packed(path)
    assert warning in caplog.text
    assert relative_error(outputs(model), outputs(as_dense(path, tmp_path))) < 1e-5


def test_nvfp4_takes_its_scale_from_the_tensor_beside_it(tmp_path):
    def add_scales(tensors):
        tensors["blk.1.attn_output.scale"] = Type.F32, np.float32([0.3])
        tensors["blk.1.attn_output.input_scale"] = Type.F32, np.float32([7])

    models = open_packed(edited(EVERY_TYPE, tmp_path / "scaled.gguf", add_scales)), open_packed(EVERY_TYPE)
    scaled, plain = (model.model.layers[1].self_attn.o_proj.dense() for model in models)
    torch.testing.assert_close(scaled, 0.3 * plain)


def test_a_file_of_floats_is_quantized_as_it_loads(tmp_path):
    path = edited(MISTRAL, tmp_path / "half.gguf", lambda tensors: to_floats(tensors, Type.BF16))
    model = open_packed(path, dtype="auto", quantization_config=QuantConfig(bits=6))
    assert model.dtype == torch.bfloat16
    assert model.model.layers[0].self_attn.q_proj.quant.bits == 6
    assert not isinstance(model.lm_head, QuantLayer)
    assert relative_error(outputs(model), EXPECTED["mistral"]) < 0.15


def test_the_arguments_of_from_pretrained_apply():
    named = {"gguf_file": MISTRAL.name, "quantization_config": EXACT}
    model = AutoModelForCausalLM.from_pretrained(SAVED, **named, use_cache=False, device_map="cpu")
    assert (model.dtype, model.config.use_cache, model.name_or_path) == (torch.float32, False, str(SAVED))
    assert open_packed(MISTRAL, dtype=torch.bfloat16)(TOKENS).logits.dtype == torch.bfloat16

    direct = type(model).from_pretrained(SAVED.parent, subfolder=SAVED.name, **named, use_cache=False)
    assert not direct.config.use_cache
    assert torch.equal(outputs(direct), outputs(model))

    config = AutoConfig.from_pretrained(SAVED, gguf_file=MISTRAL.name, rms_norm_eps=0.5)
    assert open_packed(MISTRAL, config=config).config.rms_norm_eps == 0.5
    with pytest.raises(ValueError, match="already quantized with bits=8"):
        open_packed(MISTRAL, quantization_config=QuantConfig(bits=3))


def test_a_class_with_another_head_takes_the_same_body():
    named = {"gguf_file": MISTRAL.name, "quantization_config": EXACT}
    expected = open_packed(MISTRAL).model(TOKENS)[0]
    assert torch.equal(AutoModel.from_pretrained(SAVED, **named)(TOKENS)[0], expected)
    classifier = AutoModelForSequenceClassification.from_pretrained(SAVED, **named, num_labels=3)
    assert torch.equal(classifier.model(TOKENS)[0], expected)
    assert classifier(TOKENS).logits.shape == (1, 3)


def test_it_says_how_to_install_the_gguf_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match=r"hf_quant_plugin\[gguf\]"):
        open_packed(MISTRAL)
