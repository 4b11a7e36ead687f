"""Tokens a second through stock generate(), beside llama.cpp Q4_0 with flash attention."""

import argparse
import inspect
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peft
from llama_cpp_peer import LlamaCpp, gguf_of
from measure import CACHE, LARGE, NEW, decode_and_prefill, generate, header, machine, row
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_quant_plugin import QuantConfig

LONG = 2048
PEER, OURS = "llama.cpp Q4_0", "embedding_bits=6"


def quantized(name: str, embedding_bits: int | None, **options: Any) -> Any:
    path = CACHE / f"{Path(name).name}-embeddings-{embedding_bits}"
    if not (path / "model.safetensors").exists():
        config = QuantConfig(embedding_bits=embedding_bits)
        AutoModelForCausalLM.from_pretrained(name, dtype="auto", quantization_config=config).save_pretrained(path)
    return AutoModelForCausalLM.from_pretrained(path, dtype="auto", quantization_config=QuantConfig(**options))


def with_adapter(model: Any) -> Any:
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    return peft.get_peft_model(model, config).eval()


def time_long_prompt(runner: Callable[..., Any], prompt: list[int]) -> tuple[float, float]:
    """Returns the tokens a second of decoding and of prefill. The first token's time divides the two."""
    times = [time.perf_counter()]
    runner(prompt, NEW + 1, lambda: times.append(time.perf_counter()))
    return NEW / (times[-1] - times[1]), len(prompt) / (times[1] - times[0])


# Each has how to load it, and whether it runs the long prompt too.
VARIANTS: dict[str, tuple[Callable[[str], Any], bool]] = {
    OURS: (partial(quantized, embedding_bits=6), True),
    "and kv_bits=8": (partial(quantized, embedding_bits=6, kv_bits=8), True),
    "and kv_bits=4": (partial(quantized, embedding_bits=6, kv_bits=4), True),
    "and a rank-16 adapter": (lambda name: with_adapter(quantized(name, 6)), False),
    "and fuse=False": (partial(quantized, embedding_bits=6, fuse=False), False),
    "default": (partial(quantized, embedding_bits=None), False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE, help="an architecture that llama.cpp runs")
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=list(VARIANTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help=f"leave out the {LONG}-token prompt")
    args = parser.parse_args()

    print(machine(), args.model)
    file = gguf_of(AutoModelForCausalLM.from_pretrained(args.model, dtype="auto"), "Q4_0")
    runners = {PEER: LlamaCpp(file, flash_attention=True, context=LONG + 256).generate}
    runners |= {name: partial(generate, VARIANTS[name][0](args.model)) for name in args.variants}
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    for name, runner in runners.items():  # warms up, and shows that each one really runs the model
        print(f"{name}: {tokenizer.decode(runner(tokenizer('The capital of France is').input_ids, 6))!r}")

    text = tokenizer(inspect.getsource(argparse), verbose=False).input_ids
    columns = [*decode_and_prefill(runners, text, 3 * args.repeats), {}, {}]
    long = [] if args.quick else [name for name in runners if name == PEER or VARIANTS[name][1]]
    for name in long * args.repeats:
        for column, speed in zip(columns[2:], time_long_prompt(runners[name], text[:LONG]), strict=True):
            column[name] = max(column.get(name, 0.0), speed)

    header("tokens/s (x llama.cpp)", "decode", "prefill", "long decode", "long prefill")
    for name in runners:
        row(name, *(f"{each[name]:.4g} ({each[name] / each[PEER]:.2f}x)" if name in each else "" for each in columns))


if __name__ == "__main__":
    main()
