"""The memory of a packed key-value cache, and what it adds to a quantized model's KL from the dense one."""

import argparse
from pathlib import Path

import torch
from measure import SMALL, header, machine, row, windows_of
from transformers import AutoModelForCausalLM

from hf_quant_plugin import QuantConfig
from hf_quant_plugin.cache.install import packed_cache_argument

LENGTH = 2048


def cache_bytes(model: torch.nn.Module, ids: torch.Tensor) -> int:
    """Of the buffers, with their room to grow."""
    output = model.generate(ids, max_new_tokens=1, return_dict_in_generate=True)
    layers = next(value for value in output.values() if hasattr(value, "layers")).layers
    return sum(rows.untyped_storage().nbytes() for layer in layers for rows in layer.stored_rows())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as WikiText-2's test.txt")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--windows", type=int, default=4)
    args = parser.parse_args()

    print(machine(), args)
    windows = windows_of(args.text, args.model, args.windows, LENGTH).split(1)
    dense = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    expected = [dense(ids).logits[0].log_softmax(-1) for ids in windows]
    header("kv_bits", "MB", "KL")
    for bits in (None, 8, 4):
        model = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=QuantConfig(kv_bits=bits))
        total = 0.0
        for ids, theirs in zip(windows, expected, strict=True):
            ours = model(ids, **packed_cache_argument(model)).logits[0].float().log_softmax(-1)
            total += float((theirs.exp() * (theirs - ours)).sum(-1).mean())
        row(bits, cache_bytes(model, windows[0]) / 1e6, f"{total / len(windows):.4f}")


if __name__ == "__main__":
    main()
