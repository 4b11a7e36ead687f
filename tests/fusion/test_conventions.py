"""Remote code in the calling conventions of older releases, against stock Llama with the same weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support.fusing import EXACT, PADDED, assert_close, generate, native_calls
from support.models import quantize
from transformers import AutoModelForCausalLM, DynamicCache

from hf_quant_plugin import QuantConfig, fusion

ERAS = ["4.34", "4.38", "4.38 static", "4.48"]


@pytest.fixture
def remote(tiny, tmp_path):
    def load(era, quirk=None, dtype=torch.float32, **options):
        folder = tmp_path / f"era{era[2:4]}"  # transformers keeps remote classes by the folder's name
        shutil.copytree(Path(__file__).parents[1] / "support" / "remote_llama", folder, dirs_exist_ok=True)
        shutil.copy(tiny(initializer_range=0.1) / "model.safetensors", folder)
        classes = {
            "AutoConfig": "configuration_era.EraConfig",
            "AutoModelForCausalLM": f"modeling_era.Model4{era[2:4]}",
        }
        settings = {"model_type": "era", "auto_map": classes, "era": era, "quirk": quirk}
        (folder / "config.json").write_text(json.dumps(settings))
        config = QuantConfig(**EXACT, **options)
        return AutoModelForCausalLM.from_pretrained(
            folder, trust_remote_code=True, dtype=dtype, quantization_config=config
        )

    return load


@pytest.fixture(scope="module")
def llama(tiny):
    return quantize(tiny(initializer_range=0.1), **EXACT, fuse=False)


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("options", [{}, {"ids": PADDED[:1]}, {"num_beams": 3}, {"use_cache": False}], ids=str)
def test_old_code_generates_fused_as_llama_does(remote, llama, era, options):
    model = remote(era)
    assert set(fusion.notes(model).values()) == {"block"}
    with native_calls() as calls:
        assert_close(generate(model, **options), generate(llama, **options))
    assert calls["residual"] == 2 * 2 * 6


@pytest.mark.parametrize("era", ERAS)
def test_old_code_generates_unfused_and_reloads(remote, llama, era, tmp_path):
    remote(era).save_pretrained(saved := tmp_path / f"saved{era[2:4]}")
    model = AutoModelForCausalLM.from_pretrained(
        saved, trust_remote_code=True, quantization_config=QuantConfig(fuse=False, int8_activations=False)
    )
    assert not fusion.notes(model)
    assert_close(generate(model), generate(llama))


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("output_attentions", [False, True])
@torch.no_grad()
def test_each_module_returns_what_the_original_does(remote, era, output_attentions):
    def results(model):
        found = []
        block = model.model.layers[1]
        block.register_forward_pre_hook(
            lambda _, args, kwargs: (args, {**kwargs, "output_attentions": output_attentions}), with_kwargs=True
        )
        block.register_forward_hook(
            lambda *call: found.append(call[2]) or (call[2][0], *call[2][1 + output_attentions :])
        )
        model.model.layers[0].self_attn.register_forward_hook(lambda *call: found.append(call[2]))
        model(PADDED[:1, :1], past_key_values=model(PADDED[:1]).past_key_values)
        return [[type(each).__name__ if isinstance(each, DynamicCache) else each for each in step] for step in found]

    with native_calls() as calls:
        ours = results(remote(era))
    assert calls["heads"] == 4
    for found, expected in zip(ours, results(remote(era, fuse=False)), strict=True):
        assert list(map(type, found)) == list(map(type, expected))
        assert_close(*([each for each in step if not isinstance(each, str)] for step in (found, expected)))


def test_a_cache_that_the_caller_holds_is_the_one_that_is_filled(remote, llama):
    model, cache = remote("4.38"), DynamicCache()
    first, _ = generate(model, PADDED[:1], past_key_values=cache)
    assert cache.get_seq_length() == first.shape[1] - 1
    assert_close(generate(model, first, past_key_values=cache), generate(llama, first))


def test_transformers_itself_is_not_patched(remote):
    generate(remote("4.38"))
    assert not hasattr(transformers.DynamicCache(), "get_usable_length")


def test_an_invented_argument_goes_to_the_original_only_while_it_carries_a_value(remote, llama, monkeypatch):
    model, warnings = remote("4.48"), []
    monkeypatch.setattr("hf_quant_plugin.fusion.dispatch.warn_once", warnings.append)
    with native_calls() as calls:
        sharp = generate(model, sharpness=3.0)
    assert (calls["heads"], calls["mlp"]) == (0, 12)
    assert "sharpness" in warnings[0]
    assert_close(sharp, generate(remote("4.48", fuse=False), sharpness=3.0))
    assert not torch.allclose(sharp[1], generate(llama)[1], atol=1e-2)
    with native_calls() as calls:
        assert_close(generate(model), generate(llama))
    assert calls["heads"] == 12


@pytest.mark.parametrize(
    ("quirk", "reason", "fused_layers"),
    [
        ("clamp", "clamp", 0),
        ("window", "long context", 0),
        ("window in one layer", "long context", 1),
        ("switch", "long inputs", 0),
        ("positions", "positions", 0),
    ],
)
def test_what_a_short_input_would_not_show_is_not_fused(remote, quirk, reason, fused_layers):
    model = remote("4.48", quirk)
    notes, block = fusion.notes(model), model.model.layers[1]
    assert notes[block.self_attn.q_proj].startswith("attention not fused") and reason in notes[block.self_attn.q_proj]
    assert notes[block.mlp.up_proj].startswith("MLP;")
    with native_calls() as calls:
        generate(model)
    assert (calls["heads"], calls["mlp"]) == (6 * fused_layers, 12)


@torch.no_grad()
def test_a_branch_on_the_dtype_is_seen_after_a_cast(remote):
    model = remote("4.48", "fp16 only")
    with native_calls() as calls:
        model(PADDED)
        assert calls["mlp"] == 2
        torch.nn.Module.half(model)(PADDED)
    assert (calls["heads"], calls["mlp"]) == (4, 2)
