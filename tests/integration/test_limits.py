"""A config with absurd sizes is refused before its class, which may build a list for each layer, runs."""

import json

import pytest
from support.commands import refusal
from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Config, Qwen2ForCausalLM, pipeline

from hf_quant_plugin import QuantConfig
from hf_quant_plugin.integration.limits import check_limits

# It is past the limit, but small enough that these tests fail, and do not hang, if the check comes too late.
CONFIG = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "num_hidden_layers": 5000}
MESSAGE = "num_hidden_layers in the model's config is 5,000; the limit is 4,096"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A model whose config's class must not run."""
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "config.json").write_text(json.dumps(CONFIG))
    monkeypatch.setattr(Qwen2Config, "__init__", lambda *args, **kwargs: pytest.fail("the config's class ran"))
    return tmp_path / "source"


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, Qwen2ForCausalLM])
def test_a_load_is_refused(folder, loader):
    with pytest.raises(ValueError, match=MESSAGE):
        loader.from_pretrained(folder, quantization_config=QuantConfig())
    (folder / "config.json").write_text(json.dumps({**CONFIG, "quantization_config": QuantConfig().to_dict()}))
    with pytest.raises(ValueError, match=MESSAGE):
        loader.from_pretrained(folder)


def test_a_pipeline_is_refused(folder):
    with pytest.raises(ValueError, match=MESSAGE):
        pipeline("text-generation", str(folder), model_kwargs={"quantization_config": QuantConfig()})


def test_the_command_is_refused(folder, tmp_path):
    assert MESSAGE in refusal("quantize", folder, tmp_path / "out")
    assert MESSAGE in refusal("bench", folder)


def test_a_load_without_the_plugin_has_no_limit(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    assert AutoConfig.from_pretrained(tmp_path).num_hidden_layers == 5000


@pytest.mark.parametrize(
    "settings",
    [
        {"num_hidden_layers": 1e9},
        {"thinker_config": {"text_config": {"num_hidden_layers": 10**9}}},
        {"decoder": {"model_type": "gpt2", "n_layer": 10**9}},
        {"depths": [2, 10**9]},
        {"num_local_experts": 10**9},
        {"num_labels": 10**9},
    ],
    ids=str,
)
def test_every_size_that_takes_time_to_build_has_a_limit(settings):
    with pytest.raises(ValueError, match="is 1,000,000,000"):
        check_limits(settings)
