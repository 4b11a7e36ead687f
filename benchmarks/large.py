"""Peak memory to quantize, save, reload and generate with a model of Llama 2 7B's shape. Linux only.

The weights are random, and the same in each block. It needs 22 GB of disk.
"""

import argparse
import json
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from loading import watch
from measure import header, machine, row
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig

from hf_quant_plugin import QuantConfig, report


def write_dense(folder: Path, layers: int) -> None:
    """One file for each block, so that the dense model is never in memory."""
    config = LlamaConfig(num_hidden_layers=layers, dtype="bfloat16", architectures=["LlamaForCausalLM"])
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in AutoModelForCausalLM.from_config(config).named_parameters()}
    files = {name: f"block-{name.split('.')[2] if '.layers.' in name else 'none'}.safetensors" for name in shapes}
    values: dict[str, torch.Tensor] = {}
    for file in dict.fromkeys(files.values()):
        tensors = {}
        for name in (name for name in shapes if files[name] == file):
            if (role := name.split(".")[-2]) not in values:
                values[role] = torch.randn(shapes[name]).mul_(0.02).add_(len(shapes[name]) == 1).bfloat16()
            tensors[name] = values[role]
        save_file(tensors, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def run(result: Connection, folder: Path, method: str | None, save_to: Path | None) -> None:
    options = {"quantization_config": QuantConfig(method=method)} if method else {}
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    if save_to:
        model.save_pretrained(save_to)
    tokens = model.generate(torch.arange(100, 116)[None], max_new_tokens=8, min_new_tokens=8, do_sample=False)
    result.send((report(model).bytes, tokens.tolist()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()

    print(machine(), args)
    with tempfile.TemporaryDirectory() as folder:
        dense, packed = Path(folder, "dense"), Path(folder, "packed")
        write_dense(dense, args.layers)
        results = {"quantize, save and generate": watch(run, dense, args.method, packed)}
        results["reload and generate"] = watch(run, packed, None, None)
    header("", "packed GB", "peak anonymous GB", "over packed", "peak RSS GB")
    for name, (size, _, anonymous, resident) in results.items():
        row(name, size / 1e9, anonymous / 1e9, (anonymous - size) / 1e9, resident / 1e9)
    print("The same tokens:", len({str(tokens) for _, tokens, *_ in results.values()}) == 1)


if __name__ == "__main__":
    main()
