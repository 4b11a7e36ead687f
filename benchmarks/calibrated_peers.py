"""Runs one peer on token ids, and saves the blocks' weights as it rounded them.

It runs in a virtual environment of its own, and imports nothing from this project:
    python3 -m venv .venv-peers && .venv-peers/bin/pip install torch==2.13.0 -r benchmarks/peers.txt
"""

import argparse
import time
from importlib.metadata import version

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP_SIZE = 64


def llm_compressor(model, ids, args):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier

    torch.Tensor.pin_memory = lambda tensor: tensor  # its AWQ pins activations, which fails with no accelerator
    weights = {"num_bits": args.bits, "type": "int", "symmetric": False, "strategy": "group", "group_size": GROUP_SIZE}
    scheme = {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]}
    recipe = [GPTQModifier(**scheme)] if args.peer.endswith("gptq") else [AWQModifier(), QuantizationModifier(**scheme)]
    data = Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()})
    oneshot(model=model, dataset=data, recipe=recipe, max_seq_length=ids.shape[1], num_calibration_samples=len(ids))

    from compressed_tensors.quantization import fake_quantize

    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            grid = (layer.weight_scale, layer.weight_zero_point, layer.quantization_scheme.weights)
            layer.weight.data.copy_(fake_quantize(layer.weight, *grid))
    return model, version("llmcompressor")


def auto_round(model, ids, args):
    from auto_round import AutoRound

    options = {"bits": args.bits, "group_size": GROUP_SIZE, "sym": False, "iters": args.steps, "amp": False}
    data = {"dataset": list(ids.split(1)), "nsamples": len(ids), "seqlen": ids.shape[1], "batch_size": 1}
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    return AutoRound(model, tokenizer, enable_torch_compile=False, **options, **data).quantize()[0], version(
        "auto-round"
    )


PEERS = {"llm-compressor-gptq": llm_compressor, "llm-compressor-awq": llm_compressor, "auto-round": auto_round}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    for name, kind in (("model", str), ("ids", str), ("bits", int), ("steps", int), ("output", str)):
        parser.add_argument(name, type=kind)
    args = parser.parse_args()
    start = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    names = [name for name, _ in model.named_parameters()]
    model, release = PEERS[args.peer](model, load_file(args.ids)["ids"], args)
    seconds = time.perf_counter() - start
    tensors = {name: model.get_parameter(name).detach().float().clone() for name in names}
    save_file(tensors, args.output, {"seconds": str(seconds), "version": release})


if __name__ == "__main__":
    main()
