"""The table of drivers, and the checks that run before any weight loads."""

import sys
from types import SimpleNamespace

import pytest
import torch
from support.calibrating import SAMPLES, calibrate, same_tensors
from support.models import quantize
from transformers import AutoConfig, AutoModelForCausalLM

from hf_quant_plugin import QuantConfig, report
from hf_quant_plugin.calibration import drivers
from hf_quant_plugin.calibration.layers import install, weight_matrix
from hf_quant_plugin.calibration.preflight import check_calibration
from hf_quant_plugin.methods import METHODS, Method
from hf_quant_plugin.structure.stacks import find_stacks
from hf_quant_plugin.tensor.scheme import Scheme


class RoundingDriver(drivers.Driver):
    def calibrate_block(self, context):
        dense = context.run_dense()
        for layer, scheme in context.schemes.items():
            install(layer, METHODS["rtn"].quantize(weight_matrix(layer), scheme))
        return drivers.BlockOutputs(dense, context.run_quantized())


def test_a_new_method_is_one_file_and_one_line(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, f"{drivers.__name__}.made_up", SimpleNamespace(RoundingDriver=RoundingDriver))
    monkeypatch.setitem(METHODS, "made_up", Method(driver="made_up:RoundingDriver"))
    model = calibrate(tiny(), "made_up")
    assert report(model).method == "made_up"
    assert same_tensors(model, quantize(tiny(), method="rtn"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "sinq", "target_bits": 2.1}, "with scales at 2 bits"),
        ({"method": "tuned", "calibration": SAMPLES[:1]}, "at least 2 samples"),
        ({"method": "gptq", "calibration": [[5, 500]]}, "outside the vocabulary"),
    ],
)
def test_the_checks_need_no_weights_and_leave_the_model_as_it_was(tiny, options, message):
    config = AutoConfig.from_pretrained(tiny("granitemoe"))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    stacks, names = find_stacks(model), set(model.state_dict())
    schemes = {(name,): Scheme(4, 32) for name in stacks}
    with pytest.raises(ValueError, match=message):
        check_calibration(model, QuantConfig(**options), schemes, stacks, tokenizer=pytest.fail)
    assert set(model.state_dict()) == names
