"""Finds checkpoints that other libraries wrote, and writes more with packers of its own, in Python's integers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from .models import load, logits, read_config

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data, with other libraries' files, is absent")
# The repository has one or two checkpoints of each format, and ../shared may have more.
PEERS = {
    folder.name: folder
    for root in (DATA / "checkpoints", Path(__file__).parents[1] / "saved" / "peers")
    for folder in sorted(root.glob("*"))
    if folder.is_dir()
}
OTHER_FORMATS = {
    config.parent.name: config.parent
    for config in sorted(Path(__file__).parents[1].glob("saved/other-formats/*/config.json"))
}
# Sizes that every format takes.
SIZES = {"hidden_size": 64, "intermediate_size": 96, "attention_bias": False}


def peer_checkpoint(name):
    """Returns the folder of one of `PEERS`, or skips the test if only ../shared has it and is absent."""
    return PEERS.get(name) or pytest.skip(f"{name} is in ../shared/data, which is absent")


def words(codes, bits):
    """Each row as a little-endian bit stream of int32."""
    size = -(-codes.shape[1] * bits // 32) * 4
    rows = (sum(code << bits * i for i, code in enumerate(row)).to_bytes(size, "little") for row in codes.tolist())
    return torch.frombuffer(bytearray(b"".join(rows)), dtype=torch.int32).view(len(codes), -1)


def random_layer(shape, bits, group_size, lowest_zero=1, seed=None):
    """Codes, scales, zero points, each input's group, and the matrix. A `seed` shuffles the groups."""
    outputs, inputs = shape
    group_of = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    if seed is not None:
        group_of = group_of[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
    codes, groups = torch.randint(2**bits, shape), (outputs, int(group_of.max()) + 1)
    scale = ((torch.rand(groups) + 0.5) * 0.2 / 2**bits).half()
    zero = torch.randint(lowest_zero, 2**bits, groups)
    return codes, scale, zero, group_of, (codes - zero[:, group_of]) * scale.float()[:, group_of]


def gptq_layer(shape, bits=4, group_size=32, v2=False, seed=None):
    codes, scale, zero, group_of, dense = random_layer(shape, bits, group_size, 0 if v2 else 1, seed)
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(zero.T - int(not v2), bits), "scales": scale.T}
    return {**tensors, "g_idx": group_of.int()}, dense


def awq_layer(shape, group_size=32):
    codes, scale, zero, _, dense = random_layer(shape, 4, group_size, 0)
    order = (torch.arange(0, shape[0], 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    return {"qweight": words(codes[order].T, 4), "qzeros": words(zero[order].T, 4), "scales": scale.T}, dense


def is_block_matrix(name, tensor):
    return tensor.dim() == 2 and any(part.isdigit() for part in name.split(".")) and not name.endswith("gate.weight")


def write_foreign(source, folder, settings, make_layer, transposed=False):
    """Packs random layers in place of those of the dense checkpoint `source`. Returns the logits that they give.

    `make_layer(name, shape)` gives a layer's tensors and its matrix, or None to leave it dense.
    """
    dense, packed = load_file(source / "model.safetensors"), {}
    for name, tensor in dense.items():
        layer = name.removesuffix(".weight")
        made = is_block_matrix(name, tensor) and make_layer(layer, (tensor.T if transposed else tensor).shape)
        if made:
            packed |= {f"{layer}.{leaf}": each for leaf, each in made[0].items()}
            dense[name] = made[1].T if transposed else made[1]
        else:
            packed[name] = tensor
    folder.mkdir(exist_ok=True)

    def save(tensors, config):
        tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config))

    save(dense, read_config(source))
    expected = logits(load(folder, dtype=torch.float32))
    save(packed, {**read_config(source), "quantization_config": settings})
    return expected


def gptq_settings(**changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False, **changes}


def stored_weights(model):
    return {name: module.stored() for name, module in model.named_modules() if hasattr(module, "stored")}


def assert_same_weights(model, other):
    """The same codes, scales and zero points, in whichever of their exact forms."""
    mine, theirs = stored_weights(model), stored_weights(other)
    assert mine and mine.keys() == theirs.keys()
    for name, weight in mine.items():
        assert torch.equal(weight.qweight, theirs[name].qweight), name
        assert torch.equal(weight.scale.float(), theirs[name].scale.float()), name
        assert torch.equal(weight.zero(), theirs[name].zero()), name
        orders = (weight.input_order, theirs[name].input_order)
        assert orders[0] is orders[1] or torch.equal(*orders), name
