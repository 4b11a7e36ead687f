"""MiniLM beside ONNX Runtime's dynamic int8, and Whisper beside fp32."""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from measure import CACHE, best_times, header, machine, row
from transformers import AutoModel, AutoModelForSpeechSeq2Seq, AutoProcessor, AutoTokenizer, logging

from hf_quant_plugin import QuantConfig

MINILM, MINILM_ONNX, WHISPER = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "Xenova/all-MiniLM-L6-v2",
    "openai/whisper-base",
)
PEER = "ONNX Runtime, dynamic int8"
TRANSCRIBED_TOKENS = 64  # about what 20 seconds of speech hold


def onnx_runtime() -> Any:
    """Returns a function from the model's inputs to its last hidden states."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    path = CACHE / "all-MiniLM-L6-v2-int8.onnx"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        quantize_dynamic(hf_hub_download(MINILM_ONNX, "onnx/model.onnx"), path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next runner
    session = onnxruntime.InferenceSession(path, options)
    return lambda inputs: torch.from_numpy(session.run(None, {name: each.numpy() for name, each in inputs.items()})[0])


def in_a_burst(run: Any, count: int) -> Any:
    """Torch's threads spin for a while after a call, which would slow a short call of the next runner."""
    return lambda: [run() for _ in range(count)]


def embed(text: Path) -> None:
    dense, ours = (AutoModel.from_pretrained(MINILM, quantization_config=each) for each in (None, QuantConfig(bits=8)))
    runners = {
        PEER: onnx_runtime(),
        "bits=8": lambda inputs: ours(**inputs)[0],
        "fp32": lambda inputs: dense(**inputs)[0],
    }
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    paragraphs = [line for line in text.read_text("utf-8").splitlines() if len(line) > 900]
    header("sentences x tokens", "runner", "ms", "x ONNX Runtime", "least cosine to fp32")
    for (count, length), burst in {(1, 16): 100, (32, 128): 1}.items():
        inputs = dict(tokenizer(paragraphs[:count], max_length=length, truncation=True, return_tensors="pt"))
        jobs = {name: in_a_burst(partial(run, inputs), burst) for name, run in runners.items()}
        times, expected = best_times(jobs, 9), runners["fp32"](inputs).mean(1)
        for name, run in runners.items():
            cosine = torch.cosine_similarity(run(inputs).mean(1), expected).min()
            row(f"{count} x {length}", name, 1000 * times[name] / burst, times[PEER] / times[name], f"{cosine:.5f}")


def transcribe() -> None:
    """The sound is noise and the number of tokens is fixed, so that each model does the same work."""
    configs = {"fp32": None, "bits=8": QuantConfig(bits=8), "bits=4": QuantConfig()}
    configs["bits=4, embedding_bits=6"] = QuantConfig(embedding_bits=6)
    load = partial(AutoModelForSpeechSeq2Seq.from_pretrained, WHISPER, dtype=torch.float32)
    sound = torch.randn(30 * 16000, generator=torch.Generator().manual_seed(0)) / 10
    features = AutoProcessor.from_pretrained(WHISPER)(sound.numpy(), sampling_rate=16000, return_tensors="pt")
    options = {"max_new_tokens": TRANSCRIBED_TOKENS, "min_new_tokens": TRANSCRIBED_TOKENS, "language": "en"}
    jobs = {
        name: partial(load(quantization_config=each).generate, **features, **options) for name, each in configs.items()
    }
    times = best_times(jobs, 4)
    header("Whisper-base, 30 s of sound", "seconds", "x fp32")
    for name, seconds in times.items():
        row(name, seconds, times["fp32"] / seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="long paragraphs, one on each line, such as WikiText-2's test.txt")
    parser.add_argument("--only", choices=["minilm", "whisper"])
    args = parser.parse_args()

    logging.set_verbosity_error()
    print(machine())
    with torch.no_grad():
        if args.only != "whisper":
            embed(args.text)
        if args.only != "minilm":
            transcribe()


if __name__ == "__main__":
    main()
