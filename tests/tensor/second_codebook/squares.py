"""A made-up codebook with a tensor of its own: a code stands for `code ** 2 * scale + floor`."""

import torch

from hf_quant_plugin.tensor.codebooks.interface import Codebook, TensorSpec
from hf_quant_plugin.tensor.groups import per_input


def decode(codes, tensors, scheme):
    scale, floor = (per_input(tensors[name].float(), scheme.group_size, codes.shape[1]) for name in ("scale", "floor"))
    return codes.float().square() * scale + floor


CODEBOOKS = {"squares": Codebook(decode=decode, extra_tensors={"floor": TensorSpec((torch.float16,))})}
