"""Makes the copy of a model that is traced and compared with.

The copy is unfused, in fp32 and on the CPU, with eager attention and exact activations.
"""

import copy
import tempfile
from pathlib import Path

import numpy as np
import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...cache import install as growing_cache
from ...fusion import unfuse
from ...nn.layer import QuantLayer
from ...tensor.weight import TENSOR_NAMES

_MAPPED_ELEMENTS = 1 << 24  # a tensor of this size is converted into a temporary file


def _to_fp32(tensor: Tensor, folder: Path) -> Tensor:
    """Returns a tensor on the CPU, in fp32 if it holds floats."""
    if not tensor.is_floating_point() or tensor.dtype == torch.float32:
        return tensor.cpu()
    if tensor.numel() < _MAPPED_ELEMENTS:
        return tensor.cpu().float()
    # A large model's embeddings are gigabytes in fp32, so they go in pages that the system can drop.
    with tempfile.TemporaryFile(dir=folder) as file:
        # It is written before it is mapped: on a full disk, a write through the map would kill the process.
        for part in tensor.flatten().split(_MAPPED_ELEMENTS):
            file.write(part.cpu().float().numpy().data)
        file.flush()
        return torch.from_numpy(np.memmap(file, np.float32, "r+", shape=tuple(tensor.shape)))


def make_export_copy(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """The copy shares the parameters that need no change. Its buffers are its own, as a forward pass may write to them.

    `folder` takes temporary files.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, QuantLayer)]
    packed = {id(layer._parameters.get(name)) for layer in layers for name in TENSOR_NAMES}
    memo: dict[int, object] = {}  # `deepcopy` uses what it finds here in place of making a copy
    for parameter in model.parameters():
        data = parameter.detach() if id(parameter) in packed else _to_fp32(parameter.detach(), folder)
        memo[id(parameter)] = nn.Parameter(data, requires_grad=False)
    memo.update({id(buffer): _to_fp32(buffer.detach(), folder).clone() for buffer in model.buffers()})

    export_copy = copy.deepcopy(model, memo).eval()
    unfuse(export_copy)
    growing_cache.detach(export_copy)
    remove_hook_from_module(export_copy, recurse=True)
    for layer in export_copy.modules():
        if isinstance(layer, QuantLayer):
            layer.to("cpu", torch.float32)
            layer.quant.int8_activations = False
    # Eager attention has every feature of the model, soft caps included, and no branch on the lengths.
    export_copy.config._attn_implementation = "eager"
    return export_copy
