"""Quantizes with GPTQ on a few texts, to a size given in bits for each weight."""

import argparse
import inspect

from transformers import AutoModelForCausalLM

from hf_quant_plugin import QuantConfig, report

texts = [inspect.getsource(argparse)]  # use text like that which the model will see
# Two short samples keep this example quick. The defaults, 128 of 512 tokens, give a much better model.
config = QuantConfig(calibration=texts, calibration_samples=2, calibration_length=256, target_bits=4.5)
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", quantization_config=config)
print(report(model))
