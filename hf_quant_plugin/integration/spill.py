"""Makes the state dict for saving without doubling the model's memory.

transformers wants every tensor before it writes the first, and those in a kernel's own layout must be copied to
take the checkpoint's. The copies go to a temporary file, whose pages the system can drop.
"""

import mmap
import shutil
import tempfile
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from ..compat.call import folder_being_saved
from ..kernels.huge_pages import trim_heap
from ..kernels.resident import Layout
from ..nn.layer import QuantLayer
from ..nn.shards import is_sharded

MOST_IN_MEMORY = 256 << 20
# Scales are moved too. Left on the heap, they would split the room that each layer's codes have just freed.
_SPILLED = ("qweight", "scale", "zero_point")


def spilled_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The model's state dict. Its copied tensors are in a temporary file if they are large and the disk has room."""
    modules = (module for _, module in model.named_modules(remove_duplicate=False))
    layers = [module for module in modules if isinstance(module, QuantLayer) and _is_copied_to_save(module)]
    tensors = (getattr(layer.resident(), leaf) for layer in layers for leaf in _SPILLED)
    size = sum(_aligned_size(tensor) for tensor in tensors if tensor is not None)
    if size <= MOST_IN_MEMORY:
        return model.state_dict()
    folder = folder_being_saved()
    needed = size + sum(parameter.nbytes for parameter in model.parameters())  # the checkpoint must fit too
    if folder is None or shutil.disk_usage(folder).free < 1.1 * needed:
        return model.state_dict()
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(size)
        free = memoryview(mmap.mmap(file.fileno(), size))

    def move_to_file(layer: nn.Module, state_dict: dict[str, Tensor], prefix: str, metadata: object) -> None:
        nonlocal free
        for leaf in _SPILLED:
            copy = state_dict.get(prefix + leaf)
            if copy is not None and not copy.is_meta:
                mapped = torch.frombuffer(free[: copy.nbytes], dtype=copy.dtype)
                free = free[_aligned_size(copy) :]
                state_dict[prefix + leaf] = mapped.view_as(copy).copy_(copy)
        trim_heap()

    with ExitStack() as hooks:
        for layer in set(layers):
            hooks.enter_context(layer.register_state_dict_post_hook(move_to_file))
        return model.state_dict()


def _is_copied_to_save(layer: QuantLayer) -> bool:
    weight = layer.resident()
    return weight.layout is not Layout.STREAM and not is_sharded(weight.qweight)


def _aligned_size(tensor: Tensor) -> int:
    return -(-tensor.nbytes // 64) * 64
