"""KL and time for each calibrated method, beside llm-compressor and AutoRound on the same samples."""

import argparse
import hashlib
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from calibrated_peers import GROUP_SIZE, PEERS
from measure import CACHE, SMALL, header, machine, remember_outputs, row, windows_of
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_quant_plugin import QuantConfig, evaluate, report

SAMPLES = 32


def load(name: str, **options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


def run_peer(peer: str, ids: torch.Tensor, bits: int, args: argparse.Namespace) -> tuple[Any, float, float]:
    """Peers are slow, so their weights are cached."""
    steps = args.steps if peer == "auto-round" else 0
    key = hashlib.sha256(repr((args.model, ids.tolist())).encode()).hexdigest()[:12]
    path = CACHE / f"{peer}-{bits}-{steps}-{key}.safetensors"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            save_file({"ids": ids}, f"{folder}/ids")
            script = Path(__file__).resolve().with_name("calibrated_peers.py")
            command = [args.peer_python.absolute(), script, peer, args.model, "ids", str(bits), str(steps), "output"]
            subprocess.run(command, cwd=folder, stdout=2, check=True)
            Path(folder, "output").rename(path)
    model = load(args.model)
    for name, tensor in load_file(path).items():
        model.get_parameter(name).data = tensor
    with safe_open(path, "pt") as file:  # they store an fp16 scale and a packed zero point for each group
        return model, bits + (16 + bits) / GROUP_SIZE, float(file.metadata()["seconds"])


def run_ours(method: str, ids: torch.Tensor, bits: float, args: argparse.Namespace) -> tuple[Any, float, float]:
    options = {"bits": int(bits)} if bits.is_integer() else {"target_bits": bits}
    options |= {"method": "gptq", "calibration": "self"} if method == "self" else {"method": method, "calibration": ids}
    config = QuantConfig(codebook=args.codebook, calibration_samples=SAMPLES, tuning_steps=args.steps, **options)
    start = time.perf_counter()
    model = load(args.model, quantization_config=config)
    return model, report(model).bits_per_weight, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="WikiText-2's valid.txt")
    parser.add_argument("texts", type=Path, nargs="+", help="WikiText-2's test.txt, and any other text to score")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument(
        "--methods", nargs="+", default=["awq", "gptq"], choices=["awq", "gptq", "tuned", "self", *PEERS]
    )
    parser.add_argument("--bits", type=float, nargs="+", default=[4.0], help="a fraction is target_bits")
    parser.add_argument("--codebook", default="uniform", help="for our methods; give --bits as it has them")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--peer-python", type=Path, default=Path(".venv-peers/bin/python"))
    args = parser.parse_args()

    ids = windows_of(args.calibration, args.model, SAMPLES)
    dense = load(args.model)
    remember_outputs(dense)
    print(machine(), args.model)
    header("method", "bits", "stored bits", "seconds", *(f"KL / perplexity, {text.name}" for text in args.texts))
    for bits in args.bits:
        for method in args.methods:
            model, stored, seconds = (
                run_peer(method, ids, int(bits), args) if method in PEERS else run_ours(method, ids, bits, args)
            )
            scores = (evaluate(model, dense, text) for text in args.texts)
            row(method, bits, stored, round(seconds), *(f"{s.kl:.4f} / {s.perplexity:.2f}" for s in scores))


if __name__ == "__main__":
    main()
