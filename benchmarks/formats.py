"""Other libraries' formats: the decode speed of imports, and the memory of a round trip (Linux only)."""

import argparse
import gc
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from loading import watch
from measure import CACHE, LARGE, best_times, header, machine, row
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_quant_plugin import QuantConfig, export, report

FORMATS = ("compressed-tensors", "gptq", "awq", "hqq")
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"


def load(source: str | Path, **options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(source, dtype="auto", quantization_config=QuantConfig(**options))


def native_folder(name: str) -> Path:
    if not (folder := CACHE / "formats" / Path(name).name / "native").exists():
        load(name, method="rtn").save_pretrained(folder)
    return folder


def check_same_codes(model: Any, other: Any) -> None:
    pairs = [(a, b) for a, b in zip(model.modules(), other.modules(), strict=True) if hasattr(a, "stored")]
    assert pairs and all(a.stored().equals(b.stored()) for a, b in pairs)


def edited(source: Path, folder: Path, leaf: str, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    shutil.copytree(source, folder)
    for file in source.glob("*.safetensors"):
        tensors = {name: change(t) if name.endswith(leaf) else t for name, t in load_file(file).items()}
        save_file(tensors, folder / file.name, metadata={"format": "pt"})


def shuffled(groups: torch.Tensor) -> torch.Tensor:
    """Layers that share an input share an order, as they do after GPTQ."""
    return groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))]


def prepare(name: str) -> dict[str, Path]:
    """Exports to each format, and checks that the codes come back. Two edited copies have the layouts, though not
    the values, of checkpoints that our methods never make."""
    native = native_folder(name)
    folders = {each: native.parent / each for each in ("native", *FORMATS, "gptq, act-order", "hqq, float zero points")}
    if not all(folder.exists() for folder in folders.values()):
        model = load(native)
        for format in FORMATS:
            export(model, folders[format], format=format)
            check_same_codes(model, load(folders[format]))
            print(f"{format}: the same codes, scales and zero points came back")
        edited(folders["gptq"], folders["gptq, act-order"], ".g_idx", shuffled)
        edited(folders["hqq"], folders["hqq, float zero points"], ".zero", lambda zero: zero + 0.01)
    return folders


def speed(name: str, repeats: int) -> None:
    models = {label: load(folder) for label, folder in prepare(name).items()}
    prompt = torch.arange(100, 104)[None]
    jobs = {
        (label, count): partial(model.generate, prompt, max_new_tokens=count, min_new_tokens=count, do_sample=False)
        for label, model in models.items()
        for count in (1, 33)
    }
    best = best_times(jobs, repeats)
    rates = {label: 32 / (best[label, 33] - best[label, 1]) for label in models}
    header("", "tokens/s", "against native")
    for label, rate in rates.items():
        row(label, rate, rate / rates["native"])


def round_trip(result: Connection, native: Path, format: str, folder: str) -> None:
    model, start = load(native), time.perf_counter()
    export(model, folder, format=format)
    writing = time.perf_counter() - start
    del model
    gc.collect()
    start = time.perf_counter()
    model = load(folder)
    result.send((writing, time.perf_counter() - start, report(model).bytes))


def memory(name: str, formats: list[str]) -> None:
    native = native_folder(name)
    header("", "export seconds", "import seconds", "packed GB", "peak anonymous GB", "over packed", "peak RSS GB")
    for format in formats:
        with tempfile.TemporaryDirectory() as folder:
            writing, reading, packed, anonymous, resident = watch(round_trip, native, format, folder)
        row(format, writing, reading, packed / 1e9, anonymous / 1e9, (anonymous - packed) / 1e9, resident / 1e9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["prepare", "speed", "memory"])
    parser.add_argument("--model")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="for memory")
    args = parser.parse_args()
    name = args.model or (LARGE if args.job == "memory" else MEDIUM)
    print(machine(), name)
    jobs = {"speed": partial(speed, repeats=args.repeats), "memory": partial(memory, formats=args.formats)}
    jobs.get(args.job, prepare)(name)


if __name__ == "__main__":
    main()
