"""KL from the dense model for each data-free method, beside bitsandbytes' NF4."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
from measure import SMALL, header, machine, remember_outputs, row
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from hf_quant_plugin import QuantConfig, evaluate, report


def as_nf4(model: Any) -> float:
    """Rounds the blocks' weights as bitsandbytes does by default, in place. Returns the bits for each weight."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    stored = weights = 0
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            matrix = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
            codes, state = quantize_4bit(matrix.contiguous(), blocksize=64, quant_type="nf4")
            matrix.copy_(dequantize_4bit(codes, state).view_as(matrix))
            stored, weights = stored + codes.nbytes + state.absmax.nbytes, weights + layer.weight.numel()
    return 8 * stored / weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="WikiText-2's test.txt, or any other text file")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--methods", nargs="+", default=["nf4", "rtn", "hqq", "sinq"])
    parser.add_argument("--bits", type=int, nargs="+", default=[4])
    parser.add_argument("--codebook", default="uniform", help="give --bits as this codebook has them")
    parser.add_argument("--embedding-bits", type=int)
    parser.add_argument("--exact", action="store_true", help="do not round activations")
    args = parser.parse_args()

    load = partial(AutoModelForCausalLM.from_pretrained, args.model, dtype=torch.float32)
    dense = load()
    remember_outputs(dense)
    print(machine(), args.model, args.text.name)
    header("method", "bits", "stored bits", "KL", "perplexity", "dense perplexity", "top-1 agreement")
    for bits, method in ((b, m) for b in args.bits for m in args.methods if m != "nf4" or b == 4):
        if method == "nf4":
            stored = as_nf4(model := load())
        else:
            options = {
                "codebook": args.codebook,
                "embedding_bits": args.embedding_bits,
                "int8_activations": not args.exact,
            }
            model = load(quantization_config=QuantConfig(method=method, bits=bits, **options))
            stored = report(model).bits_per_weight
        found = evaluate(model, dense, args.text)
        perplexities = (f"{value:.2f}" for value in (found.perplexity, found.reference_perplexity))
        row(method, bits, stored, found.kl, *perplexities, found.top1_agreement)


if __name__ == "__main__":
    main()
