"""A GGUF file of each architecture gives the outputs of the model that llama.cpp's converter was given."""

import pytest
import torch
from support.gguf_files import EXPECTED, SAVED, class_for, edited, open_packed, outputs, to_floats
from support.models import relative_error
from transformers import CONFIG_MAPPING

from hf_quant_plugin import QuantConfig, report
from hf_quant_plugin.formats.gguf.architectures import ARCHITECTURES
from hf_quant_plugin.formats.gguf.header import read_header

NAMES = sorted(EXPECTED.keys() - {"every-type"})
NEWER_MODELS = {"gemma4": "gemma4_text", "minimax": "minimax_m2", "qwen35": "qwen3_5_text"}
# For the others, transformers' own load fails or leaves out a setting, such as the rotary scaling.
STOCK_IS_RIGHT = ["bloom", "falcon", "lfm2", "mamba", "mistral", "nemotron", "qwen2", "umt5-encoder"]


def saved(name):
    if any(name.startswith(start) and kind not in CONFIG_MAPPING for start, kind in NEWER_MODELS.items()):
        pytest.skip("this release of transformers has no such model")
    return SAVED / f"{name}.gguf"


def options_for(name):
    return {"attn_implementation": "eager"} if name == "gemma2" else {}  # SDPA may leave out its cap on the scores


def test_every_architecture_has_a_file():
    assert {read_header(SAVED / f"{name}.gguf").architecture for name in NAMES} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", NAMES)
def test_a_file_opens_packed_and_gives_the_original_outputs(name, caplog):
    model, loading = open_packed(saved(name), output_loading_info=True, **options_for(name))
    assert not any(loading.values())
    assert "held dense" not in caplog.text
    assert relative_error(outputs(model), EXPECTED[name]) < 1e-5
    assert report(model).bits_per_weight < 10


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_file_saves_and_reloads_exactly(name, tmp_path):
    model = open_packed(saved(name))
    model.save_pretrained(tmp_path)
    reloaded = type(model).from_pretrained(tmp_path, quantization_config=QuantConfig(int8_activations=False))
    assert torch.equal(outputs(reloaded), outputs(model))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_file_of_floats_gives_the_original_outputs(name, tmp_path):
    path = edited(saved(name), tmp_path / f"{name}.gguf", to_floats)
    model = open_packed(path, quantization_config=QuantConfig(skip=["*", "**"]), **options_for(name))
    assert relative_error(outputs(model), EXPECTED[name]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", STOCK_IS_RIGHT)
def test_a_file_gives_the_outputs_of_transformers_own_dense_load(name):
    path = saved(name)
    stock = class_for(path).from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    assert not any(hasattr(module, "quant") for module in stock.modules())
    assert relative_error(outputs(open_packed(path)), outputs(stock)) < 1e-5
