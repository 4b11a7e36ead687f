"""A made-up codebook with a tensor of its own: a code stands for `code ** 2 * scale + offset`."""

import torch

from hf_quant_plugin.tensor.codebooks.interface import Codebook
from hf_quant_plugin.tensor.groups import per_input


def decode(codes, tensors, scheme):
    scale, offset = (
        per_input(tensors[name].float(), scheme.group_size, codes.shape[1]) for name in ("scale", "offset")
    )
    return codes.float().square() * scale + offset


CODEBOOK = Codebook(decode, extra_tensors={"offset": torch.float16})
