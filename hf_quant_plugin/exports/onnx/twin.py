"""A copy of a model to trace and compare with: unfused fp32 on the CPU, with eager attention and exact activations."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn

from ...fusion import unfuse
from ...nn.layer import QuantLayer
from ...tensor.weight import TENSOR_NAMES

_MAPPED_ELEMENTS = 1 << 24


def _in_fp32(tensor: Tensor, folder: Path) -> Tensor:
    if not tensor.is_floating_point() or tensor.dtype == torch.float32:
        return tensor.cpu()
    if tensor.numel() < _MAPPED_ELEMENTS:
        return tensor.cpu().float()
    # A large model's embeddings are gigabytes in fp32, so they go in pages that the system can drop.
    with tempfile.TemporaryFile(dir=folder) as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=tuple(tensor.shape))).copy_(tensor)


def twin_of(model: Any, folder: Path) -> Any:
    """Shares the parameters that need no change. Buffers are copied, since a forward pass may write to them."""
    layers = [layer for layer in model.modules() if isinstance(layer, QuantLayer)]
    packed = {id(layer._parameters.get(name)) for layer in layers for name in TENSOR_NAMES}
    memo: dict[int, Any] = {}
    for parameter in model.parameters():
        data = parameter.detach() if id(parameter) in packed else _in_fp32(parameter.detach(), folder)
        memo[id(parameter)] = nn.Parameter(data, requires_grad=False)
    memo.update({id(buffer): _in_fp32(buffer.detach(), folder).clone() for buffer in model.buffers()})

    twin = copy.deepcopy(model, memo).eval()
    unfuse(twin)
    remove_hook_from_module(twin, recurse=True)
    for layer in layers:
        memo[id(layer)].to("cpu", torch.float32).quant.int8_activations = False
    # Eager attention has every feature of the model, soft caps included, and no branch on the lengths.
    twin.config._attn_implementation = "eager"
    return twin
