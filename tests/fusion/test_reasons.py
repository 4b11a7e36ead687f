"""What `report` and the warnings say of models that are not fused, or only in part."""

import logging
import warnings

import pytest
import torch
import transformers
from support.fusing import EXACT, assert_close, native_calls
from support.models import IDS
from transformers import AutoConfig, AutoModel

from hf_quant_plugin import QuantConfig, fusion
from hf_quant_plugin.fusion.probe import plans

_SIZES = {"vocab_size": 123, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
CONFIGS = {
    "whisper": {**_DECODER, **_TOKENS, "max_source_positions": 8, "num_mel_bins": 8, "begin_suppress_tokens": None},
    "t5": {"d_ff": 64, "num_decoder_layers": 1},
    "bart": _DECODER,
    "bert": {"intermediate_size": 64},
    "distilbert": {"hidden_dim": 64},
    "llama": {"intermediate_size": 64},
}
PROBES_WORDS = ("stub", "probe", "has no attribute", "error", "is unknown", "<")


def load(kind, folder, **options):
    if not (folder / "config.json").exists():
        AutoModel.from_config(AutoConfig.for_model(kind, **_SIZES, **CONFIGS[kind])).save_pretrained(folder)
    return AutoModel.from_pretrained(folder, quantization_config=QuantConfig(**EXACT, **options))


@pytest.mark.parametrize("kind", CONFIGS)
def test_probing_warns_of_nothing_and_its_reasons_hide_its_insides(tmp_path, kind, caplog, monkeypatch):
    model = load(kind, tmp_path, fuse=False)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    transformers.logging.warning_once.cache_clear()
    plans._outcomes.clear()
    caplog.clear()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        fusion.fuse(model)
    assert (caplog.messages, [str(each.message) for each in warned]) == ([], [])
    assert not [note for note in fusion.notes(model).values() if any(word in note.lower() for word in PROBES_WORDS)]


@pytest.mark.skipif(transformers.__version__ < "5", reason="DistilBERT takes no extra arguments on transformers 4")
@torch.no_grad()
def test_token_type_ids_that_the_model_ignores_leave_it_fused(tmp_path, caplog):
    fused, plain = (load("distilbert", tmp_path, fuse=fuse) for fuse in (True, False))
    with native_calls() as calls:
        assert_close(*(model(IDS, token_type_ids=IDS * 0).last_hidden_state for model in (fused, plain)))
    assert calls["heads"] == 1
    assert "unfused" not in caplog.text


@torch.no_grad()
def test_an_extra_tensor_that_the_code_reads_goes_to_the_original(tmp_path, caplog):
    fused, plain = (load("llama", tmp_path, fuse=fuse) for fuse in (True, False))
    with native_calls() as calls:
        assert_close(fused(IDS, unread=IDS)[0], plain(IDS)[0])
    assert calls["residual"] == 2
    bias = torch.randn(1, 2, 7, 7) * 5
    expected = plain(IDS, position_bias=bias)[0]
    if torch.equal(expected, plain(IDS)[0]):
        pytest.skip("SDPA attention takes no position_bias on this release")
    assert_close(fused(IDS, position_bias=bias)[0], expected)
    assert "it is given position_bias, an argument that fusion does not support" in caplog.text
