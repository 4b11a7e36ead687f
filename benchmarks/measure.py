"""What the benchmarks share: interleaved timing, and a description of the machine."""

import os
import platform
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import TypeVar

import torch
import transformers

Key = TypeVar("Key", bound=Hashable)

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
