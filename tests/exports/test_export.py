import json
import shutil
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file
from support.foreign import SIZES, assert_same_weights, peer_checkpoint
from support.models import load, logits, quantize, read_config, relative_error
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from hf_quant_plugin import QuantConfig, export
from hf_quant_plugin.compat.loader import HAS_CONVERSIONS
from hf_quant_plugin.config import with_options
from hf_quant_plugin.exports import exporting, writing
from hf_quant_plugin.exports.sources import Sources
from hf_quant_plugin.integration.export_format import resolve_options
from hf_quant_plugin.integration.plan import make_plan
from hf_quant_plugin.tensor.scheme import Scheme
from hf_quant_plugin.tensor.weight import blank_weight

FORMATS = ["compressed-tensors", "gptq", "awq", "hqq"]
MIXED = {"overrides": {"layers.1.mlp": {"bits": 8, "group_size": 16}}, "skip": "layers.0.self_attn.o_proj"}


def packed(folder, **options):
    return quantize(folder, **{"method": "rtn", "group_size": 32, "fuse": False, **options})


def check_plan(folder, format, **options):
    architecture = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(architecture)
    config = QuantConfig(**{"method": "rtn", **({} if "codebook" in options else {"group_size": 32}), **options})
    config = resolve_options(with_options(config, export_format=format))
    exporting.check_plan(model, config, make_plan(model, config), Sources())


def assert_comes_back(model, folder, format):
    export(model, folder, format=format)
    back, info = load(folder, dtype="auto", quantization_config=QuantConfig(fuse=False), output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert_same_weights(model, back)
    assert relative_error(logits(back), logits(model)) < 1e-6
    return back


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {}) for format in FORMATS),
        *((format, {"symmetric": True, "group_size": -1}) for format in FORMATS),
        *((format, MIXED) for format in ("compressed-tensors", "gptq", "hqq")),
        *(("compressed-tensors", options) for options in ({"bits": 3}, {"bits": 7}, {"embedding_bits": 6})),
        *(("gptq", options) for options in ({"bits": 2}, {"bits": 3, "group_size": 64})),
        *(("hqq", {"method": "hqq", "bits": bits}) for bits in (1, 2, 3, 5)),
    ],
    ids=str,
)
def test_an_export_comes_back_with_the_same_codes(format, options, tiny, tmp_path):
    source = tiny(**{**SIZES, "attention_bias": True, "tie_word_embeddings": True})
    assert_comes_back(packed(source, **options), tmp_path / "new" / "folder", format)


@pytest.mark.parametrize("format", FORMATS)
def test_experts_go_out_one_by_one(format, tiny, tmp_path):
    assert_comes_back(packed(tiny("mixtral", hidden_size=64)), tmp_path, format)
    names = load_file(tmp_path / "model.safetensors")
    assert any(name.startswith("model.layers.1.block_sparse_moe.experts.7.w3.") for name in names)
    assert "block_sparse_moe.gate" in json.dumps(read_config(tmp_path)["quantization_config"]).replace("\\", "")


@pytest.mark.skipif(not HAS_CONVERSIONS, reason="transformers 4 cannot stack them again")
@pytest.mark.parametrize(("kind", "block"), [("granitemoe", "block_sparse_moe"), ("llama4_text", "feed_forward")])
def test_experts_that_are_published_stacked_go_out_one_by_one_too(kind, block, tiny, tmp_path, caplog):
    model = packed(tiny(kind, intermediate_size=64), symmetric=True)
    assert_comes_back(model, tmp_path, "compressed-tensors")
    assert "only as dense stacks" in caplog.text and "vLLM" not in caplog.text
    experts = f"model.layers.1.{block}.experts"
    gate, up = model.get_submodule(f"{experts}.packed_gate_up_proj").expert(3).qweight.chunk(2)
    tensors = load_file(tmp_path / "model.safetensors")
    assert torch.equal(tensors[f"{experts}.3.gate_proj.weight_packed"], gate)
    assert torch.equal(tensors[f"{experts}.3.up_proj.weight_packed"], up)


def test_conv1d_layers_go_to_gptq_only(tiny, tmp_path):
    model = packed(tiny("gpt2"))
    for format in ("awq", "hqq", "compressed-tensors"):
        with pytest.raises(ValueError, match=r"is a Conv1D.*'gptq', 'gguf' or 'onnx'"):
            export(model, tmp_path, format=format)
    assert_comes_back(model, tmp_path, "gptq")


@pytest.mark.parametrize(
    ("name", "holders"),
    {
        "awq-gemm-g64": FORMATS,
        "compressed-tensors-4bit-asym": FORMATS,
        "gptq-4bit-g32-sym": FORMATS,
        "gptq-3bit-g32": ["compressed-tensors", "gptq", "hqq"],
        "gptq-v2-2bit": ["compressed-tensors", "gptq", "hqq"],
        "gptq-4bit-g32-asym-actorder": ["gptq"],
        "hqq-4bit-g64": ["hqq"],
        "hqq-3bit-axis0": ["hqq"],
    }.items(),
)
def test_an_import_goes_to_each_format_that_holds_it(name, holders, tmp_path):
    source = peer_checkpoint(name)
    model = load(source, quantization_config=QuantConfig(fuse=False))
    for format in FORMATS:
        if format not in holders:
            with pytest.raises(ValueError, match=f"Cannot export to '{format}' without loss"):
                export(model, tmp_path / format, format=format)
            continue
        export(model, tmp_path / format, format=format)
        assert_same_weights(model, load(tmp_path / format, quantization_config=QuantConfig(fuse=False)))
        if name.startswith(format):  # then they are the very tensors that the other library wrote
            ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path / format, source))
            assert ours.keys() == theirs.keys()
            differing = [key for key, tensor in theirs.items() if not torch.equal(ours[key], tensor)]
            in_v2_now = ["qzeros"] if name in ("gptq-3bit-g32", "gptq-4bit-g32-asym-actorder") else []
            assert all(key.endswith(("round_zero", "compute_dtype", "head.weight", *in_v2_now)) for key in differing)


@pytest.mark.parametrize(
    ("format", "options", "advice"),
    [
        ("compressed-tensors", {"method": "sinq"}, "input scale.*method='rtn'.*'onnx'"),
        ("gptq", {"method": "hqq"}, "zero points.*method='rtn'"),
        ("gptq", {"bits": 5}, "bits=2 or 3 or 4 or 8"),
        ("awq", {"bits": 8}, "bits=4"),
        ("hqq", {"bits": 7}, "bits=1 or"),
        ("compressed-tensors", {"group_size": 64}, "96 inputs.*group_size=32"),
        ("awq", {"overrides": {"down_proj": {"group_size": 16}}}, "one group size.*overrides"),
        ("gptq", {"embedding_bits": 8}, "embedding_bits"),
        *((format, {"codebook": "nf4"}, "'nf4' codebook.*save_pretrained") for format in ("compressed-tensors", "hqq")),
        *((format, {"codebook": "mxfp4"}, "'mxfp4' codebook.*'compressed-tensors'") for format in ("gptq", "awq")),
        ("compressed-tensors", {"codebook": "fp8", "method": "sinq"}, "input scale.*'rtn', 'gptq' or 'tuned'.$"),
        ("exl2", {}, "must be one of compressed-tensors, gptq"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_with_the_setting(format, options, advice, tiny, tmp_path):
    with pytest.raises(ValueError, match=advice):
        export(packed(tiny(**SIZES), **options), tmp_path / "out", format=format)
    assert not list(tmp_path.iterdir())


def test_blank_weights_can_be_checked_before_any_work():
    weights = {"a": blank_weight(100, 96, Scheme(4, 32), has_input_scale=False)}
    exporting.check("compressed-tensors", weights)
    for format, advice in {"awq": "a has 100 outputs", "gptq": "a is 100 x 96"}.items():
        with pytest.raises(ValueError, match=advice):
            exporting.check(format, weights)


@pytest.mark.parametrize(
    ("kind", "format", "options", "advice"),
    [
        ("mixtral", "compressed-tensors", {"codebook": "nvfp4"}, None),
        ("mixtral", "awq", {"overrides": {"experts": {"group_size": 16}}}, "one group size"),
        ("mixtral", "gptq", {"overrides": {"experts": {"bits": 5}}}, r"experts\.0\.w. has 5 bits"),
        ("gpt_oss", "compressed-tensors", {"codebook": "fp8"}, "do not store such weights as linear layers"),
        ("granitemoe", "onnx", {}, "stack of experts"),
        ("gpt2", "compressed-tensors", {}, "is a Conv1D"),
        ("llama", "compressed-tensors", {"codebook": "mxfp4"}, "100 inputs, which are not whole mxfp4 groups"),
        ("llama", "onnx", {"codebook": "nvfp4"}, "'nvfp4' codebook"),
    ],
)
def test_a_plan_is_refused_before_any_weight_is_read(kind, format, options, advice, tiny):
    if format == "onnx":
        pytest.importorskip("onnxruntime")
    with pytest.raises(ValueError, match=advice) if advice else nullcontext():
        check_plan(tiny(kind), format, **options)


def test_a_plan_gets_the_warnings_that_its_export_would(tiny, caplog):
    check_plan(tiny("mixtral"), "compressed-tensors", skip="k_proj")
    assert "zero points of experts" in caplog.text and "one scheme for q_proj" in caplog.text


@pytest.mark.parametrize(
    ("format", "options", "warning"),
    [
        ("compressed-tensors", {}, None),
        ("awq", {}, None),
        ("gptq", {"symmetric": True}, None),
        ("gptq", {}, "symmetric=True"),
        ("hqq", {}, "does not read HQQ"),
        ("compressed-tensors", {"group_size": 16}, "group_size of 32"),
        ("compressed-tensors", {"skip": "k_proj"}, "one scheme for q_proj, k_proj, v_proj"),
    ],
)
def test_it_warns_where_vllm_would_not_serve_the_result(format, options, warning, tiny, tmp_path, caplog):
    export(packed(tiny(**SIZES), **options), tmp_path, format=format)
    assert warning in caplog.text if warning else "vLLM" not in caplog.text


def test_a_large_model_is_sharded_and_the_model_is_unchanged(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_SHARD_BYTES", 20_000)
    model = packed(tiny(**SIZES), dtype=torch.bfloat16)
    before = model.config.to_dict()
    assert assert_comes_back(model, tmp_path, "awq").dtype == torch.bfloat16
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
    assert model.config.to_dict() == before and "hf_quant_plugin" not in (tmp_path / "config.json").read_text()


def test_the_tokenizer_and_rope_go_along_in_forms_that_transformers_4_reads(tiny, tmp_path, caplog):
    export(packed(tiny(**SIZES)), tmp_path / "bare", format="awq")
    assert "no tokenizer" in caplog.text
    scaling = {"rope_type": "linear", "factor": 2.0}
    dense = load(tiny(**SIZES))
    settings = {key: value for key, value in dense.config.to_dict().items() if key != "rope_parameters"}
    dense.config = type(dense.config)(**{**settings, "rope_theta": 5e5, "rope_scaling": dict(scaling)})
    dense.save_pretrained(tmp_path / "repo" / "sub")
    vocabulary = Tokenizer(WordLevel({"a": 0, "b": 1, "<unk>": 2}, unk_token="<unk>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary, chat_template="{{ 1 }}")
    tokenizer.save_pretrained(tmp_path / "repo" / "sub")
    (tmp_path / "repo" / "sub" / "preprocessor_config.json").write_text("{}")
    options = {"subfolder": "sub", "quantization_config": QuantConfig(method="rtn", group_size=32, fuse=False)}
    assert_comes_back(type(dense).from_pretrained(tmp_path / "repo", **options), out := tmp_path / "out", "awq")
    again = AutoTokenizer.from_pretrained(out)
    assert again("b").input_ids == [1] and again.chat_template == "{{ 1 }}"
    assert json.loads((out / "tokenizer_config.json").read_text())["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert (read_config(out)["rope_theta"], read_config(out)["rope_scaling"]) == (5e5, scaling)
    assert (out / "preprocessor_config.json").exists()


def test_a_fused_model_exports_as_an_unfused_one(tiny, tmp_path):
    for fuse in (False, True):
        export(packed(tiny(**SIZES), fuse=fuse), tmp_path / str(fuse), format="compressed-tensors")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "True" / name).read_bytes() == (tmp_path / "False" / name).read_bytes()


def test_a_model_whose_folder_is_gone_still_exports(tiny, tmp_path):
    model = packed(shutil.copytree(tiny(**SIZES), tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    assert_comes_back(model, tmp_path / "out", "gptq")


def test_a_dense_model_or_one_with_adapters_is_refused(tiny, tmp_path):
    with pytest.raises(ValueError, match="no packed layer"):
        export(load(tiny()), tmp_path, format="gptq")
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(packed(tiny(**SIZES)), peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="adapters"):
        export(model, tmp_path, format="gptq")
    assert_comes_back(model.merge_and_unload(), tmp_path, "gptq")
