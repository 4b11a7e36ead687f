import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.foreign import (
    DATA,
    PEERS,
    SIZES,
    assert_same_weights,
    awq_layer,
    gptq_layer,
    gptq_settings,
    needs_data,
    random_layer,
    stored_weights,
    words,
    write_foreign,
)
from support.mock_hub import mock_hub
from support.models import IDS, edited_copy, load, logits, quantize, read_config, relative_error, run_python
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, GPTQConfig
from transformers.quantizers.auto import AutoHfQuantizer

from hf_quant_plugin import QuantConfig, fusion
from hf_quant_plugin.compat.loader import HAS_CONVERSIONS
from hf_quant_plugin.formats.foreign import describe

DOWN = "model.layers.1.mlp.down_proj"


def imported(folder, **options):
    return quantize(folder, **{"int8_activations": False, "fuse": False, **options})


def assert_gives(folder, expected):
    model = imported(folder)
    assert relative_error(logits(model), expected) < 1e-5
    return model


@pytest.fixture(scope="module")
def gptq(tiny, tmp_path_factory):
    """An act-order checkpoint, and its logits."""
    folder = tmp_path_factory.mktemp("gptq")
    settings = gptq_settings(desc_act=True)
    return folder, write_foreign(tiny(**SIZES), folder, settings, lambda _, shape: gptq_layer(shape, seed=0))


@pytest.mark.parametrize("name", PEERS)
def test_a_checkpoint_of_another_library_gives_its_logits_and_saves(name, tmp_path):
    folder = PEERS[name]
    expected = load_file(folder / "expected.safetensors")
    model, info = load(
        folder, dtype=torch.float32, quantization_config=QuantConfig(int8_activations=False), output_loading_info=True
    )
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert len(stored_weights(model)) == 14
    assert relative_error(model(expected["input_ids"]).logits, expected["logits"]) < 2e-6
    model.save_pretrained(tmp_path)
    again = quantize(tmp_path, dtype=torch.bfloat16, fuse=False)
    assert_same_weights(model, again)
    with torch.no_grad():
        assert relative_error(again(expected["input_ids"]).logits, expected["logits"]) < 0.03
    assert relative_error(model.dequantize()(expected["input_ids"]).logits, expected["logits"]) < 2e-6


@needs_data
@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "awq-autoround-extra-keys": ("awq", "gemm", 4, 128, False, False),
        "awq-gemm-skip-leaves-and-prefixes": ("awq", "gemm", 4, 128, False, False),
        "awq-gemm-skip-visual": ("awq", "gemm", 4, 128, False, False),
        "awq-legacy-w-bit-keys": ("awq", "gemm", 4, 128, False, False),
        "compressed-tensors-labelled-awq": ("compressed-tensors", "pack-quantized", 4, 128, False, False),
        "compressed-tensors-labelled-gptq": ("compressed-tensors", "pack-quantized", 4, 128, True, False),
        "gptq-3bit-g128-actorder": ("gptq", "v1", 3, 128, True, True),
        "gptq-3bit-per-channel-embedded": ("gptq", "v1", 3, -1, True, True),
        "gptq-8bit-g128-actorder": ("gptq", "v1", 8, 128, True, True),
        "gptq-8bit-per-channel-actorder": ("gptq", "v1", 8, -1, True, True),
        "gptq-dynamic-skip-moe-gate": ("gptq", "v1", 4, 128, True, False),
        "gptq-gptqmodel7-nested-meta": ("gptq", "v1", 4, 128, True, False),
        "gptq-legacy-no-method-key": ("gptq", "v1", 4, 128, True, False),
        "gptq-optimum-extra-keys": ("gptq", "v1", 4, 128, True, False),
    }.items(),
)
def test_a_published_config_is_understood(name, expected):
    found = describe(json.loads((DATA / "configs" / f"{name}.json").read_text()))
    assert (found.format, found.variant, found.bits, found.group_size, found.symmetric, found.act_order) == expected


def compressed(weights=None, group=None, **changes):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32, **(weights or {})}, **(group or {})}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": group}, **changes}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (gptq_settings(checkpoint_format="marlin"), "marlin"),
        (gptq_settings(format="bitblas"), "bitblas"),
        (gptq_settings(format="gptq_p"), "gptq_p"),
        (gptq_settings(is_marlin_format=True), "is_marlin_format"),
        (gptq_settings(bits=5), "bits=5"),
        (gptq_settings(group_size="128"), "group_size='128'"),
        (gptq_settings(dynamic=[1]), "dynamic"),
        ({"quant_method": "awq", "version": "GEMV_FAST"}, "gemv_fast"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        (
            {
                "quant_method": "hqq",
                "quant_config": {"weight_quant_params": {"nbits": 4}, "zero_quant_params": {"nbits": 8}},
            },
            "zero_quant_params",
        ),
        ({"quant_method": "hqq"}, "quant_config"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed(weights={"strategy": "block"}), "block"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ({"quant_method": "aqlm"}, "aqlm"),
    ],
)
def test_an_unsupported_layout_is_refused_by_name(settings, named):
    with pytest.raises(ValueError, match=named):
        describe(settings)


def test_a_dense_or_native_folder_is_not_foreign(tiny, tmp_path):
    quantize(tiny(), method="rtn").save_pretrained(tmp_path)
    assert describe(tiny()) is None and describe(tmp_path) is None and describe(read_config(tiny())) is None


@pytest.mark.parametrize(
    ("bits", "group_size", "v2", "seed"), [(2, 32, True, 0), (3, 64, False, 0), (4, -1, True, None), (8, 64, False, 1)]
)
def test_gptq_at_each_width(bits, group_size, v2, seed, tiny, tmp_path):
    settings = gptq_settings(bits=bits, group_size=group_size, checkpoint_format="gptq_v2" if v2 else "gptq")
    layer = lambda _, shape: gptq_layer(shape, bits, group_size, v2, seed)  # noqa: E731
    assert_gives(tmp_path, write_foreign(tiny(**SIZES), tmp_path, settings, layer))


@pytest.mark.parametrize("quantizer", ["gptqmodel:7.7.0", None])
@pytest.mark.parametrize("word", [torch.int32, torch.int16])
def test_gptq_v1_with_zero_points_of_0(quantizer, word, tiny, tmp_path, caplog):
    def layer(_, shape):
        codes, scale, zero, _, dense = random_layer(shape, 4, 32, lowest_zero=0)
        whole = words(zero.T, 4).view(word) - (0x11111111 if word == torch.int32 else 0x1111)
        qzeros = whole if quantizer else words((zero.T - 1) % 16, 4).view(word)
        return {"qweight": words(codes, 4).view(word).T, "qzeros": qzeros, "scales": scale.T}, dense

    settings = gptq_settings(meta={"quantizer": [quantizer]})
    assert_gives(tmp_path, write_foreign(tiny(**SIZES), tmp_path, settings, layer))
    assert ("zero points of 0" in caplog.text) == (quantizer is None)


def test_dynamic_schemes_and_layers_left_dense_survive_a_save(tiny, tmp_path):
    def layer(name, shape):
        return None if name == DOWN else gptq_layer(shape, 8, 16) if "1.self_attn" in name else gptq_layer(shape)

    settings = gptq_settings(dynamic={r"+:.*\.1\.self_attn": {"bits": 8, "group_size": 16}})
    model = assert_gives(tmp_path / "a", write_foreign(tiny(**SIZES), tmp_path / "a", settings, layer))
    assert DOWN not in stored_weights(model)
    model.save_pretrained(tmp_path / "b")
    assert_same_weights(model, load(tmp_path / "b"))


def test_conv1d_layers_and_a_tied_head(tiny, tmp_path):
    layer = lambda _, shape: gptq_layer(shape, seed=0)  # noqa: E731
    model = assert_gives(tmp_path, write_foreign(tiny("gpt2"), tmp_path, gptq_settings(), layer, transposed=True))
    assert model.lm_head.weight is model.transformer.wte.weight


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_experts_stored_one_by_one(method, tiny, tmp_path):
    def layer(name, shape):
        if method == "awq":
            return awq_layer(shape)
        tensors, dense = gptq_layer(shape, seed=sum(map(ord, name[:-2])))  # w1 and w3 share an order
        return {**tensors, "bias": torch.zeros(shape[0])}, dense

    source, settings = tiny("mixtral", hidden_size=64), {"quant_method": method, "bits": 4, "group_size": 32}
    expected = write_foreign(source, tmp_path / "a", settings, layer)
    model = assert_gives(tmp_path / "a", expected)
    assert not any(p.is_floating_point() for name, p in model.named_parameters() if "experts" in name)
    assert not load(tmp_path / "a", quantization_config=QuantConfig(), output_loading_info=True)[1]["unexpected_keys"]
    model.save_pretrained(tmp_path / "b")
    assert_gives(tmp_path / "b", expected)

    def drop_one(tensors):
        for name in [name for name in tensors if "1.block_sparse_moe.experts.3.w1" in name]:
            del tensors[name]

    with pytest.raises(ValueError, match=r"layers\.1.*experts.*files whole"):
        imported(edited_copy(tmp_path / "a", tmp_path / "c", drop_one))


@pytest.mark.skipif(not HAS_CONVERSIONS, reason="transformers 4 cannot join a checkpoint's tensors")
def test_experts_cut_from_an_architecture_that_is_published_stacked(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_local_experts": 2, "head_dim": 16, "vocab_size": 123}
    config = AutoConfig.for_model("llama4_text", num_hidden_layers=1, num_attention_heads=8, **sizes)
    model = AutoModelForCausalLM.from_config(config).eval()
    stacks, cut = model.model.layers[0].feed_forward.experts, {}
    parts = zip(
        ("gate_proj", "up_proj", "down_proj"),
        (*stacks.gate_up_proj.data.chunk(2, -1), stacks.down_proj.data),
        strict=True,
    )
    for part, stack in parts:
        for number, matrix in enumerate(stack):
            tensors, dense = gptq_layer((64, 64))
            matrix.copy_(dense.T)
            cut |= {
                f"model.layers.0.feed_forward.experts.{number}.{part}.{k}": t.contiguous() for k, t in tensors.items()
            }
    model.save_pretrained(tmp_path / "a")

    def swap(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        tensors.update(cut)

    edited_copy(tmp_path / "a", tmp_path / "b", swap, lambda config: config.update(quantization_config=gptq_settings()))
    assert_gives(tmp_path / "b", logits(model))


def test_awq_activation_scales_are_applied(tiny, tmp_path):
    def layer(name, shape):
        tensors, dense = awq_layer(shape)
        return tensors, dense / divisor if name.endswith("4h_to_h") else dense

    divisor = (torch.rand(384) + 0.5).half()
    expected = write_foreign(tiny("falcon"), tmp_path / "a", {"quant_method": "awq", "group_size": 32}, layer)
    add = lambda tensors: tensors.update({f"transformer.h.{n}.mlp.act.scales": divisor.clone() for n in (0, 1)})  # noqa: E731
    assert_gives(edited_copy(tmp_path / "a", tmp_path / "b", add), expected)


def test_older_compressed_tensors_with_signed_zero_points_and_g_idx(tiny, tmp_path):
    def layer(_, shape):
        codes, scale, zero, group_of, dense = random_layer(shape, 4, 32, 0, seed=0)
        tensors = {"packed": words(codes, 4), "scale": scale, "shape": torch.tensor(shape), "g_idx": group_of.int()}
        return {f"weight_{leaf}": t for leaf, t in {**tensors, "zero_point": (zero - 8).char()}.items()}, dense

    settings = compressed({"symmetric": False, "actorder": "group"})
    assert_gives(tmp_path, write_foreign(tiny(**SIZES), tmp_path, settings, layer))


@pytest.mark.parametrize(("axis", "size"), [(1, 128), (1, 48), (0, 48), (0, 8)])
def test_hqq_groups_that_run_from_one_row_into_the_next(axis, size, tiny, tmp_path, caplog):
    def layer(name, shape):
        if "mlp" not in name:
            return None
        codes = torch.randint(16, shape, dtype=torch.uint8).view((-1, size) if axis else (size, -1))
        scale, zero = (torch.rand_like(codes.float().mean(axis, keepdim=True)) * most for most in (0.02, 15))
        high, low = codes.chunk(2)
        tensors = {"W_q": (high * 16 + low).view(torch.float16), "scale": scale, "zero": zero}  # view_as_float
        settings = {"shape": shape, "nbits": 4, "axis": axis, "packing": list(b"4bit_u8")}
        return tensors | {leaf: torch.tensor(v) for leaf, v in settings.items()}, ((codes - zero) * scale).view(shape)

    weights = {"weight_quant_params": {"nbits": 4, "group_size": size, "axis": axis}}
    settings = {"quant_method": "hqq", "quant_config": {"mlp.up_proj": weights, "self_attn.q_proj": None}}
    assert_gives(tmp_path, write_foreign(tiny(**SIZES), tmp_path, settings, layer))
    assert ("slow" in caplog.text) == (axis == 0)


@pytest.mark.parametrize("weights", ["gptq_model-4bit-32g.safetensors", "Wizard.no-act.safetensors", "shards", "x.bin"])
def test_as_autogptq_published_them(weights, gptq, tmp_path):
    """Only a side config, with legacy keys and a BOM; another file name; and biases of zero."""
    source, expected = gptq
    edited_copy(source, tmp_path, config=lambda config: config.pop("quantization_config"))
    side = {"w_bit": 4, "q_group_size": 32, "sym": False, "model_file_base_name": "x"}
    (tmp_path / "quantize_config.json").write_text(json.dumps(side), encoding="utf-8-sig")
    tensors = load_file(source / "model.safetensors")
    tensors |= {k[:-6] + "bias": torch.zeros(t.shape[1]) for k, t in tensors.items() if k.endswith(".scales")}
    (tmp_path / "model.safetensors").unlink()
    if weights == "shards":  # which part a layer's tensors
        files = {name: f"gptq-{number % 3}.safetensors" for number, name in enumerate(tensors)}
        for file in set(files.values()):
            save_file({name: tensors[name] for name in files if files[name] == file}, tmp_path / file)
        (tmp_path / "gptq.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    else:
        (torch.save if weights == "x.bin" else save_file)(tensors, tmp_path / weights)
    assert_gives(tmp_path, expected)
    with pytest.raises(OSError, match="no file named"):  # a call that does not ask for the plugin is as it was
        load(tmp_path)
    if weights.startswith("Wizard"):
        shutil.copy(tmp_path / weights, tmp_path / "other.safetensors")
        with pytest.raises(ValueError, match=r"several other weights files: Wizard.*other\.safetensors"):
            imported(tmp_path)


@pytest.mark.slow
def test_side_config_and_weights_are_found_on_a_hub_and_then_in_its_cache(gptq, tmp_path):
    config = read_config(gptq[0])
    files = {"quantize_config.json": config.pop("quantization_config"), "config.json": config}
    files = {name: json.dumps(settings).encode() for name, settings in files.items()}
    files["Old-7B.compat.no-act-order.safetensors"] = (gptq[0] / "model.safetensors").read_bytes()
    script = """
from transformers import AutoModelForCausalLM as Auto
from hf_quant_plugin import QuantConfig, report
for offline in (False, True):
    model = Auto.from_pretrained("a/old", quantization_config=QuantConfig(), local_files_only=offline)
    print("packed:", sum(layer.bits == 4 for layer in report(model).layers))
"""
    with mock_hub() as hub:
        hub.repos["a/old"] = files
        settings = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        assert run_python("-c", script, env={**os.environ, **settings}).count("packed: 14") == 2


def test_an_act_order_import_is_fused(gptq):
    model = imported(gptq[0], fuse=True)
    assert relative_error(logits(model), gptq[1]) < 1e-5
    notes = fusion.notes(model).values()
    assert len(notes) == 14 and not any("not fused" in note for note in notes)


def test_another_librarys_config_is_left_to_transformers():
    merged = AutoHfQuantizer.merge_quantization_configs(gptq_settings(), None)
    assert type(merged) is GPTQConfig and merged.bits == 4


def test_options_may_agree_with_the_checkpoint(gptq):
    passed = QuantConfig(method="gptq", bits=4, group_size=32, symmetric=False, skip="lm_head")
    before = dict(vars(passed))
    model = load(gptq[0], quantization_config=passed, device_map="cpu")
    assert model.config.quantization_config.method == "imported" and vars(passed) == before


@pytest.mark.parametrize(
    "option",
    [
        {"bits": 8},
        {"group_size": 64},
        {"symmetric": True},
        {"method": "awq"},
        {"skip": "down_proj"},
        {"embedding_bits": 8},
        {"calibration": ["text"]},
    ],
    ids=str,
)
def test_an_option_that_contradicts_the_checkpoint_is_an_error(option, gptq):
    with pytest.raises(ValueError, match=rf"{next(iter(option))}.*already quantized"):
        imported(gptq[0], **option)


def _set(leaf, change):
    return lambda tensors: tensors.update({f"{DOWN}.{leaf}": change(tensors.get(f"{DOWN}.{leaf}"))})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_set("g_idx", lambda t: t + 1), "g_idx holds 3; the groups are 0 to 2"),
        (_set("g_idx", lambda t: t - 1), "g_idx holds -1"),
        (_set("g_idx", torch.zeros_like), "g_idx does not put 32 inputs in each group"),
        (_set("scales", lambda t: t[:2]), r"scales is \[2, 64\].*needs \[3, 64\]"),
        (_set("scales", lambda t: t / 0), "scales holds NaN or infinite"),
        (_set("qweight", lambda t: t.float()), "qweight is torch.float32"),
        (_set("bias", lambda _: torch.ones(64)), "bias is not zero"),
        (_set("lora_A", lambda _: torch.ones(2)), "lora_A is no part of the gptq layout"),
        (lambda tensors: tensors.pop(f"{DOWN}.qzeros"), "qzeros is missing"),
        (lambda tensors: tensors.pop(f"{DOWN}.qweight"), "qweight is missing"),
    ],
)
def test_a_damaged_layer_is_named(change, message, gptq, tmp_path):
    with pytest.raises(ValueError, match=rf"{DOWN}\.{message}"):
        imported(edited_copy(gptq[0], tmp_path, change))


def test_a_config_that_does_not_fit_the_tensors_is_an_error(gptq, tiny, tmp_path):
    with pytest.raises(ValueError, match="Are bits, group_size and layout in the config right"):
        imported(edited_copy(gptq[0], tmp_path / "a", config=lambda c: c["quantization_config"].update(bits=8)))
    with pytest.raises(ValueError, match=r"holds a \[64, 96\] matrix; the model needs \[64, 128\]"):
        imported(edited_copy(gptq[0], tmp_path / "b", config=lambda c: c.update(intermediate_size=128)))
    with pytest.raises(ValueError, match="no layer has a qweight"):
        imported(edited_copy(tiny(), tmp_path / "c", config=lambda c: c.update(quantization_config=gptq_settings())))
    as_v2 = _set("qzeros", lambda t: words(torch.full((3, 64), 8), 4))
    with pytest.raises(ValueError, match=r'off by one.*"gptq_v2"'):
        imported(edited_copy(gptq[0], tmp_path / "d", as_v2, lambda c: c["quantization_config"].update(sym=True)))


def test_the_base_model_loads_without_its_head(gptq):
    base = AutoModel.from_pretrained(gptq[0], quantization_config=QuantConfig())
    assert_same_weights(base, imported(gptq[0]).model)


def test_an_import_can_be_offloaded(gptq, tmp_path):
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    options = {"device_map": {**places, "model.layers.1": "disk"}, "offload_folder": tmp_path}
    model = load(gptq[0], quantization_config=QuantConfig(int8_activations=False), **options)
    assert model.get_submodule(DOWN).qweight.is_meta
    assert relative_error(logits(model), gptq[1]) < 1e-5


def test_an_import_trains_with_lora_as_its_dense_twin_does(gptq):
    peft = pytest.importorskip("peft")
    gradients = []
    for model in (imported(gptq[0]), imported(gptq[0]).dequantize()):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        model(IDS, labels=IDS).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert relative_error(*gradients) < 1e-4
