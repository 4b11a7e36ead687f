"""`quantize`. The reference is quantizing on load."""

import copy

import pytest
import torch
from support.commands import contents
from support.models import IDS, load, logits
from support.models import quantize as quantize_on_load

from hf_quant_plugin import QuantConfig, quantize
from hf_quant_plugin.integration.quantizer import Quantizer

DATA = {"calibration": IDS.tolist() * 2, "calibration_length": 7}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {"embedding_bits": 6}) for kind in ("llama", "gpt2", "t5", "bert", "mixtral", "gpt_oss", "rwkv")),
        *(("llama", {"method": method, "dtype": torch.bfloat16}) for method in ("rtn", "hqq")),
        *(("llama", {"method": method, **DATA}) for method in ("gptq", "awq")),
        ("llama", {"method": "tuned", "tuning_steps": 2, **DATA}),
        ("mixtral", {"target_bits": 4.0, **DATA}),
        ("llama", {"codebook": "nf4"}),
    ],
    ids=str,
)
def test_it_saves_the_same_bytes_as_quantizing_on_load(tiny, tmp_path, kind, options):
    expected = quantize_on_load(tiny(kind), **options)
    model = load(tiny(kind), dtype=options.get("dtype", torch.float32)).train()
    assert quantize(model, QuantConfig(**{k: v for k, v in options.items() if k != "dtype"})) is model
    model.save_pretrained(tmp_path / "found")
    expected.save_pretrained(tmp_path / "expected")
    assert contents(tmp_path / "found") == contents(tmp_path / "expected")
    assert torch.equal(logits(model), logits(expected))


@pytest.mark.parametrize(
    "options", [{"skip": ["nothing"]}, {"calibration": "missing.txt"}, {"max_size": 10}, {"calibration": [[9999]]}]
)
def test_a_refusal_leaves_the_model_as_it_was(tiny, options):
    model = load(tiny()).train()
    before = copy.deepcopy(model)
    with pytest.raises((ValueError, FileNotFoundError)):
        quantize(model, QuantConfig(**options))
    assert model.training and str(model) == str(before) and model.config.to_dict() == before.config.to_dict()
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_a_later_failure_says_that_the_model_is_lost(tiny, monkeypatch):
    model = load(tiny())
    monkeypatch.setattr(Quantizer, "finish_loading", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match=r"must not be used or saved.*division by zero"):
        quantize(model, QuantConfig())


def test_a_quantized_model_is_refused(tiny):
    with pytest.raises(ValueError, match="already quantized"):
        quantize(quantize_on_load(tiny()), QuantConfig())


def test_a_model_that_shares_the_config_stays_dense(tiny):
    model = load(tiny())
    sibling = type(model)(model.config)
    quantize(model, QuantConfig())
    assert not hasattr(sibling.config, "quantization_config")
