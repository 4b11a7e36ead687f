"""Tokens a second through stock generate(), beside the dense model and llama.cpp Q4_0."""

import argparse
import inspect
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from llama_cpp_peer import LlamaCpp, gguf_of
from measure import CACHE, LARGE, NEW, PREFILL, SHORT, best_times, generate, header, machine, row
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_quant_plugin import QuantConfig, fusion

LONG, BATCH = 1024, 8
PEER = "llama.cpp Q4_0"


def quantized(name: str, embedding_bits: int | None, fuse: bool = True) -> Any:
    path = CACHE / f"{Path(name).name}-embeddings-{embedding_bits}"
    if not (path / "model.safetensors").exists():
        config = QuantConfig(embedding_bits=embedding_bits)
        AutoModelForCausalLM.from_pretrained(name, dtype="auto", quantization_config=config).save_pretrained(path)
    return AutoModelForCausalLM.from_pretrained(path, dtype="auto", quantization_config=QuantConfig(fuse=fuse))


def after_a_long_prompt(runner: Callable[..., Any], prompt: list[int]) -> float:
    """Timed from the first token to the last, as the prompt's own time would drown the difference of two runs."""
    times: list[float] = []
    runner(prompt, NEW + 1, lambda: times.append(time.perf_counter()))
    return NEW / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE, help="a Llama-shaped model, which llama.cpp needs")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help=f"leave out the dense model and the {LONG}-token prompt")
    args = parser.parse_args()

    dense = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto")
    default = quantized(args.model, None, fuse=False)
    start = time.perf_counter()
    fusion.fuse(default)
    print(f"{machine()}; probing took {time.perf_counter() - start:.2f} s")
    runners = {
        PEER: LlamaCpp(gguf_of(dense, "Q4_0")).generate,
        "embedding_bits=6": partial(generate, quantized(args.model, 6)),
        "default": partial(generate, default),
    }
    fused, full = list(runners)[1:], [] if args.quick else list(runners)
    runners["embedding_bits=6, fuse=False"] = partial(generate, quantized(args.model, 6, fuse=False))
    runners |= {} if args.quick else {f"dense {str(dense.dtype).removeprefix('torch.')}": partial(generate, dense)}
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    for name, runner in runners.items():  # warms up, and shows that each one really runs the model
        print(f"{name}: {tokenizer.decode(runner(tokenizer('The capital of France is').input_ids, 6))!r}")

    text = tokenizer(inspect.getsource(argparse), verbose=False).input_ids
    jobs: dict[Any, Any] = {
        (name, length, count): partial(runner, text[:length], count)
        for length, count in [(SHORT, 1), (SHORT, NEW + 1), (PREFILL, 1)]
        for name, runner in runners.items()
    }
    for name in fused:
        jobs |= {
            (name, BATCH, count): partial(runners[name], text[:SHORT], count, batch=BATCH) for count in (1, NEW + 1)
        }
    times, long = best_times(jobs, args.repeats), dict.fromkeys(full, 0.0)
    for name in full * args.repeats:
        long[name] = max(long[name], after_a_long_prompt(runners[name], text[:LONG]))

    def decode(name: str, case: int) -> float:
        return NEW / (times[name, case, NEW + 1] - times[name, case, 1])

    def beside(ours: float, theirs: float) -> str:
        return f"{ours:.3g} ({ours / theirs:.2f}x)"

    header("tokens/s (x llama.cpp)", "decode", "prefill", f"decode after {LONG}", f"batch {BATCH} (x its prefill)")
    peer_prefill = PREFILL / times[PEER, PREFILL, 1]
    for name in runners:
        row(
            name,
            beside(decode(name, SHORT), decode(PEER, SHORT)),
            beside(PREFILL / times[name, PREFILL, 1], peer_prefill),
            beside(long[name], long[PEER]) if name in long else "",
            beside(BATCH * decode(name, BATCH), peer_prefill) if name in fused else "",
        )


if __name__ == "__main__":
    main()
