"""Calibrating blocks that rebuild tables, keep state, or give NaN."""

import pytest
import torch
from support.calibrating import SAMPLES
from support.models import IDS, edited_copy, logits, quantize, relative_error
from support.old_habits import HabitConfig, SequentialModel

from hf_quant_plugin import QuantConfig, evaluate, report

UNEVEN = [SAMPLES[0, :12], SAMPLES[1], SAMPLES[2, :30]]  # the first is the probe, and a longer one follows it


@pytest.fixture
def calibrated(tmp_path):
    def run(habit, dtype=torch.float32, **options):
        SequentialModel(HabitConfig(habit=habit)).save_pretrained(tmp_path / "dense")
        config = QuantConfig(**{"calibration": UNEVEN, "tuning_steps": 4, **options})
        return SequentialModel.from_pretrained(tmp_path / "dense", dtype=dtype, quantization_config=config)

    return run


@pytest.mark.parametrize("method", ["gptq", "awq", "tuned"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_blocks_that_rebuild_tables_calibrate_and_keep_none_of_them(calibrated, tmp_path, method, dtype):
    model = calibrated("tables", dtype, method=method, bits=8, calibration=[*UNEVEN, IDS[0]])
    reasons = [layer.reason or "" for layer in report(model).layers if layer.name.endswith(("up", "down"))]
    assert len(reasons) == 4 and not any("without data" in reason for reason in reasons)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(model), logits(SequentialModel.from_pretrained(tmp_path / "saved", dtype=dtype)))
    assert relative_error(logits(model), logits(SequentialModel.from_pretrained(tmp_path / "dense"))) < 0.03


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_block_that_remembers_its_last_input_is_refused(calibrated, method):
    with pytest.raises(ValueError, match=r"layers\.1 again .* keeps state"):
        calibrated("state", method=method)


@pytest.mark.parametrize(
    ("habit", "options", "where"),
    [
        ("nan past 40 tokens", {"method": "gptq"}, r"output of layers\.1"),
        ("nan past 40 tokens", {"method": "awq"}, r"output of layers\.1"),
        ("nan past 40 tokens", {"method": "gptq", "calibration": SAMPLES[:1]}, r"output of layers\.1"),
        ("nan past 40 tokens", {"method": "tuned"}, "model's output"),
        ("nan past 40 tokens", {"method": "rtn", "target_bits": 5}, "model's output"),
        ("nan head", {"method": "gptq"}, "model's output"),
    ],
)
def test_output_that_is_not_finite_stops_the_run_and_saves_no_block(calibrated, tmp_path, habit, options, where):
    with pytest.raises(ValueError, match=f"{where} .*is not finite"):
        calibrated(habit, work_dir=tmp_path / "work", **options)
    assert not list((tmp_path / "work").glob("*.safetensors"))


def test_a_model_that_gives_nan_cannot_write_its_own_data(tiny, tmp_path):
    folder = edited_copy(tiny(), tmp_path, config=lambda config: config.update(rms_norm_eps=-10.0))
    with pytest.raises(ValueError, match="on its own samples is not finite"):
        quantize(folder, calibration="self", calibration_samples=2, calibration_length=4)


def test_overflow_of_the_models_own_dtype_is_pointed_out(tiny, tmp_path, caplog):
    name = "model.layers.0.post_attention_layernorm.weight"
    folder = edited_copy(tiny(), tmp_path, lambda tensors: tensors[name].mul_(3e4))
    quantize(folder, torch.float16, calibration=SAMPLES[:1])
    assert "overflow torch.float16" in caplog.text


def test_evaluate_names_the_model_that_is_not_finite():
    good, bad = (SequentialModel(HabitConfig(habit=habit)) for habit in (None, "nan head"))
    with pytest.raises(ValueError, match="The model's output is not finite"):
        evaluate(bad, good, IDS[0])
    with pytest.raises(ValueError, match="The reference's output is not finite"):
        evaluate(good, bad, IDS[0])


def test_a_token_that_the_model_rules_out_is_no_fault(calibrated, tmp_path):
    model = calibrated("bans a token", method="tuned", bits=8)
    assert 0 < evaluate(model, SequentialModel.from_pretrained(tmp_path / "dense"), IDS[0]).kl < 1e-3
