"""Time and peak memory to quantize a model as it loads and export it to GGUF, in one new process. Linux only."""

import argparse
import tempfile
import time
from multiprocessing.connection import Connection

from loading import watch
from measure import LARGE, header, machine, row
from transformers import AutoModelForCausalLM

from hf_quant_plugin import QuantConfig, export, report


def quantize_and_export(result: Connection, name: str, codebook: str) -> None:
    start = time.perf_counter()
    config = QuantConfig(export_format="gguf", codebook=codebook)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="auto", quantization_config=config)
    loaded = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        export(model, folder, "gguf")
    result.send((loaded - start, time.perf_counter() - loaded, report(model).bytes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--codebook", default="q4_k_m")
    args = parser.parse_args()
    print(machine(), args.model, args.codebook)
    header("seconds to quantize", "seconds to export", "packed GB", "peak anonymous GB", "peak RSS GB")
    quantizing, exporting, *sizes = watch(quantize_and_export, args.model, args.codebook)
    row(round(quantizing), round(exporting), *(size / 1e9 for size in sizes))


if __name__ == "__main__":
    main()
