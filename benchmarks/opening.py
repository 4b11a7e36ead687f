"""Time and memory to open other tools' checkpoints and then generate, beside the size of their files. Linux only."""

import argparse
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from loading import watch
from measure import header, machine, row
from transformers import AutoModelForCausalLM

from hf_quant_plugin import QuantConfig, report


def open_and_generate(result: Connection, path: Path) -> None:
    folder, options = (path, {}) if path.is_dir() else (path.parent, {"gguf_file": path.name})
    start = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", quantization_config=QuantConfig(), **options)
    seconds = time.perf_counter() - start
    model.generate(torch.arange(100, 228)[None], max_new_tokens=16, min_new_tokens=16, do_sample=False)
    result.send((seconds, report(model).bytes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+", help="GGUF files, or folders with safetensors files")
    print(machine())
    header("", "seconds", "file GB", "in memory", "peak anonymous GB", "peak RSS GB")
    for path in parser.parse_args().paths:
        stored = sum(file.stat().st_size for file in (path.glob("*.safetensors") if path.is_dir() else [path]))
        seconds, held, anonymous, resident = watch(open_and_generate, path)
        row(path.name, seconds, stored / 1e9, f"{held / stored:.3f}x", anonymous / 1e9, resident / 1e9)


if __name__ == "__main__":
    main()
