import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_quant_plugin import QuantConfig, evaluate, report
from hf_quant_plugin.kernels import cpu

pytestmark = pytest.mark.download

ROOT = Path(__file__).parents[1]


def test_the_quick_start_answers_on_the_c_kernel(capsys):
    runpy.run_path(ROOT / "examples" / "quickstart.py")
    output = capsys.readouterr().out
    assert "Paris" in output and f"cpu-{cpu.ISAS[0]}" in output


@pytest.mark.slow
def test_the_saved_model_example_reloads_exactly(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples" / "save_and_reload.py")
    assert "identical: True" in capsys.readouterr().out


@pytest.mark.slow
def test_the_calibration_example_meets_its_size():
    found = report(runpy.run_path(ROOT / "examples" / "calibrate.py")["model"])
    assert found.method == "gptq" and 4.4 < found.bits_per_weight <= 4.5


@pytest.mark.slow
def test_the_default_beats_rounding_on_a_real_model():
    def load(config=None):
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, quantization_config=config)

    dense = load()
    default, plain = (
        evaluate(load(QuantConfig(method=method)), dense, ROOT / "LICENSE", windows=2, window_length=256).kl
        for method in ("auto", "rtn")
    )
    assert default < 0.2 and default < 0.7 * plain


@pytest.mark.slow
def test_gptq_meets_a_bound_on_a_real_model():
    """It calibrates on one part of a text, and is scored on another."""
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", (ROOT / "LICENSE").read_text("utf-8")
    seen, unseen = text[: len(text) * 2 // 3], text[len(text) * 2 // 3 :]
    dense = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def kl_of(**options):
        config = QuantConfig(**options)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, quantization_config=config)
        return evaluate(model, dense, unseen, windows=2, window_length=256).kl

    assert kl_of(method="gptq", calibration=[seen], calibration_length=256) < min(0.14, 0.6 * kl_of(method="rtn"))
