"""Decides how much a calibration holds at once. On a GPU that follows the memory that is free when it starts."""

import math
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedModel

from ..nn.convert import LINEAR_KINDS, matrix_shape
from ..structure.blocks import candidate_blocks
from ..structure.roles import vocabulary_layers
from . import ranks

_MOST_GPU_TOKENS, _MOST_GPU_WRITTEN = 4096, 256
# A backward pass holds about this many copies of a token's logits, and of its widest activation in one block.
_LOGIT_COPIES, _WIDEST_COPIES = 4, 8
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Limits:
    """The defaults are a CPU's, whose memory the mapped model needs, and which gains nothing from larger batches."""

    stored_bytes: int = 300_000_000  # of activations in the host's memory; the rest go to a file
    batch_tokens: int = 512
    cache_bytes: int = 1_000_000_000  # of keys and values, while the model writes its own samples
    most_written: int = 32  # how many of those it writes at once
    model_bytes: float = math.inf  # of a whole model on the device; further blocks are brought in for each call
    recomputes: bool = False  # a backward pass runs each block again, in place of keeping its activations


def choose_limits(model: PreTrainedModel, device: torch.device) -> Limits:
    """Every rank gets the same batches, so all go by the one with the least memory."""
    if device.type == "cpu":
        return Limits()
    free = ranks.smallest(free_device_memory(device))
    return Limits(
        stored_bytes=max(Limits.stored_bytes, free_host_memory() // (2 * ranks.local_count())),
        batch_tokens=min(_MOST_GPU_TOKENS, power_of_two_below(free // 3 // _bytes_per_token(model))),
        cache_bytes=free // 3,
        most_written=_MOST_GPU_WRITTEN,
        model_bytes=free // 2,
        recomputes=True,
    )


def power_of_two_below(count: int) -> int:
    """Batch sizes shape the result. These steps are so coarse that a run which resumes usually gets the same ones."""
    return 1 << (max(1, count).bit_length() - 1)


def _bytes_per_token(model: PreTrainedModel) -> int:
    """Estimates what a backward pass through the whole model holds for each token, in fp32."""
    vocabulary = vocabulary_layers(model)
    layers = {module for module in model.modules() if isinstance(module, LINEAR_KINDS) and module not in vocabulary}
    logits = max((max(matrix_shape(layer)) for layer in vocabulary), default=0)
    widest = max((max(matrix_shape(layer)) for layer in layers), default=1)
    hidden = getattr(model.config.get_text_config(), "hidden_size", widest)
    return 4 * (_LOGIT_COPIES * logits + _WIDEST_COPIES * widest + len(candidate_blocks(model, layers)) * hidden)


def free_device_memory(device: torch.device) -> int:
    """Counts what torch has cached, but does not use, as free."""
    runtime = torch.get_device_module(device)
    free, _ = runtime.mem_get_info(device)
    return free + runtime.memory_reserved(device) - runtime.memory_allocated(device)


def free_host_memory() -> int:
    """psutil sees the whole machine. A container or a cluster's job is killed at its cgroup's limit."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    files = []
    for _, controller, path in (line.split(":", 2) for line in lines):
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            own = Path(path.lstrip("/"))
            files += [_CGROUPS / controller / folder / name for folder in (own, *own.parents)]
    limits = [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in limits)])
