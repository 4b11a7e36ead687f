"""Time and peak memory to quantize while loading, and to load the saved result. Linux only."""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from measure import LARGE, best_times, header, machine, row
from transformers import AutoConfig, AutoModelForCausalLM

from hf_quant_plugin import QuantConfig, report


def load_and_generate(result: Connection, name: str, options: dict[str, Any], save_to: str | None) -> None:
    AutoModelForCausalLM._model_mapping[type(AutoConfig.from_pretrained(name))]  # imports the model's code
    start = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(name, dtype="auto", **options)
    seconds = time.perf_counter() - start
    model.generate(torch.arange(100, 228)[None], max_new_tokens=16, min_new_tokens=16, do_sample=False)
    result.send((seconds, report(model).bytes))
    if save_to:
        model.save_pretrained(save_to)


def watch(job: Callable[..., None], *arguments: Any) -> tuple[Any, ...]:
    """Runs a job in a new process. Gives what it sent, then its peak anonymous memory and peak RSS until then."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("spawn").Process(target=job, args=(sender, *arguments))
    process.start()
    sender.close()
    peaks = {"RssAnon": 0, "VmRSS": 0}
    while not receiver.poll(0.02):
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if (name := line.partition(":")[0]) in peaks:
                peaks[name] = max(peaks[name], int(line.split()[1]) * 1024)
    sent = receiver.recv()
    process.join()
    return *sent, *peaks.values()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--embedding-bits", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    print(machine(), args.model)
    with tempfile.TemporaryDirectory() as folder:
        options = {"quantization_config": QuantConfig(embedding_bits=args.embedding_bits)}
        results = {"quantize on load": watch(load_and_generate, args.model, options, folder)}
        results["load the saved model"] = min(watch(load_and_generate, folder, {}, None) for _ in range(args.repeats))
        files = list(Path(folder).glob("*.safetensors"))
        reading = best_times({"read": lambda: [file.read_bytes() for file in files]}, args.repeats)["read"]
    header("", "seconds", "packed GB", "peak anonymous GB", "over packed", "peak RSS GB")
    for name, (seconds, packed, anonymous, resident) in results.items():
        row(name, seconds, packed / 1e9, anonymous / 1e9, (anonymous - packed) / 1e9, resident / 1e9)
    row("read its file, from the page cache", reading, "", "", "", "")


if __name__ == "__main__":
    main()
