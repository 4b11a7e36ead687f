"""Shorthands for comparing a fused model with the same one unfused."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch

from hf_quant_plugin.kernels.cpu import fused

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
    """Counts the fused calls that really run: "heads" for attention, and "residual" for each half of a block."""
    counts, heads, branch = Counter(), fused.heads, fused.branch

    def counted_heads(*args):
        counts["heads"] += 1
        return heads(*args)

    def counted_branch(x, spec, residual=None, dtype=None):
        counts["mlp"] += bool(spec.first)
        counts["residual"] += residual is not None
        return branch(x, spec, residual, dtype)

    with mock.patch.multiple(fused, heads=counted_heads, branch=counted_branch):
        yield counts
