"""What an export's config tells each reader. The names asked about are those that vLLM 0.35 gives its layers."""

import re

import pytest
from support.foreign import SIZES
from support.models import quantize, read_config
from support.multimodal import quantize_qwen_vl, save_qwen_vl

from hf_quant_plugin import export
from hf_quant_plugin.formats import exporters
from hf_quant_plugin.formats.contents import Contents, PackedLayer
from hf_quant_plugin.formats.settings import Rounding

CT = "compressed-tensors"
QKV = "language_model.model.layers.0.self_attn.qkv_proj"


@pytest.fixture(scope="module")
def qwen_vl(tmp_path_factory):
    return save_qwen_vl(tmp_path_factory.mktemp("qwen_vl"))


def packed(folder, **options):
    return quantize(folder, **{"method": "rtn", "group_size": 32, "symmetric": True, "fuse": False, **options})


def settings_of(model, folder, format):
    export(model, folder / format, format)
    return read_config(folder / format)["quantization_config"]


def awq_bits(settings, name):
    return None if any(entry in name for entry in settings["modules_to_not_convert"]) else 4


def gptq_bits(settings, name):
    for pattern, changes in settings.get("dynamic", {}).items():
        if re.match(pattern[2:], name):
            return changes["bits"] if pattern.startswith("+:") else None
    return settings["bits"]


def compressed_tensors_bits(settings, name, class_name="Linear"):
    def is_named(targets):
        return any(re.match(each[3:], name) if each.startswith("re:") else each == name for each in targets)

    groups = list(settings["config_groups"].values())
    found = [group for group in groups if is_named(group["targets"])]
    found += [group for group in groups if class_name in group["targets"]]
    return found[0]["weights"]["num_bits"] if found and not is_named(settings["ignore"]) else None


def bits_of_experts(model, folder, format, experts, first_layer):
    """vLLM asks about the set, or in compressed-tensors about a layer of its first expert."""
    settings = settings_of(model, folder, format)
    names = [f"model.layers.{block}.{experts}" for block in (0, 1)]
    if format == CT:
        return [compressed_tensors_bits(settings, f"{name}.0.{first_layer}") for name in names]
    return [{"awq": awq_bits, "gptq": gptq_bits}[format](settings, name) for name in names]


def test_a_dense_vision_tower_catches_no_layer_of_the_language_model(qwen_vl, tmp_path, caplog):
    model = quantize_qwen_vl(qwen_vl, skip="visual")
    settings = settings_of(model, tmp_path, "awq")
    assert awq_bits(settings, QKV) == awq_bits(settings, "language_model.model.layers.0.mlp.gate_up_proj") == 4
    for name in ("blocks.0.attn.qkv", "blocks.0.mlp.gate_up_proj", "merger.mlp.0"):
        assert awq_bits(settings, f"model.visual.{name}") is None
    assert compressed_tensors_bits(settings_of(model, tmp_path, CT), "model.visual.any.inner.name") is None
    assert "export:" not in caplog.text


def test_overrides_reach_a_multimodal_models_layers_under_each_name(qwen_vl, tmp_path, caplog):
    model = quantize_qwen_vl(qwen_vl, symmetric=True, overrides={"self_attn": {"bits": 8}})
    settings = settings_of(model, tmp_path, CT)
    assert compressed_tensors_bits(settings, "model.language_model.layers.0.self_attn.q_proj") == 8
    assert compressed_tensors_bits(settings, "model.language_model.layers.0.mlp.up_proj") == 4
    settings = settings_of(model, tmp_path, "gptq")
    assert gptq_bits(settings, QKV) == gptq_bits(settings, "model.language_model.layers.0.self_attn.q_proj") == 8
    assert gptq_bits(settings, "visual.blocks.0.attn.qkv") == 4
    assert "name visual in skip" in caplog.text


@pytest.mark.parametrize(
    ("kind", "skip", "first_layer", "expected"),
    [("granitemoe", "block_sparse_moe", "gate_proj", [None, None]), ("mixtral", "layers.0.*experts", "w1", [None, 4])],
)
def test_dense_experts_are_listed_as_a_set(kind, skip, first_layer, expected, tiny, tmp_path):
    model = packed(tiny(kind, hidden_size=64), skip=skip)
    for format in (CT, "gptq", "awq"):
        assert bits_of_experts(model, tmp_path, format, "block_sparse_moe.experts", first_layer) == expected, format


@pytest.mark.parametrize(("pattern", "expected"), [("layers.1.*experts", [4, 8]), ("experts", [8, 8])])
def test_experts_keep_their_own_scheme(pattern, expected, tiny, tmp_path, caplog):
    model = packed(tiny("mixtral", hidden_size=64), overrides={pattern: {"bits": 8}})
    for format in (CT, "gptq"):
        assert bits_of_experts(model, tmp_path, format, "block_sparse_moe.experts", "w2") == expected, format
    settings = read_config(tmp_path / CT)["quantization_config"]
    assert compressed_tensors_bits(settings, "model.layers.1.self_attn.q_proj") == 4
    assert "vLLM" not in caplog.text and ("one scheme for all experts" in caplog.text) == (pattern != "experts")


def test_a_packed_embedding_is_targeted_by_its_class_and_other_tables_are_not(tiny, tmp_path):
    settings = settings_of(packed(tiny("bert", intermediate_size=64), embedding_bits=8), tmp_path, CT)
    assert compressed_tensors_bits(settings, "", "Embedding") == 8
    assert compressed_tensors_bits(settings, "bert.embeddings.position_embeddings", "Embedding") is None


def test_a_packed_head_is_targeted_inside_a_language_model_too(tiny, tmp_path):
    settings = settings_of(packed(tiny(**SIZES), embedding_bits=8), tmp_path, CT)
    assert [compressed_tensors_bits(settings, name, None) for name in ("lm_head", "language_model.lm_head")] == [8, 8]


def layer(bits=4, symmetric=True, kind="linear", group_size=64, **others):
    return PackedLayer(kind, 128, Rounding(bits, group_size, symmetric), False, False, **others)


UP, DOWN, OTHER = "layers.0.mlp.experts.0.up_proj", "layers.0.mlp.experts.0.down_proj", "layers.0.attn.o_proj"


@pytest.mark.parametrize(
    ("format", "layers", "dense", "warning"),
    [
        (CT, {UP: layer(), DOWN: layer(), OTHER: layer(8)}, [], None),
        (CT, {UP: layer(symmetric=False)}, [], "transformers .* zero points of experts; .*symmetric=True"),
        (CT, {UP: layer(group_size=16, codebook="nvfp4")}, [], "transformers .* global scales .*mxfp4"),
        (CT, {UP: layer(8, group_size=-1, codebook="fp8")}, [], "round the inputs of its FP8 experts"),
        (CT, {OTHER: layer()}, [UP, DOWN], "transformers .* dense experts"),
        (CT, {UP: layer(), DOWN: layer(8)}, [], "vLLM .* one scheme for all the layers of a block's experts"),
        ("gptq", {UP: layer()}, [DOWN], "vLLM .* one scheme for all the layers of a block's experts"),
        (CT, {"embed": layer(symmetric=False, kind="embedding")}, [], "vLLM .* embeddings .*symmetric=True"),
        (CT, {"embed": layer(6, kind="embedding")}, [], "vLLM .* 2, 4 or 8 bits"),
        (CT, {"embed": layer(kind="embedding")}, [], r"transformers .*dequantize=True"),
        (CT, {"embed": layer(8, kind="embedding"), OTHER: layer()}, [], "transformers .* leave embedding_bits out"),
        (CT, {OTHER: layer(8, codebook="fp8")}, [], "vLLM .*group_size=-1"),
        (CT, {OTHER: layer(group_size=32, codebook="mxfp4")}, [], "transformers .*dtype=torch.bfloat16"),
        (CT, {"a.q_a_proj": layer(8), "a.kv_a_proj_with_mqa": layer()}, [], "vLLM .* one scheme for q_a_proj"),
        ("awq", {"layers.0.mlp.gate_proj": layer()}, ["layers.0.mlp.gate"], "vLLM .* takes both for dense"),
        ("gptq", {OTHER: layer()}, ["lm_head"], None),
        ("gptq", {OTHER: layer()}, ["layers.0.mlp.down_proj"], "transformers .*GPTQModel.load"),
        ("gptq", {OTHER: layer(), "layers.1.attn.o_proj": layer(8)}, [], "transformers .*GPTQModel.load"),
        *((format, {UP: layer()}, [], "transformers .* does not unpack experts") for format in ("gptq", "awq", "hqq")),
    ],
)
def test_what_a_reader_would_reject_gets_a_warning_with_the_fix(format, layers, dense, warning):
    said = "\n".join(exporters()[format].encoder.reader_warnings(Contents(layers, dense, dtype=None)))
    assert re.search(warning, said) if warning else not said
