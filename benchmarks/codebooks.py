"""Tokens a second for other tools' formats: a Q4_K_M file beside llama.cpp, and NF4, FP4 and FP8 beside uniform."""

import argparse
import inspect
from functools import partial
from pathlib import Path

from llama_cpp_peer import LlamaCpp, gguf_of
from measure import CACHE, LARGE, Runner, decode_and_prefill, generate, header, machine, row
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from hf_quant_plugin import QuantConfig

PEER, FOUR, EIGHT = "llama.cpp Q4_K_M", "uniform, 4 bits", "uniform, 8 bits"
# What each model is made with, and the row that it is compared with.
MADE = {
    FOUR: (lambda: QuantConfig(method="rtn"), FOUR),
    "bitsandbytes NF4, nested": (
        lambda: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
        FOUR,
    ),
    "mxfp4": (lambda: QuantConfig(codebook="mxfp4"), FOUR),
    "nvfp4": (lambda: QuantConfig(codebook="nvfp4"), FOUR),
    EIGHT: (lambda: QuantConfig(method="rtn", bits=8), EIGHT),
    "fp8": (lambda: QuantConfig(codebook="fp8"), EIGHT),
}


def open_packed(path: Path, **options: object) -> Runner:
    return partial(generate, AutoModelForCausalLM.from_pretrained(path, quantization_config=QuantConfig(), **options))


def cached(model: str, name: str) -> Path:
    path = CACHE / f"{Path(model).name}-{name.replace(',', '').replace(' ', '-')}"
    if not (path / "model.safetensors").exists():
        make_config, _ = MADE[name]
        AutoModelForCausalLM.from_pretrained(model, quantization_config=make_config()).save_pretrained(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE, help="a Llama-shaped model, which llama.cpp needs")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    dense = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto")
    file = gguf_of(dense, "Q4_K_M")
    runners = {
        PEER: LlamaCpp(file, flash_attention=True).generate,
        "the same file": open_packed(file.parent, gguf_file=file.name, dtype=dense.dtype),
        **{name: open_packed(cached(args.model, name), dtype=dense.dtype) for name in MADE},
    }
    print(machine())
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    for name, runner in runners.items():  # warms up, and shows that each one really runs the model
        print(f"{name}: {tokenizer.decode(runner(tokenizer('The capital of France is').input_ids, 6))!r}")

    text = tokenizer(inspect.getsource(argparse), verbose=False).input_ids
    decode, prefill = decode_and_prefill(runners, text, args.repeats)
    header("tokens/s", "compared with", "decode", "prefill")
    for name in runners:
        other = MADE[name][1] if name in MADE else PEER
        row(name, other, *(f"{speed[name]:.3g} ({speed[name] / speed[other]:.2f}x)" for speed in (decode, prefill)))


if __name__ == "__main__":
    main()
