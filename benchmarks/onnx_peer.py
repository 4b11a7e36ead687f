"""Tokens a second in ONNX Runtime on our export, beside our own kernel on the same weights."""

import argparse
import os
import time
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from loading import watch
from measure import CACHE, SMALL, best_times, header, machine, row
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_quant_plugin import QuantConfig, export

SHORT, PREFILL, NEW = 4, 128, 32
OURS = "our kernel"


class OnnxRuntime:
    def __init__(self, folder: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next runner
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        caches = [each for each in self.session.get_inputs() if each.name.startswith("past_key_values")]
        self.empty = {each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in caches}

    def generate(self, prompt: list[int], count: int) -> list[int]:
        tokens, new, past = list(prompt), len(prompt), self.empty
        for _ in range(count):
            feed = {
                "input_ids": np.array([tokens[-new:]]),
                "attention_mask": np.ones((1, len(tokens)), np.int64),
                "position_ids": np.arange(len(tokens))[None, -new:],
            }
            logits, *present = self.session.run(None, feed | past)
            tokens.append(int(logits[0, -1].argmax()))
            new, past = 1, dict(zip(past, present, strict=True))
        return tokens[len(prompt) :]


def prepare(result: Connection, name: str, options: dict[str, Any], folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype="auto", quantization_config=QuantConfig(**options))
    model.save_pretrained(folder / "native")
    start = time.process_time()
    export(model, folder / "onnx", format="onnx")
    result.send((time.process_time() - start,))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--embedding-bits", type=int)
    parser.add_argument("--repeats", type=int, default=3, help="0 only exports")
    args = parser.parse_args()

    print(machine(), args.model)
    folder = CACHE / f"{Path(args.model).name}-{args.method}-{args.embedding_bits}"
    if not (folder / "onnx").exists():
        options = {"method": args.method, "embedding_bits": args.embedding_bits}
        seconds, anonymous, _ = watch(prepare, args.model, options, folder)
        print(f"The export took {seconds:.0f} CPU seconds. Peak anonymous memory was {anonymous / 1e9:.2f} GB.")
    if not args.repeats:
        return
    model = AutoModelForCausalLM.from_pretrained(folder / "native", dtype="auto")

    def ours(prompt: list[int], count: int) -> list[int]:
        output = model.generate(torch.tensor([prompt]), max_new_tokens=count, min_new_tokens=count, do_sample=False)
        return output[0, len(prompt) :].tolist()

    runners = {OURS: ours, "ONNX Runtime": OnnxRuntime(folder / "onnx").generate}
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    for name, runner in runners.items():
        print(f"{name}: {tokenizer.decode(runner(tokenizer('The capital of France is').input_ids, 6))!r}")
    jobs = {
        (name, length, count): partial(runner, list(range(100, 100 + length)), count)
        for length, count in ((SHORT, 1), (SHORT, NEW + 1), (PREFILL, 1))
        for name, runner in runners.items()
    }
    times = best_times(jobs, args.repeats)
    decode = {name: NEW / (times[name, SHORT, NEW + 1] - times[name, SHORT, 1]) for name in runners}
    prefill = {name: PREFILL / times[name, PREFILL, 1] for name in runners}
    header("tokens/s", "decode", f"x {OURS}", "prefill", f"x {OURS}")
    for name in runners:
        row(name, decode[name], decode[name] / decode[OURS], prefill[name], prefill[name] / prefill[OURS])


if __name__ == "__main__":
    main()
