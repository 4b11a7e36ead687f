"""An exported file is read back by the importer, whose own tests are against llama.cpp's converter."""

import shutil

import pytest
import torch
import transformers
from support.gguf_files import EVERY_TYPE, SAVED, edited, gguf, open_packed, to_floats
from support.models import load, quantize, relative_error
from support.runnable import CHAT_TEMPLATE, IN_TABLE, TOKENS, VOCABULARY, byte_level_tokenizer, export_gguf, run
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText

from hf_quant_plugin import QuantConfig, export, report
from hf_quant_plugin.calibration.run import Calibration
from hf_quant_plugin.formats.gguf.header import read_header
from hf_quant_plugin.methods.ggml_types import GGML_TYPES

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
SAMPLES = torch.randint(VOCABULARY, (8, 64), generator=torch.Generator().manual_seed(0))


def for_gguf(folder, **options):
    return quantize(folder, **{"export_format": "gguf", "int8_activations": False, "fuse": False, **options})


def types_in(path):
    tensors = read_header(path).tensors.values()
    return {tensor.name.removesuffix(".weight"): tensor.type.name for tensor in tensors if len(tensor.shape) > 1}


def contents_of(path):
    reader = gguf.GGUFReader(path)
    fields = {key: (field.contents(), field.types) for key, field in reader.fields.items() if key[:5] != "GGUF."}
    return fields, {each.name: (each.tensor_type, each.shape.tolist(), each.data.tobytes()) for each in reader.tensors}


@pytest.mark.parametrize("name", IN_TABLE)
def test_each_architecture_comes_back_with_the_same_logits(runnable, tmp_path, name):
    model = for_gguf(runnable(name))
    assert relative_error(run(open_packed(export_gguf(model, tmp_path))), run(model)) < 2e-5
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Modelfile", "README.md", "model-IQ4_NL.gguf"]


@pytest.mark.parametrize("codebook", [*GGML_TYPES, "mxfp4"])
def test_each_type_is_written_without_loss_and_also_saves_natively(runnable, tmp_path, codebook):
    model = quantize(runnable(**WIDE), codebook=codebook, int8_activations=False, fuse=False)
    path = export_gguf(model, tmp_path / "gguf")
    written = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}["blk.0.ffn_down.weight"]
    assert written.tensor_type.name == codebook.upper()
    values = torch.from_numpy(gguf.dequantize(written.data, written.tensor_type))
    assert torch.equal(values, model.model.layers[0].mlp.down_proj.dense())
    model.save_pretrained(tmp_path / "native")
    again = export_gguf(load(tmp_path / "native"), tmp_path / "again", tokenizer=runnable(**WIDE))
    assert contents_of(again)[1] == contents_of(path)[1]


@pytest.mark.parametrize("method", ["awq", "gptq", "tuned"])
def test_calibration_works_on_two_level_types_and_loses_nothing_in_the_file(runnable, tmp_path, method):
    folder = runnable("granitemoe", **WIDE)
    model = for_gguf(folder, bits=3, method=method, calibration=SAMPLES, tuning_steps=4)
    path = export_gguf(model, tmp_path)
    assert set(types_in(path).values()) == {"Q3_K", "Q6_K", "F32"}
    assert relative_error(run(open_packed(path)), run(model)) < 2e-5
    dense, plain = load(folder)(SAMPLES).logits, for_gguf(folder, bits=3)(SAMPLES).logits
    assert relative_error(model(SAMPLES).logits, dense) < (1.1 if method == "awq" else 0.8) * relative_error(
        plain, dense
    )


def test_types_follow_the_length_of_each_row_and_the_role_of_each_layer(runnable, tmp_path):
    folder = runnable(hidden_size=256, intermediate_size=96, num_hidden_layers=1)
    found = types_in(export_gguf(for_gguf(folder, overrides={"v_proj": {"bits": 5}}), tmp_path / "default"))
    expected = {"token_embd": "Q4_K", "output": "Q6_K", "blk.0.ffn_down": "IQ4_NL", "blk.0.attn_v": "Q5_K"}
    assert found == dict.fromkeys(found, "Q4_K") | expected
    found = types_in(export_gguf(for_gguf(folder, embedding_bits=8, skip="o_proj"), tmp_path / "set"))
    assert (found["token_embd"], found["output"], found["blk.0.attn_output"]) == ("Q8_0", "Q8_0", "F32")


def test_rows_that_the_narrow_types_do_not_fit_get_a_wider_one_and_a_warning(runnable, tmp_path, caplog):
    assert types_in(export_gguf(for_gguf(runnable(), bits=2), tmp_path))["blk.0.ffn_up"] == "IQ4_NL"
    assert "q2_k needs rows that are a multiple of 256" in caplog.text


@pytest.mark.parametrize("name", ["qwen3", "mixtral"])
@pytest.mark.parametrize(
    "options", [{"codebook": "q3_k_m"}, {"target_bits": 5, "calibration": SAMPLES}], ids=["mix", "target"]
)
def test_a_model_for_gguf_also_reloads_exactly(runnable, tmp_path, name, options):
    model = for_gguf(runnable(name, **WIDE), **options)
    model.save_pretrained(tmp_path)
    assert torch.equal(run(quantize(tmp_path, int8_activations=False, fuse=False)), run(model))


def test_the_way_to_split_text_is_the_one_in_tokenizer_json(runnable, tmp_path):
    """transformers 5 replaces it in this class of tokenizer."""
    folder = shutil.copytree(runnable("gpt2"), tmp_path / "dense")
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    tokens.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": false}')
    assert read_header(export_gguf(for_gguf(folder), tmp_path / "out")).metadata["tokenizer.ggml.pre"] == "smollm"


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("pre_tokenizer", pre_tokenizers.Whitespace(), "splits text unlike any of"),
        ("normalizer", normalizers.Lowercase(), "changes text before it splits it"),
        ("model", models.WordLevel({"a": 0}, "a"), "is of the kind WordLevel"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(runnable, tmp_path, part, value, message):
    tokenizer = byte_level_tokenizer()
    setattr(tokenizer.backend_tokenizer, part, value)
    with pytest.raises(ValueError, match=message):
        export_gguf(for_gguf(runnable()), tmp_path, tokenizer=tokenizer)


def test_rows_that_no_type_fits_stay_dense_in_the_models_own_floats(runnable, tmp_path):
    model = for_gguf(runnable(intermediate_size=100), dtype=torch.bfloat16)
    assert "not a multiple of 32" in str(report(model))
    assert types_in(export_gguf(model, tmp_path))["blk.0.ffn_down"] in ("BF16", "F16")
    assert torch.equal(
        open_packed(next(tmp_path.glob("*.gguf"))).model.layers[0].mlp.down_proj.weight,
        model.model.layers[0].mlp.down_proj.weight.float(),
    )


def test_target_bits_chooses_a_type_for_each_tensor_within_the_budget(runnable, tmp_path):
    model = for_gguf(runnable("mixtral", **WIDE), target_bits=3.9, calibration=SAMPLES)
    packed = [each for each in read_header(export_gguf(model, tmp_path)).tensors.values() if not each.type.is_float]
    assert 3.8 < 8 * sum(each.bytes for each in packed) / sum(each.size for each in packed) <= 3.9
    assert len({each.type for each in packed if each.name.startswith("blk.")}) > 1


def test_the_tokenizer_and_its_chat_template_are_in_the_file(runnable, tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    fields = read_header(export_gguf(for_gguf(runnable("qwen3")), tmp_path, tokenizer=tokenizer)).metadata
    found = {key.rpartition(".")[2]: value for key, value in fields.items() if key.startswith("tokenizer.")}
    assert found["tokens"][: len(tokenizer)] == tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = [gguf.TokenType(found["token_type"][i]).name for i in (3, 50, len(tokenizer) - 1, VOCABULARY - 1)]
    assert kinds == ["CONTROL", "NORMAL", "USER_DEFINED", "UNUSED"]
    assert (found["eos_token_id"], found["eot_token_id"], found["chat_template"]) == (2, 3, CHAT_TEMPLATE)


def test_a_multimodal_model_gives_its_language_model(runnable, tmp_path, caplog):
    text = load(runnable("gemma3"))
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text.config.to_dict(), vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "dense")
    byte_level_tokenizer().save_pretrained(tmp_path / "dense")
    options = QuantConfig(export_format="gguf", int8_activations=False)
    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "dense", quantization_config=options)
    assert relative_error(run(open_packed(export_gguf(model, tmp_path / "out"))), run(model)) < 2e-5
    assert "holds only the language model" in caplog.text


@pytest.mark.parametrize(
    ("name", "changes", "options", "message"),
    [
        ("olmo", {}, {}, "'olmo' model needs a template"),
        ("llama", {"hidden_act": "relu"}, {}, "hidden_act='relu', and llama.cpp's code for it assumes 'silu'"),
        ("qwen3_moe", {"norm_topk_prob": False}, {}, "norm_topk_prob=False"),
        ("gemma2", {"query_pre_attn_scalar": 7}, {}, "query_pre_attn_scalar=7"),
        ("qwen2", {"vocab_size": 300}, {}, "more tokens than the model's 300 embeddings"),
        ("llama", {}, {"bits": 7}, "bits is 7, and ggml has no such type"),
        ("llama", {}, {"codebook": "nf4"}, "has the 'nf4' codebook"),
        ("llama", {}, {"codebook": "uniform"}, "4-bit uniform codes with zero points, which is no type of ggml's"),
        ("llama", {}, {"tokenizer": "missing"}, "A GGUF file holds its tokenizer"),
        ("llama", {}, {"export_format": "ggml"}, "export_format is 'ggml'; it must be one of"),
        ("llama", {}, {"codebook": "q4_k_m", "target_bits": 4}, "Leave one out"),
        ("llama", {}, {"export_format": "awq", "bits": 3}, "Quantize with bits=4"),
        ("gpt2", {}, {"export_format": "mlx"}, "is a Conv1D"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_calibration(runnable, monkeypatch, name, changes, options, message):
    monkeypatch.setattr(Calibration, "run", lambda self: pytest.fail("The work had begun."))
    with pytest.raises(ValueError, match=message):
        for_gguf(runnable(name, **changes), calibration=SAMPLES % 300, **options)


def test_the_default_model_is_refused_with_the_fix_and_leaves_nothing(runnable, tmp_path):
    with pytest.raises(ValueError, match=r"has an input scale.*method='rtn'"):
        export(quantize(runnable()), tmp_path / "out", "gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", sorted(set(SAVED.glob("*.gguf")) - {EVERY_TYPE}), ids=lambda path: path.stem)
def test_an_opened_file_goes_out_as_it_came(path, tmp_path):
    if path.stem == "stablelm" and transformers.__version__ < "5":
        pytest.skip("transformers 4 cannot initialise StableLM's norms that have no bias")
    try:
        model = open_packed(path)
    except ValueError as error:
        assert "Upgrade transformers" in str(error)
        pytest.skip(str(error))
    (fields, tensors), (new_fields, new_tensors) = contents_of(path), contents_of(export_gguf(model, tmp_path))
    assert new_fields.items() >= {key: value for key, value in fields.items() if key != "general.file_type"}.items()
    assert list(new_tensors) == list(tensors)
    for name, (kind, shape, content) in tensors.items():
        if kind.name in ("F32", "F16"):  # a norm has had 1 taken off and added again
            found, expected = (
                torch.frombuffer(bytearray(each), dtype=torch.float32 if own.name == "F32" else torch.float16)
                for own, _, each in (new_tensors[name], tensors[name])
            )
            assert torch.allclose(found.float(), expected.float(), rtol=1e-6, atol=1e-7), name
        else:
            assert new_tensors[name] == (kind, shape, content), name


def test_a_file_of_floats_is_quantized_under_its_own_metadata(tmp_path):
    source = edited(SAVED / "qwen2moe.gguf", tmp_path / "dense.gguf", to_floats)
    model = open_packed(source, quantization_config=QuantConfig(export_format="gguf", int8_activations=False))
    path = export_gguf(model, tmp_path / "out")
    assert "IQ4_NL" in types_in(path).values()
    assert relative_error(open_packed(path)(TOKENS % 100).logits, model(TOKENS % 100).logits) < 2e-5


def test_a_file_takes_an_adapter_that_is_trained_and_merged_and_goes_out_again(runnable, tmp_path):
    peft = pytest.importorskip("peft")
    first = export_gguf(for_gguf(runnable(**WIDE), codebook="q4_k_m"), tmp_path / "first")
    model = peft.get_peft_model(open_packed(first), peft.LoraConfig(target_modules="all-linear"))
    optimiser = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=3e-3)
    losses = []
    for _ in range(10):
        losses.append(model(TOKENS, labels=TOKENS).loss)
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    with pytest.raises(ValueError, match="Merge or unload them first"):
        export(model, tmp_path / "second", "gguf")
    merged = model.merge_and_unload()
    second = export_gguf(merged, tmp_path / "second")
    assert second.name == first.name == "model-Q4_K_M.gguf" and types_in(second) == types_in(first)
    assert relative_error(run(open_packed(second)), run(merged.eval())) < 2e-5
    assert open_packed(second)(TOKENS, labels=TOKENS).loss < 0.6 * losses[0]
