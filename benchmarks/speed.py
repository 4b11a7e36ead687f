"""Tokens a second through stock generate(), beside the dense model and llama.cpp Q4_0."""

import argparse
import inspect
from functools import partial
from typing import Any

import torch
from llama_cpp_peer import LlamaCpp
from measure import LARGE, best_times, header, machine, row
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_quant_plugin import QuantConfig

SHORT, PREFILL, LONG, NEW = 4, 128, 1024, 32
PEER = "llama.cpp Q4_0"


def generate(model: Any, prompt: list[int], count: int) -> list[int]:
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE, help="a Llama-shaped model, which llama.cpp needs")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-long", action="store_true", help=f"leave out decoding after {LONG} tokens")
    args = parser.parse_args()

    load = partial(AutoModelForCausalLM.from_pretrained, args.model)
    dense = load(dtype="auto")
    baseline = f"dense {str(dense.dtype).removeprefix('torch.')}"
    runners = {
        PEER: LlamaCpp(dense).generate,
        "4 bits, embedding_bits=6": partial(
            generate, load(dtype="auto", quantization_config=QuantConfig(embedding_bits=6))
        ),
        "4 bits": partial(generate, load(dtype="auto", quantization_config=QuantConfig())),
        baseline: partial(generate, dense),
    }
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    print(machine())
    for name, runner in runners.items():  # warms up, and shows that each one really runs the model
        print(f"{name}: {tokenizer.decode(runner(tokenizer('The capital of France is').input_ids, 6))!r}")

    text = tokenizer(inspect.getsource(argparse), verbose=False).input_ids
    cases = [(SHORT, 1), (SHORT, NEW + 1), (PREFILL, 1)]
    long_cases = [] if args.no_long else [(LONG, 1), (LONG, NEW + 1)]
    jobs = {
        (name, length, count): partial(runner, text[:length], count)
        for length, count in cases + long_cases
        for name, runner in runners.items()
        if length < LONG or name != baseline  # that would take minutes
    }
    times = best_times(jobs, args.repeats)

    def decode(name: str, length: int) -> float:
        return NEW / (times[name, length, NEW + 1] - times[name, length, 1])

    header(
        "tokens/s", "decode", "x llama.cpp", "x dense", "prefill", "x llama.cpp", f"decode after {LONG}", "x llama.cpp"
    )
    for name in runners:
        short, prefill = decode(name, SHORT), PREFILL / times[name, PREFILL, 1]
        long = (decode(name, LONG), decode(name, LONG) / decode(PEER, LONG)) if (name, LONG, 1) in times else ("", "")
        ratios = (short / decode(PEER, SHORT), short / decode(baseline, SHORT))
        row(name, short, *ratios, prefill, times[PEER, PREFILL, 1] / times[name, PREFILL, 1], *long)


if __name__ == "__main__":
    main()
