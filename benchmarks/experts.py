"""Decoding speed of a mixture of experts, against a dense model that reads as many bytes for each token."""

import argparse
from functools import partial
from typing import Any

import torch
from measure import CACHE, best_times, header, machine, row
from transformers import AutoConfig, AutoModelForCausalLM

from hf_quant_plugin import QuantConfig, report

# hidden size, an expert's intermediate size, experts, and how many of them a token meets
SHAPES = {"Granite 1B-A400M": (1024, 512, 32, 8), "OLMoE 1B-7B": (2048, 1024, 16, 8)}  # the real OLMoE has 64
# A small vocabulary keeps the head, which costs both models the same, from hiding the difference.
VOCABULARY, NEW_TOKENS = 512, 32


def saved(model_type: str, name: str, **sizes: int) -> Any:
    """A random model at 4 bits, which is built once."""
    folder = CACHE / f"{model_type} {name} {sizes['num_hidden_layers']}"
    if not folder.exists():
        config = AutoConfig.for_model(model_type, vocab_size=VOCABULARY, **sizes)
        dense = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        options = {"config": config, "state_dict": dense.state_dict(), "dtype": torch.bfloat16}
        type(dense).from_pretrained(None, quantization_config=QuantConfig(), **options).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--prepare", action="store_true", help="only build the models")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    print(machine(), args)
    header("shape", "model", "MB", "tokens/s", "experts / this")
    for name in args.shapes:
        hidden, inner, experts, chosen = SHAPES[name]
        heads = {"num_attention_heads": hidden // 128, "num_key_value_heads": hidden // 256}
        sizes = {"hidden_size": hidden, "num_hidden_layers": args.layers, **heads}
        routing = {"num_local_experts": experts, "num_experts_per_tok": chosen}
        mixture = saved("mixtral", name, intermediate_size=inner, **routing, **sizes)
        dense = saved("llama", name, intermediate_size=inner * chosen, **sizes)
        if args.prepare:
            continue
        models = {
            "experts": AutoModelForCausalLM.from_pretrained(mixture),
            "dense": AutoModelForCausalLM.from_pretrained(dense),
            "dense, fuse=False": AutoModelForCausalLM.from_pretrained(
                dense, quantization_config=QuantConfig(fuse=False)
            ),
        }
        prompt = torch.arange(100, 104)[None]
        jobs = {
            (key, count): partial(model.generate, prompt, max_new_tokens=count, min_new_tokens=count, do_sample=False)
            for key, model in models.items()
            for count in (1, 1 + NEW_TOKENS)
        }
        times = best_times(jobs, args.repeats)
        speeds = {key: NEW_TOKENS / (times[key, 1 + NEW_TOKENS] - times[key, 1]) for key in models}
        for key, model in models.items():
            row(name, key, report(model).bytes / 1e6, speeds[key], speeds["experts"] / speeds[key])


if __name__ == "__main__":
    main()
