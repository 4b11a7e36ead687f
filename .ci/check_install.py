"""Runs the stored test checkpoint on an installed copy of the package, and checks which kernel it used."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import hf_quant_plugin

checkout = Path(__file__).resolve().parents[1]
assert checkout not in Path(hf_quant_plugin.__file__).parents, "this is the checkout, not the installed copy"
model = AutoModelForCausalLM.from_pretrained(checkout / "tests/saved/format-1")
expected = load_file(checkout / "tests/saved/format-1.expected.safetensors")
torch.testing.assert_close(model(expected["ids"]).logits, expected["logits"], atol=0.02, rtol=0)
(kernel,) = {layer.kernel for layer in hf_quant_plugin.report(model).layers if layer.kernel}
assert kernel.startswith(sys.argv[1]), f"the kernel is {kernel}"
print(f"{hf_quant_plugin.__file__} runs on {kernel}")
