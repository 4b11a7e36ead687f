"""What each method holds on a GPU, for Llama-3's shapes. It runs on the meta device, and needs no GPU or network."""

import sys
from pathlib import Path

import torch
from measure import header, row
from transformers.utils.logging import disable_progress_bar

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.meta_gpu import LLAMA_8B, LLAMA_70B, calibration_peak, rounding_peak, weightless_llama

GB = 1e9
CONTEXT = 0.5 * GB  # what CUDA itself takes of a card
MODELS = {"8B": (LLAMA_8B, 32), "70B": (LLAMA_70B, 80)}
# More samples or steps take no more memory on the card, once the batches are full.
DATA = {"calibration": torch.randint(1000, (33, 512)).tolist()}
TUNED = {"method": "tuned", "tuning_steps": 8, **DATA}
CASES = [
    ("8B", 12, "awq", {"method": "awq", **DATA}),
    ("8B", 12, "gptq", {"method": "gptq", **DATA}),
    ("8B", 12, 'gptq, calibration="self"', {"method": "gptq", "calibration": "self", "calibration_samples": 33}),
    ("8B", 12, "gptq, target_bits", {"method": "gptq", "target_bits": 4.0, **DATA}),
    ("8B", 12, "tuned", TUNED),
    ("8B", 24, "tuned", TUNED),
    ("70B", 24, "gptq", {"method": "gptq", **DATA}),
]


def main() -> None:
    disable_progress_bar()
    header("model", "card, GB", "method", "peak, GB")
    for method in ("rtn", "hqq", "sinq"):
        row("8B", "any", f"{method}, its largest layer", rounding_peak(method, 14336, 4096) / GB)
    for name, card, title, options in CASES:
        peak, _ = calibration_peak(weightless_llama(*MODELS[name]), int(card * GB - CONTEXT), **options)
        row(name, card, title, peak / GB)


if __name__ == "__main__":
    main()
