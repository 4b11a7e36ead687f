"""KL of our GGUF files beside llama-quantize's, with and without an importance matrix from the same windows.

It needs llama.cpp's `llama-quantize` and `llama-imatrix` on the PATH. Every file is opened again and scored on this
package's kernel. A plain type, such as q4_k, is given to every layer of the blocks, and the embeddings and the head
stay dense. A mix, such as q4_k_m, quantizes the whole model.
"""

import argparse
import hashlib
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from measure import CACHE, SMALL, header, machine, remember_outputs, row, windows_of, write_dense_gguf
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_quant_plugin import QuantConfig, evaluate, export
from hf_quant_plugin.methods.ggml_types import GGML_TYPES, MIXES

PEERS = ("llama-quantize", "llama-imatrix")
METHODS = ("rtn", "awq", "gptq", "tuned", "gptq+target_bits", "tuned+target_bits")


def load(name: str | Path, **options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


def cached(path: Path, *command: object) -> Path:
    """Runs a command, in which None stands for its result, unless that exists."""
    if not path.exists():
        draft = path.with_name(f"draft-{path.name}")
        subprocess.run([str(draft if part is None else part) for part in command], capture_output=True, check=True)
        draft.rename(path)
    return path


def run_peer(peer: str, kind: str, dense: Any, ids: torch.Tensor) -> Path:
    folder = CACHE / f"gguf-{Path(dense.name_or_path).name}"
    folder.mkdir(parents=True, exist_ok=True)
    if not (source := folder / "dense.gguf").exists():
        write_dense_gguf(dense, folder / "draft.gguf")
        (folder / "draft.gguf").rename(source)
    key, options = "no-data", []
    if peer == "llama-imatrix":
        key, text = hashlib.sha256(repr(ids.tolist()).encode()).hexdigest()[:12], folder / "windows.txt"
        # It drops a short last window, and tokenizing again may lose a few tokens, so some are added.
        tokens = [*ids.flatten().tolist(), *ids[0, :256].tolist()]
        text.write_text(AutoTokenizer.from_pretrained(dense.name_or_path).decode(tokens), "utf-8")
        # Generic builds of llama.cpp multiply bf16 very slowly.
        floats = cached(folder / "f32.gguf", "llama-quantize", source, None, "f32")
        command = ["llama-imatrix", "-m", floats, "-f", text, "-c", ids.shape[1], "--no-ppl", "-o", None]
        options = ["--imatrix", cached(folder / f"matrix-{key}.gguf", *command)]
    if kind not in MIXES:
        options += ["--pure", "--token-embedding-type", "f32", "--output-tensor-type", "f32"]
    name = "q2_k" if kind == "q2_k_m" else kind
    return cached(folder / f"{kind}-{key}.gguf", "llama-quantize", *options, source, None, name)


def run_ours(method: str, kind: str, ids: torch.Tensor, folder: Path, args: argparse.Namespace) -> Path:
    method, _, chooses_types = method.partition("+")
    options: dict[str, Any] = {} if method == "rtn" else {"calibration": ids, "tuning_steps": args.steps}
    if chooses_types:
        options["target_bits"] = GGML_TYPES[kind].file_bits
    export(load(args.model, quantization_config=QuantConfig(codebook=kind, method=method, **options)), folder, "gguf")
    return next(folder.glob("*.gguf"))


def quantized_megabytes(path: Path) -> float:
    from gguf import GGUFReader

    return sum(each.n_bytes for each in GGUFReader(path).tensors if "Q" in each.tensor_type.name) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="WikiText-2's valid.txt")
    parser.add_argument("texts", type=Path, nargs="+", help="WikiText-2's test.txt, and any other text to score")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--types", nargs="+", default=["iq4_nl"], choices=[*GGML_TYPES, *MIXES])
    parser.add_argument("--methods", nargs="+", default=[*PEERS, "rtn", "gptq"], choices=[*PEERS, *METHODS])
    parser.add_argument("--samples", type=int, default=32, help="windows to calibrate on")
    parser.add_argument("--windows", type=int, default=16, help="windows to score")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    ids, dense = windows_of(args.calibration, args.model, args.samples), load(args.model)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    remember_outputs(dense)
    print(machine(), args.model)
    header("type", "method", "quantized MB", *(f"KL, {text.name}" for text in args.texts))
    for kind in args.types:
        for method in args.methods:
            with tempfile.TemporaryDirectory() as folder:
                is_peer = method in PEERS
                path = (
                    run_peer(method, kind, dense, ids) if is_peer else run_ours(method, kind, ids, Path(folder), args)
                )
                model = load(path.parent, gguf_file=path.name, quantization_config=QuantConfig())
                scores = (
                    evaluate(model, dense, text, tokenizer=tokenizer, windows=args.windows) for text in args.texts
                )
                row(kind, method, f"{quantized_megabytes(path):.2f}", *(f"{score.kl:.4f}" for score in scores))


if __name__ == "__main__":
    main()
