"""A state dict for saving that does not double the model's memory.

transformers wants every tensor before it writes the first, and the CPU kernel's tensors must be copied to take
the checkpoint's layout. The copies go to a temporary file, whose pages the system can drop.
"""

import mmap
import shutil
import tempfile
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.loader import folder_being_saved
from ..kernels.huge_pages import trim_heap
from ..nn.layer import QuantLayer
from ..nn.shards import is_sharded
from ..tensor.weight import KERNEL_TENSORS

MOST_IN_MEMORY = 256 << 20


def _room(tensor: Tensor) -> int:
    return -(-tensor.nbytes // 64) * 64


def spilled_state_dict(model: nn.Module) -> dict[str, Tensor]:
    modules = [module for _, module in model.named_modules(remove_duplicate=False)]
    packed = [(module, module.resident()) for module in modules if isinstance(module, QuantLayer)]
    layers = [layer for layer, w in packed if w.is_tiled and not is_sharded(w.qweight)]
    size, folder = (
        sum(_room(t) for layer in layers for t in layer.resident()[:3] if t is not None),
        folder_being_saved(),
    )
    needed = size + sum(parameter.nbytes for parameter in model.parameters())  # the checkpoint must fit too
    if size <= MOST_IN_MEMORY or folder is None or shutil.disk_usage(folder).free < 1.1 * needed:
        return model.state_dict()
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(size)
        room = memoryview(mmap.mmap(file.fileno(), size))

    def spill(layer: nn.Module, tensors: dict[str, Tensor], prefix: str, metadata: Any) -> None:
        nonlocal room
        # Scales too: left on the heap, they would split the room that each layer's codes have just freed.
        for name in (prefix + each for each in KERNEL_TENSORS[:3]):
            if (copy := tensors.get(name)) is not None and not copy.is_meta:
                mapped, room = torch.frombuffer(room[: copy.nbytes], dtype=copy.dtype), room[_room(copy) :]
                tensors[name] = mapped.view_as(copy).copy_(copy)
        trim_heap()

    with ExitStack() as hooks:
        for layer in set(layers):
            hooks.enter_context(layer.register_state_dict_post_hook(spill))
        return model.state_dict()
