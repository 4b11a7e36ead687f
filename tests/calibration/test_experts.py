import pytest
import torch
from support.calibrating import SAMPLES, calibrate, same_tensors, unseen_logits, with_outliers
from support.models import edited_copy, load, quantize, relative_error

from hf_quant_plugin import report
from hf_quant_plugin.calibration import awq_results
from hf_quant_plugin.calibration.run import Calibration
from hf_quant_plugin.nn.experts import QuantExperts, stack_views


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """Every token goes to every expert, so that no near tie in a router blurs a comparison."""
    dense = tiny("granitemoe", num_local_experts=3, num_experts_per_tok=3, num_hidden_layers=1)
    return with_outliers(dense, tmp_path_factory.mktemp("outliers"))


@pytest.mark.parametrize("method", ["awq", "gptq", "tuned"])
def test_calibrated_experts_beat_rounded_ones(folder, method):
    options = {"bits": 3, "skip": ["self_attn"], "int8_activations": False}
    model, expected = calibrate(folder, method, **options), unseen_logits(load(folder))
    rounded = relative_error(unseen_logits(quantize(folder, method="rtn", **options)), expected)
    assert relative_error(unseen_logits(model), expected) < 0.85 * rounded
    assert [view.layer.input_scale for _, _, view in stack_views(model)] == [None, None]
    assert not any(layer.reason for layer in report(model).layers if layer.bits)


def test_awq_folds_one_scale_for_the_router_and_one_for_each_expert(folder, tmp_path):
    options = {"skip": ["self_attn"]}
    searched = calibrate(folder, "awq", work_dir=tmp_path, **options)
    file = tmp_path / "awq_results.safetensors"
    assert [len(each.consumers) for each in awq_results.read(file).scalings] == [4, 1, 1, 1]
    assert same_tensors(quantize(folder, awq_results=file, **options), searched)
    scaled, dense = quantize(folder, awq_results=file, scale_only=True, **options), load(folder)
    assert scaled.state_dict().keys() == dense.state_dict().keys() and not same_tensors(scaled, dense)
    assert relative_error(unseen_logits(scaled), unseen_logits(dense)) < 1e-5


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_an_expert_that_no_token_reaches_is_rounded_and_reported(tiny, method, tmp_path, caplog):
    def shun(tensors):
        tensors["model.layers.0.mlp.router.bias"][3] = -1e4

    folder = edited_copy(tiny("gpt_oss", num_hidden_layers=1), tmp_path / "dense", shun)
    model = calibrate(folder, method, bits=8, work_dir=tmp_path / "work")
    notes = [layer.reason for layer in report(model).layers if layer.bits and "experts" in layer.name]
    assert len(notes) == 2 and all("expert 3: rounded without data" in note for note in notes)
    assert "does not reach" in caplog.text
    found, dense = (each.model.layers[0].mlp.experts.down_proj[3].clone() for each in (model, load(folder)))
    assert relative_error(found, dense) < 0.01
    assert same_tensors(calibrate(folder, method, bits=8, work_dir=tmp_path / "work"), model)


def test_weights_stay_mapped_from_the_file_until_their_turn(folder, monkeypatch):
    offsets, run = [], Calibration.run
    name = "model.layers.0.self_attn.q_proj.weight"
    monkeypatch.setattr(
        Calibration, "run", lambda self: offsets.append(self.model.get_parameter(name).data_ptr() % 4096) or run(self)
    )
    calibrate(folder, "gptq")
    assert offsets == [load(folder).get_parameter(name).data_ptr() % 4096]


def test_a_target_gives_each_stack_one_width(folder, tmp_path):
    model = quantize(folder, target_bits=5, calibration=SAMPLES, method="sinq", skip=["self_attn"])
    assert sum(isinstance(module, QuantExperts) for module in model.modules()) == 2
    assert 4 < report(model).bits_per_weight < 5.3  # the target leaves out the rows that fill an expert's last tile
    model.save_pretrained(tmp_path)
    assert torch.equal(unseen_logits(load(tmp_path)), unseen_logits(model))


def test_an_expert_with_few_tokens_is_not_fitted_to_them_alone(folder):
    options = {"bits": 3, "skip": ["self_attn"], "int8_activations": False}
    few = calibrate(folder, "gptq", calibration=torch.randint(40, 123, (2, 48)), **options)
    expected = unseen_logits(load(folder))
    rounded = relative_error(unseen_logits(quantize(folder, method="rtn", **options)), expected)
    assert relative_error(unseen_logits(few), expected) < 0.85 * rounded
