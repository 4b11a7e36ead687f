"""Shorthands for comparing a fused model with the same one unfused."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch

from hf_quant_plugin.kernels.cpu import program, steps

PADDED = torch.tensor([[5, 17, 99, 3, 42, 8, 61], [0, 0, 0, 101, 4, 55, 9]])
EXACT = {"method": "rtn", "int8_activations": False}


def generate(model, ids=PADDED, **options):
    """The tokens, and each step's logits."""
    if "inputs_embeds" not in options:
        options["input_ids"] = ids
    options = {"attention_mask": (ids != 0).long(), "max_new_tokens": 6, "do_sample": False, **options}
    output = model.generate(
        **options, eos_token_id=500, pad_token_id=0, output_logits=True, return_dict_in_generate=True
    )
    return output.sequences, torch.stack(output.logits)


def assert_close(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@contextmanager
def native_calls():
    """Counts the steps that really run natively, and the native calls that run them.

    The keys are "heads" for attention, "mlp", "mixture", "residual" for each half of a block, and "calls".
    """
    counts, stock = Counter(), program.Program._call

    def counted(self, inputs, x, y, phase, query):
        stock(self, inputs, x, y, phase, query)
        counts["calls"] += 1
        for step in self.steps if y is not None else ():
            counts[{steps.Attention: "heads", steps.Mlp: "mlp", steps.Mixture: "mixture"}[type(step.body)]] += 1
            counts["residual"] += step.residual is not None

    with mock.patch.object(program.Program, "_call", counted):
        yield counts
