"""Which caches grow in place, and `kv_bits` in whole models."""

import copy

import pytest
import torch
import transformers
from support.fusing import EXACT, PADDED, assert_close, generate, native_calls
from support.models import load, quantize, relative_error
from support.shrinking import small_model
from transformers import DynamicCache

from hf_quant_plugin import QuantConfig, evaluate
from hf_quant_plugin.cache.layers import GrowingLayer

MODELS = {
    "llama": {},
    "gemma3_text": {"sliding_window": 4},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},  # convolutions beside attention
    "falcon_h1": {},  # a state and keys in one layer
    "qwen3_next": {},  # attention that is not fused
}


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


def generated_cache(model, ids=PADDED[:1], **options):
    return cache_of(model.generate(ids, max_new_tokens=3, return_dict_in_generate=True, **options))


def growing_layers(cache):
    return [layer for layer in cache.layers if isinstance(layer, GrowingLayer)]


@torch.no_grad()
def test_the_models_own_cache_grows_and_the_callers_is_left_alone(tiny):
    model = quantize(tiny(), **EXACT)
    for cache in (generated_cache(model), cache_of(model(PADDED))):
        assert type(cache) is DynamicCache and len(growing_layers(cache)) == 2
    assert not growing_layers(generated_cache(model, past_key_values=DynamicCache()))
    assert not growing_layers(cache_of(model(PADDED, past_key_values=DynamicCache())))
    for other in (quantize(tiny(), **EXACT, fuse=False), load(tiny()), model.dequantize()):
        assert not growing_layers(generated_cache(other))


@pytest.mark.parametrize("bits", [None, 8])
def test_a_returned_cache_can_be_reused_and_copied(tiny, bits, caplog):
    model = quantize(tiny(initializer_range=0.1), **EXACT, kv_bits=bits)
    output = model.generate(PADDED[:1], max_new_tokens=3, return_dict_in_generate=True)
    for ending in ([[7, 8]], [[30]]):
        ids = torch.cat([output.sequences, torch.tensor(ending)], 1)
        assert_close(generate(model, ids, past_key_values=copy.deepcopy(cache_of(output))), generate(model, ids), 2e-3)
    assert "kv_bits" not in caplog.text


@pytest.mark.parametrize(("bits", "most"), [(8, 0.03), (4, 0.35)])
@pytest.mark.parametrize("kind", MODELS)
def test_kv_bits_packs_the_cache_and_the_kernel_reads_what_torch_does(tmp_path, kind, bits, most, caplog):
    if kind not in ("llama", "gemma3_text") and not hasattr(transformers.cache_utils, "LinearAttentionLayer"):
        pytest.skip("hybrid models have caches of their own on this release")
    small_model(kind, initializer_range=0.1, **MODELS[kind]).save_pretrained(tmp_path)
    fused, exact = (quantize(tmp_path, **EXACT, kv_bits=each) for each in (bits, None))
    layers = growing_layers(generated_cache(fused))
    assert layers and all(layer.stored_rows()[0].dtype == torch.uint8 for layer in layers)
    assert ("expands its cache" in caplog.text) == (kind == "qwen3_next")

    forced = {"prefix_allowed_tokens_fn": lambda _, ids: [len(ids)]}  # so that each model is given the same tokens
    found, expected = (generate(model, **forced)[1] for model in (fused, exact))
    assert 1e-5 < relative_error(found, expected) < most
    in_torch = generate(quantize(tmp_path, **EXACT, kv_bits=bits, fuse=False), **forced)[1]
    assert relative_error(found, in_torch) < relative_error(found, expected) / 3


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_beams_and_cropping_work_on_a_packed_cache(tiny, options):
    fused, plain = (quantize(tiny(initializer_range=0.1), **EXACT, kv_bits=4, fuse=fuse) for fuse in (True, False))
    ids = torch.tensor([[5, 6, 7, 5, 6, 7, 5, 6]])
    with native_calls() as calls:
        assert_close(generate(fused, ids, **options), generate(plain, ids, **options), 2e-2)
    assert calls["heads"]


@pytest.mark.parametrize(("bits", "share"), [(8, 0.52), (4, 0.27)])
def test_a_packed_cache_is_small(tiny, bits, share):
    def size(model):
        return sum(layer._buffers.keys.nbytes for layer in generated_cache(model).layers)

    packed, plain = (quantize(tiny(head_dim=64), torch.bfloat16, **EXACT, kv_bits=each) for each in (bits, None))
    assert size(packed) <= share * size(plain)


def test_evaluate_counts_the_error_of_a_packed_cache(tiny):
    folder, ids = tiny(initializer_range=0.1), torch.randint(1, 123, (64,))
    exact, eight, four = (quantize(folder, **EXACT, kv_bits=bits) for bits in (None, 8, 4))
    assert 0 < 50 * evaluate(eight, exact, ids).kl < evaluate(four, exact, ids).kl


def test_kv_bits_says_where_it_has_no_effect(tiny, caplog):
    model = quantize(tiny(), **EXACT, kv_bits=8)
    generate(model, past_key_values=DynamicCache())
    assert "no effect on a cache that you pass" in caplog.text
    generate(model, cache_implementation="static")
    assert "this model's cache is a StaticCache" in caplog.text


def test_kv_bits_is_chosen_at_each_load_and_not_saved(tiny, tmp_path):
    quantize(tiny(), **EXACT, kv_bits=4).save_pretrained(tmp_path)
    assert "kv_bits" not in (tmp_path / "config.json").read_text()
    for options, bits in (({}, None), ({"quantization_config": QuantConfig(kv_bits=8)}, 8)):
        assert generated_cache(load(tmp_path, **options)).layers[0].bits == bits


@pytest.mark.parametrize("value", [2, 16, True, "8", 8.0])
def test_other_widths_are_refused(value):
    with pytest.raises(ValueError, match="it must be 8 or 4"):
        QuantConfig(kv_bits=value)
