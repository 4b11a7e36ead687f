"""A chat model's greedy answers and its KL, dense and with trellis codes."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
from measure import CACHE, LARGE, header, machine, remember_outputs, row, windows_of
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_quant_plugin import QuantConfig, evaluate, report

QUESTIONS = [
    "What is the capital of Australia? Answer in one sentence.",
    "A book costs 12 dollars. How much do 7 books cost? Answer in one sentence.",
    "Translate into French: The cat is sleeping on the bed.",
    "Give one Python expression that reverses the string s.",
    "Why does ice float on water? Answer in one sentence.",
    "Who wrote Pride and Prejudice, and in which century?",
]


def answer(model: Any, tokenizer: Any, question: str) -> str:
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return " ".join(tokenizer.decode(tokens, skip_special_tokens=True).split())


def calibrated(args: argparse.Namespace, bits: int) -> Any:
    """This takes long, so the result is cached."""
    path = CACHE / f"{Path(args.model).name}-trellis-{bits}-{args.calibration.stem}-{args.samples}"
    if not (path / "model.safetensors").exists():
        ids = windows_of(args.calibration, args.model, args.samples)
        config = QuantConfig(codebook="trellis", bits=bits, calibration=ids, calibration_samples=args.samples)
        AutoModelForCausalLM.from_pretrained(args.model, dtype="auto", quantization_config=config).save_pretrained(path)
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="WikiText-2's valid.txt")
    parser.add_argument("text", type=Path, help="WikiText-2's test.txt")
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--bits", type=int, nargs="*", default=[3, 2], help="for gptq")
    parser.add_argument("--bits-without-data", type=int, nargs="*", default=[4])
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--windows", type=int, default=4)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    load = partial(AutoModelForCausalLM.from_pretrained, args.model, dtype=torch.float32)
    configs = {bits: QuantConfig(codebook="trellis", bits=bits) for bits in args.bits_without_data}
    models = {f"{bits} bits, no data": load(quantization_config=config) for bits, config in configs.items()}
    models |= {f"{bits} bits, gptq": calibrated(args, bits) for bits in args.bits}
    dense = load()
    print(machine(), args.model)
    header("model", "stored bits", "KL", *QUESTIONS)
    row("dense", "", "", *(answer(dense, tokenizer, question) for question in QUESTIONS))
    remember_outputs(dense)
    for name, model in models.items():
        kl = evaluate(model, dense, args.text, tokenizer=tokenizer, windows=args.windows).kl
        row(name, report(model).bits_per_weight, kl, *(answer(model, tokenizer, question) for question in QUESTIONS))


if __name__ == "__main__":
    main()
