"""What the benchmarks share: interleaved timing, and a description of the machine."""

import os
import platform
import time
from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

Key = TypeVar("Key", bound=Hashable)
Runner = Callable[[list[int], int], list[int]]  # takes a prompt, and how many tokens to add

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT, PREFILL, NEW = 4, 128, 32  # tokens in the two prompts, and those to decode
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "hf_quant_plugin-benchmarks"


def best_times(jobs: Mapping[Key, Callable[[], object]], repeats: int) -> dict[Key, float]:
    """Runs the jobs in turn, `repeats` times over, so that a busy moment hits them all alike."""
    best = dict.fromkeys(jobs, float("inf"))
    for _ in range(repeats):
        for key, job in jobs.items():
            start = time.perf_counter()
            job()
            best[key] = min(best[key], time.perf_counter() - start)
    return best


def generate(model: Any, prompt: list[int], count: int, each: Any = None, batch: int = 1) -> list[int]:
    ids = torch.tensor([[token + i for token in prompt] for i in range(batch)])
    options: dict[str, Any] = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    options |= {"logits_processor": [lambda _, scores: each() or scores]} if each else {}
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def decode_and_prefill(
    runners: Mapping[str, Runner], text: list[int], repeats: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Returns each runner's tokens a second, in decoding and in prefill. Their prompts are the start of `text`."""
    jobs = {
        (name, length, count): partial(runner, text[:length], count)
        for length, count in [(SHORT, 1), (SHORT, NEW + 1), (PREFILL, 1)]
        for name, runner in runners.items()
    }
    times = best_times(jobs, repeats)
    decode = {name: NEW / (times[name, SHORT, NEW + 1] - times[name, SHORT, 1]) for name in runners}
    return decode, {name: PREFILL / times[name, PREFILL, 1] for name in runners}


def machine() -> str:
    return (
        f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads; "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )


def row(*cells: object) -> None:
    """Prints one line of a Markdown table."""
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    row(*("---" for _ in cells))


def remember_outputs(dense: Any) -> None:
    """Every row is scored on the same windows, so the dense model runs each only once."""
    forward = dense.forward
    run = cache(lambda ids: forward(input_ids=torch.tensor([ids]), use_cache=False))
    dense.forward = lambda input_ids: run(tuple(input_ids[0].tolist()))


def write_dense_gguf(dense: Any, path: Path) -> None:
    """Writes a dense model in floats, for llama.cpp's own quantizer to start from."""
    from hf_quant_plugin.exports.gguf.assembly import assemble
    from hf_quant_plugin.exports.gguf.file import write_file
    from hf_quant_plugin.exports.sources import Sources

    write_file(assemble(dense, Sources(), {}), path, "F16")


def windows_of(text: Path, model: str, count: int, length: int = 512) -> torch.Tensor:
    """Returns the token ids of windows that are evenly spread over a text."""
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(model)(text.read_text("utf-8"), verbose=False).input_ids
    stride = (len(tokens) - length) // count
    return torch.tensor([tokens[i * stride : i * stride + length] for i in range(count)])
