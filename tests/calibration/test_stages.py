"""Each stage that improves on plain GPTQ, measured against a run that lacks only that stage."""

import pytest
import torch
from support.calibrating import SAMPLES, calibrate, unseen_logits, with_outliers
from support.models import load, relative_error

from hf_quant_plugin.calibration import gptq, impact
from hf_quant_plugin.calibration.drivers import tuned

# A random model has little to learn that carries over to other text. So here the held-out text is the one learnt from.
REPEATED = SAMPLES[:1, :16].repeat(2, 1)


@pytest.fixture(scope="module")
def spiky(tiny, tmp_path_factory):
    return with_outliers(tiny(), tmp_path_factory.mktemp("spiky"))


@pytest.fixture(scope="module")
def kl_on_repeated(spiky):
    dense = load(spiky)

    @torch.no_grad()
    def measure(method, **options):
        model = calibrate(spiky, method, bits=2, calibration=REPEATED, **options)
        ours, theirs = (torch.distributions.Categorical(logits=each(REPEATED).logits) for each in (model, dense))
        return torch.distributions.kl_divergence(theirs, ours).mean().item()

    return measure


def test_the_drift_correction_makes_up_for_earlier_errors(kl_on_repeated, monkeypatch):
    corrected, solve = kl_on_repeated("gptq"), gptq.gptq
    monkeypatch.setattr(gptq, "gptq", lambda weight, scheme, factor, drift: solve(weight, scheme, factor, None))
    assert corrected < 0.6 * kl_on_repeated("gptq")


def test_block_tuning_alone_improves_on_gptq(kl_on_repeated, monkeypatch):
    monkeypatch.setattr(tuned, "measure_impacts", lambda *_: {})
    monkeypatch.setattr(tuned, "distil", lambda *_: None)
    assert kl_on_repeated("tuned", tuning_steps=24) < 0.9 * kl_on_repeated("gptq")


def test_distillation_alone_improves_on_gptq(kl_on_repeated, monkeypatch):
    monkeypatch.setattr(tuned, "measure_impacts", lambda *_: {})
    monkeypatch.setattr(tuned, "tune_block", lambda *_: None)
    assert kl_on_repeated("tuned", tuning_steps=96) < 0.8 * kl_on_repeated("gptq")


def test_distillation_improves_trellis_codes(kl_on_repeated, monkeypatch):
    monkeypatch.setattr(tuned, "measure_impacts", lambda *_: {})
    start = kl_on_repeated("gptq", codebook="trellis")
    assert kl_on_repeated("tuned", codebook="trellis", tuning_steps=96) < 0.8 * start


def test_weighing_outputs_by_their_impact_improves_trellis_codes(tiny, tmp_path, monkeypatch):
    dense = load(tiny()).requires_grad_(False)
    for block in dense.model.layers:  # a few outputs of gate_proj and up_proj then carry the whole block
        block.mlp.down_proj.weight[:, ::8] *= 50
    dense.save_pretrained(tmp_path)
    monkeypatch.setattr(tuned, "distil", lambda *_: None)
    options = {"codebook": "trellis", "bits": 3, "skip": ["self_attn", "down_proj"]}
    weighed, plain = (
        relative_error(unseen_logits(calibrate(tmp_path, method, **options)), unseen_logits(dense))
        for method in ("tuned", "gptq")
    )
    assert weighed < 0.85 * plain


def test_an_output_that_nothing_reads_has_no_impact(tiny):
    model, name = load(tiny()).requires_grad_(False), "model.layers.0.mlp.up_proj"
    model.model.layers[0].mlp.down_proj.weight[:, :10] = 0
    model.model.layers[0].mlp.down_proj.weight[:, 10] *= 30
    found = impact.measure_impacts(model, [name], [{"input_ids": SAMPLES}], torch.device("cpu"))[name].by_output
    assert not found[:10].any() and found[10:].all()
    assert found.argmax() == 10
