"""LoRA on a 4-bit base against LoRA on the dense fp32 one: held-out loss, step time and memory (Linux only)."""

import argparse
import copy
import subprocess
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from loading import watch
from measure import CACHE, SMALL, best_times, header, machine, row
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_quant_plugin import QuantConfig, evaluate

MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
RATE = 5e-4


def load(name: str | Path, **options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


def bases(name: str) -> dict[str, str | Path]:
    """The dense model, and a saved copy with the default `QuantConfig`."""
    folder = CACHE / f"{Path(name).name}-lora-base"
    if not (folder / "model.safetensors").exists():
        load(name, quantization_config=QuantConfig()).save_pretrained(folder)
    return {"dense fp32": name, "4-bit": folder}


def with_lora(base: Any) -> tuple[Any, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE, fused=True)


def step(model: Any, optimiser: torch.optim.Optimizer, ids: torch.Tensor) -> None:
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    optimiser.step()
    optimiser.zero_grad()


def train(model: Any, optimiser: torch.optim.Optimizer, batches: list[torch.Tensor]) -> None:
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda done: 1 - done / len(batches))
    for ids in batches:
        step(model, optimiser, ids)
        schedule.step()


def windows(name: str, file: Path, count: int, length: int) -> list[torch.Tensor]:
    ids = AutoTokenizer.from_pretrained(name)(file.read_text(), return_tensors="pt", verbose=False).input_ids
    return [ids[:, i * ((ids.shape[1] - length) // count) :][:, :length] for i in range(count)]


@torch.no_grad()
def mean_loss(model: Any, batches: list[torch.Tensor]) -> str:
    return f"{sum(model.eval()(input_ids=ids, labels=ids).loss.item() for ids in batches) / len(batches):.3f}"


def compare_losses(args: argparse.Namespace) -> None:
    name = args.model or SMALL
    training = windows(name, args.train, args.steps, args.length)
    held_out = windows(name, args.held_out, args.windows, args.length)
    header("base", "before", "after", "after merge_and_unload")
    for label, source in reversed(bases(name).items()):
        before = mean_loss(base := load(source), held_out)
        model, optimiser = with_lora(base)
        train(model, optimiser, training)
        if args.keep:
            model.save_pretrained(args.keep / label)
        after = mean_loss(model, held_out)
        row(label, before, after, mean_loss(model.merge_and_unload(), held_out) if source != name else "")


def compare_merges(args: argparse.Namespace) -> None:
    name = args.model or SMALL
    model, optimiser = with_lora(load(name, quantization_config=QuantConfig()))
    train(model, optimiser, windows(name, args.train, args.steps, args.length))
    with TemporaryDirectory() as scratch:
        model.save_pretrained(adapter := Path(scratch, "adapter"))
        flags = [
            "--calibration",
            args.train,
            "--calibration-samples",
            "32",
            "--dtype",
            "float32",
            "--eval-windows",
            "0",
        ]
        subprocess.run(["hf-quant", "merge", adapter, merged := Path(scratch, "merged"), *flags], check=True)
        results = {
            "the bare base": lambda: load(name, quantization_config=QuantConfig()),
            "merge_and_unload": lambda: copy.deepcopy(model).merge_and_unload(),
            "hf-quant merge": lambda: load(merged),
        }
        header("model", "KL from the adapted model")
        for label, make in results.items():
            row(label, evaluate(make(), model, args.held_out, windows=args.windows, window_length=args.length).kl)


def two_steps(result: Connection, source: str | Path, length: int) -> None:
    model, optimiser = with_lora(load(source))
    for _ in range(2):  # the optimiser's state exists from the second on
        step(model, optimiser, torch.arange(100, 100 + length)[None])
    result.send(())


def compare_memory(args: argparse.Namespace) -> None:
    header("base", "peak anonymous GB", "peak RSS GB")
    for label, source in bases(args.model or MEDIUM).items():
        row(label, *(peak / 1e9 for peak in watch(two_steps, source, args.length)))


def compare_steps(args: argparse.Namespace) -> None:
    ids = torch.arange(100, 100 + args.length)[None]
    jobs = {
        label: partial(step, *with_lora(load(source)), ids) for label, source in bases(args.model or MEDIUM).items()
    }
    times = best_times(jobs, args.repeats)
    header("base", "seconds a step", "to dense")
    for label, seconds in times.items():
        row(label, seconds, seconds / times["dense fp32"])


def main() -> None:
    jobs = {"loss": compare_losses, "merge": compare_merges, "step": compare_steps, "memory": compare_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument(
        "train", type=Path, nargs="?", help="for loss and merge: WikiText-2's valid.txt, or any other text"
    )
    parser.add_argument("held_out", type=Path, nargs="?", help="for loss and merge: its test.txt")
    parser.add_argument("--model", help=f"default: {SMALL} for loss and merge, {MEDIUM} otherwise")
    parser.add_argument("--length", type=int, default=256, help="tokens in a step")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--windows", type=int, default=8, help="of held-out text")
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--keep", type=Path, help="a folder for the trained adapters")
    args = parser.parse_args()
    if args.job in ("loss", "merge") and not args.held_out:
        parser.error("loss needs a text to train on and a held-out one")
    print(machine(), f"{args.length} tokens a step")
    jobs[args.job](args)


if __name__ == "__main__":
    main()
