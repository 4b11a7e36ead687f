"""Another library's checkpoint in which one tensor is lost or has the wrong dtype."""

import re

import pytest
import torch
from safetensors.torch import load_file
from support.foreign import PEERS, SIZES, awq_layer, gptq_layer, gptq_settings, random_layer, words, write_foreign
from support.models import edited_copy, load, logits, quantize, relative_error
from transformers import AutoConfig, AutoModelForCausalLM

from hf_quant_plugin import QuantConfig, export
from hf_quant_plugin.formats.foreign import describe
from hf_quant_plugin.integration.reading import Reading

DOWN = "model.layers.1.mlp.down_proj"
EXPERT = "model.layers.1.block_sparse_moe.experts.3.w2"
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.int32, torch.uint8]


def reader_of(folder):
    """Returns a function that reads tensors as those of this checkpoint. It is much quicker than a whole load."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    foreign = describe(folder)
    return lambda tensors: Reading(model, foreign, tensors, None).weights


def imported(folder):
    return load(folder, dtype=torch.float32, quantization_config=QuantConfig(int8_activations=False, fuse=False))


def without(key):
    return lambda tensors: tensors.pop(key)


def assert_damage_is_found(folder, layer, optional=()):
    """Each lost tensor is named. So is each retyped one, unless its new dtype gives the very same weights."""
    read, tensors = reader_of(folder), load_file(folder / "model.safetensors")
    # Two layers are enough, or the experts of one stack.
    tensors = {key: each for key, each in tensors.items() if re.search(r"down_proj|layers\.1\..*\.w2\.", key)}
    whole = read(tensors)

    def assert_same(found):
        assert found.keys() == whole.keys() and all(weight.equals(whole[name]) for name, weight in found.items())

    keys = [key for key in tensors if key.startswith(f"{layer}.")]
    assert len(keys) >= 3
    for key in keys:
        others, tensor = {name: each for name, each in tensors.items() if name != key}, tensors[key]
        if key.endswith(optional):
            assert_same(read(others))
        else:
            with pytest.raises(ValueError, match=re.escape(f"{key} is missing")):
                read(others)
        for dtype in DTYPES:
            if dtype == tensor.dtype or (dtype.is_floating_point and tensor.is_floating_point()):
                continue  # scales may be floats of any width
            try:
                found = read({**others, key: tensor.to(dtype)})
            except ValueError as error:
                assert key in str(error)
            else:
                assert key.endswith("nbits") or not (dtype.is_floating_point or tensor.is_floating_point()), key
                assert_same(found)


@pytest.mark.parametrize("name", PEERS)
def test_damage_to_each_tensor_of_a_peers_layer_is_found(name):
    assert_damage_is_found(PEERS[name], DOWN, optional=() if "actorder" in name else ("g_idx",))


@pytest.mark.parametrize("format", ["compressed-tensors", "awq", "hqq", "gptq"])
def test_damage_to_each_tensor_of_an_expert_is_found(format, tiny, tmp_path):
    source = tiny("mixtral", hidden_size=64, num_local_experts=4)
    if format == "gptq":
        write_foreign(source, tmp_path, gptq_settings(desc_act=True), lambda _, shape: gptq_layer(shape, seed=0))
    else:
        export(quantize(source, method="rtn", group_size=32, fuse=False), tmp_path, format=format)
    assert_damage_is_found(tmp_path, EXPERT)


@pytest.mark.parametrize("change", ["lose", "retype"])
@pytest.mark.parametrize("key", ["model.norm.weight", "lm_head.weight", "model.layers.1.self_attn.q_proj.bias"])
def test_damage_to_a_dense_tensor_is_found(key, change, tiny, tmp_path):
    write_foreign(
        tiny(**{**SIZES, "attention_bias": True}), tmp_path / "a", gptq_settings(), lambda _, s: gptq_layer(s)
    )
    edit = without(key) if change == "lose" else lambda tensors: tensors.update({key: tensors[key].int()})
    with pytest.raises(ValueError, match=re.escape(key)):
        imported(edited_copy(tmp_path / "a", tmp_path / "b", edit))


def test_a_lost_g_idx_is_known_from_the_config_or_from_the_other_layers(tiny, tmp_path):
    def lose_all(tensors):
        for key in [key for key in tensors if key.endswith("g_idx")]:
            del tensors[key]

    with pytest.raises(ValueError, match=r"g_idx is missing .* desc_act=true"):
        imported(edited_copy(PEERS["gptq-4bit-g32-asym-actorder"], tmp_path / "a", lose_all))
    write_foreign(tiny(**SIZES), tmp_path / "b", gptq_settings(), lambda _, shape: gptq_layer(shape, seed=0))
    with pytest.raises(ValueError, match=rf"{DOWN}\.g_idx is missing .* other layers"):
        imported(edited_copy(tmp_path / "b", tmp_path / "c", without(f"{DOWN}.g_idx")))


@pytest.mark.parametrize(
    "settings",
    [
        gptq_settings(desc_act=None),  # as the oldest configs are
        gptq_settings(desc_act=True, static_groups=True),
        gptq_settings(desc_act=True, group_size=-1),
    ],
    ids=["unstated", "static groups", "per channel"],
)
def test_g_idx_is_not_needed_where_it_says_nothing(settings, tiny, tmp_path):
    def layer(_, shape):
        tensors, dense = gptq_layer(shape, group_size=settings["group_size"])
        del tensors["g_idx"]
        return tensors, dense

    expected = write_foreign(tiny(**SIZES), tmp_path, settings, layer)
    assert relative_error(logits(imported(tmp_path)), expected) < 1e-5


def test_words_of_another_dtype_than_the_config_states_are_refused():
    folder = PEERS["gptq-4bit-g32-sym"]
    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"{DOWN}.{leaf}": tensors[f"{DOWN}.{leaf}"].long() for leaf in ("qweight", "qzeros")}
    with pytest.raises(ValueError, match=rf"{DOWN}\.qweight is torch.int64; this layout has torch.int32\."):
        reader_of(folder)(tensors)


@pytest.mark.parametrize("target", [DOWN, r"re:.*\.1\.mlp\.down_proj$"])
@pytest.mark.parametrize(
    ("leaf", "weights"), [("weight_zero_point", {"symmetric": False}), ("weight_g_idx", {"actorder": "group"})]
)
def test_a_layers_group_says_which_optional_tensors_it_needs(leaf, weights, target, tiny, tmp_path):
    """The two groups have the same bits and group size, so the shapes cannot tell them apart."""

    def layer(name, shape):
        is_named = name == DOWN
        codes, scale, zero, group_of, _ = random_layer(
            shape, 4, 32, 0, seed=0 if is_named and "g_idx" in leaf else None
        )
        zero = zero if is_named and "zero" in leaf else torch.full_like(zero, 8)
        tensors = {"weight_packed": words(codes, 4), "weight_scale": scale, "weight_shape": torch.tensor(shape)}
        if is_named:
            tensors[leaf] = words(zero.T, 4).T if "zero" in leaf else group_of.int()
        return tensors, (codes - zero[:, group_of]) * scale.float()[:, group_of]

    usual = {"num_bits": 4, "group_size": 32, "symmetric": True}
    groups = {"a": {"targets": ["Linear"], "weights": usual}, "b": {"targets": [target], "weights": usual | weights}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    expected = write_foreign(tiny(**SIZES), tmp_path / "a", settings, layer)
    assert relative_error(logits(imported(tmp_path / "a")), expected) < 1e-5
    with pytest.raises(ValueError, match=rf"{DOWN}\.{leaf} is missing"):
        imported(edited_copy(tmp_path / "a", tmp_path / "b", without(f"{DOWN}.{leaf}")))


def test_a_lost_activation_scale_is_known_from_the_other_blocks(tiny, tmp_path):
    write_foreign(tiny("falcon"), tmp_path / "a", {"quant_method": "awq", "group_size": 32}, lambda _, s: awq_layer(s))
    only_first = {"transformer.h.0.mlp.act.scales": torch.rand(384) + 0.5}
    with pytest.raises(ValueError, match=r"transformer\.h\.1\.mlp\.act\.scales is missing"):
        imported(edited_copy(tmp_path / "a", tmp_path / "b", lambda tensors: tensors.update(only_first)))


def test_hqq_codes_that_are_viewed_as_floats_must_keep_the_compute_dtype():
    folder = PEERS["hqq-3bit-axis0"]
    read, tensors = reader_of(folder), load_file(folder / "model.safetensors")
    viewed = tensors[f"{DOWN}.W_q"].view(torch.float16)
    flagged = tensors | {f"{DOWN}.view_as_float": torch.tensor(1, dtype=torch.uint8)}
    assert read(flagged | {f"{DOWN}.W_q": viewed})[DOWN].equals(read(tensors)[DOWN])
    with pytest.raises(ValueError, match=rf"{DOWN}\.W_q is torch.bfloat16"):
        read(flagged | {f"{DOWN}.W_q": viewed.bfloat16()})


def test_a_tied_head_that_lost_its_codes_does_not_fall_back_on_the_embeddings(tiny, tmp_path):
    source = tiny(**{**SIZES, "vocab_size": 128, "tie_word_embeddings": True})
    write_foreign(source, tmp_path / "a", gptq_settings(lm_head=True), lambda _, shape: gptq_layer(shape))
    head = {f"lm_head.{leaf}": t.contiguous() for leaf, t in gptq_layer((128, 64))[0].items() if leaf != "qweight"}
    with pytest.raises(ValueError, match=r"lm_head\.qweight is missing"):
        imported(edited_copy(tmp_path / "a", tmp_path / "b", lambda tensors: tensors.update(head)))
