"""Each stage that improves on plain GPTQ, measured against a run that lacks only that stage."""

import pytest
import torch
from support.calibrating import SAMPLES, calibrate, with_outliers
from support.models import load

from hf_quant_plugin.calibration import gptq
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
    monkeypatch.setattr(tuned, "distil", lambda *_: None)
    assert kl_on_repeated("tuned", tuning_steps=24) < 0.9 * kl_on_repeated("gptq")


def test_distillation_alone_improves_on_gptq(kl_on_repeated, monkeypatch):
    monkeypatch.setattr(tuned, "tune_block", lambda *_: None)
    assert kl_on_repeated("tuned", tuning_steps=96) < 0.8 * kl_on_repeated("gptq")
