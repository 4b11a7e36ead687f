"""Encoders, and decoders with cross attention: whole blocks are fused, and agree with the model's own code."""

import pytest
import torch
import transformers
from support.fusing import EXACT, PADDED, assert_close, native_calls
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq

from hf_quant_plugin import QuantConfig, fusion

ON_5 = transformers.__version__ >= "5"
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = {**_SIZES, "vocab_size": 123}
_IMAGE = {**_SIZES, "intermediate_size": 72, "image_size": 32, "patch_size": 8}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_DECODER = {
    **_TEXT,
    **_TOKENS,
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 72,
    "decoder_ffn_dim": 80,
}
_T5 = {**_TEXT, **_TOKENS, "d_ff": 72, "d_kv": 16, "num_decoder_layers": 2}
_SOUND = {"max_source_positions": 20, "num_mel_bins": 8, "begin_suppress_tokens": None, "suppress_tokens": None}
ENCODERS = {
    "bert": {**_TEXT, "intermediate_size": 72},
    "roberta": {**_TEXT, "intermediate_size": 72},
    "distilbert": {**_TEXT, "hidden_dim": 72},
    "vit": _IMAGE,
    "clip_vision_model": _IMAGE,
    "siglip_vision_model": {**_IMAGE, "vision_use_head": False},
}
TRANSLATORS = {
    "t5": _T5,
    "mt5": _T5,  # a gated MLP
    "bart": _DECODER,  # norms after the sums
    "whisper": {**_DECODER, **_SOUND},
}


@torch.no_grad()
def load_pair(folder, auto, kind, sizes, attention=None, **options):
    dense = auto.from_config(AutoConfig.for_model(kind, **sizes))
    for parameter in dense.parameters():  # ones and zeros would hide a lost norm, and small weights a wrong softmax
        parameter.copy_(
            parameter + torch.randn_like(parameter) * 0.2 if parameter.dim() == 1 else torch.randn_like(parameter) * 0.1
        )
    dense.save_pretrained(folder)
    configs = (QuantConfig(**EXACT, **options, fuse=fuse) for fuse in (True, False))
    return [auto.from_pretrained(folder, attn_implementation=attention, quantization_config=each) for each in configs]


def inputs_for(model):
    if model.main_input_name == "input_ids":
        return {"input_ids": PADDED.flip(1), "attention_mask": (PADDED.flip(1) != 0).long()}
    shape = (2, 3, 32, 32) if model.main_input_name == "pixel_values" else (2, 8, 40)
    return {model.main_input_name: torch.randn(shape)}


def load_translator(folder, kind, attention=None, **options):
    auto = AutoModelForSpeechSeq2Seq if kind == "whisper" else AutoModelForSeq2SeqLM
    return load_pair(folder, auto, kind, TRANSLATORS[kind], attention, **options)


def translate(model, inputs, **options):
    """The tokens, and each step's logits."""
    options = {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "output_logits": True,
        "return_dict_in_generate": True,
        **options,
    }
    output = transformers.GenerationMixin.generate(model, **inputs, **options)
    return output.sequences, torch.stack(output.logits)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ENCODERS)
@torch.no_grad()
def test_an_encoder_runs_in_one_call_and_agrees(tmp_path, kind, attention, caplog):
    fused, plain = load_pair(tmp_path, AutoModel, kind, ENCODERS[kind], attention)
    inputs = inputs_for(plain)
    for _ in range(2):
        with native_calls() as calls:
            assert_close(fused(**inputs).last_hidden_state, plain(**inputs).last_hidden_state)
    if ON_5:
        assert set(fusion.notes(fused).values()) == {"block"}
        assert (calls["residual"], calls["calls"]) == (4, 1)
        assert "unfused" not in caplog.text


@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("kind", TRANSLATORS)
def test_an_encoder_and_its_decoder_are_fused_and_agree(tmp_path, kind, attention, caplog):
    fused, plain = load_translator(tmp_path, kind, attention)
    inputs = inputs_for(plain)
    for options in ({}, {"num_beams": 2}, {"use_cache": False}, {"cache_implementation": "static"}):
        with native_calls() as calls:
            assert_close(translate(fused, inputs, **options), translate(plain, inputs, **options), 1e-4)
        if hasattr(transformers.cache_utils, "DummyLayer"):  # earlier releases add T5's mask to its bias in block 0
            assert calls["residual"] == 2 * 2 + 5 * 3 * 2, options
            assert set(fusion.notes(fused).values()) == {"block"}
            assert "unfused" not in caplog.text


@pytest.mark.skipif(not ON_5, reason="transformers 4 passes arguments that fusion does not know")
def test_cross_attention_reads_a_packed_cache(tmp_path):
    fused, plain = load_translator(tmp_path, "whisper", kv_bits=4)
    inputs = inputs_for(plain)
    output = transformers.GenerationMixin.generate(fused, **inputs, max_new_tokens=2, return_dict_in_generate=True)
    cache = next(value for value in output.values() if isinstance(value, transformers.EncoderDecoderCache))
    assert cache.cross_attention_cache.layers[0].stored_rows()[0].dtype == torch.uint8
    assert_close(translate(fused, inputs), translate(plain, inputs), 2e-2)
