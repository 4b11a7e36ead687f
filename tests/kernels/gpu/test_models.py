"""Whole models on the kernels."""

import torch
from support.models import IDS, quantize, relative_error


def test_a_model_generates_what_its_dense_twin_does(device, launches, tiny):
    folder = tiny(num_hidden_layers=1, hidden_size=32, intermediate_size=32, vocab_size=24, num_attention_heads=2)
    model, twin = (quantize(folder, torch.float16, embedding_bits=4).to(device) for _ in range(2))
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (each.generate(IDS[:1].to(device) % 24, **options) for each in (model, twin.dequantize()))
    assert torch.equal(found.sequences, expected.sequences)
    assert relative_error(torch.cat(found.logits), torch.cat(expected.logits)) < 5e-3
    assert {"gemv", "dot", "dense"} <= set(launches)
