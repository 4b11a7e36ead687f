"""Holds a checkpoint's dense tensors to the model: the file gives the values, `__init__` the shapes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.loader import keeps_fp32, may_be_absent
from ..structure.roles import in_block, in_task_head
from ..tensor.weight import all_finite

# The model is built before it can be checked against its files. That takes time for each layer, and on
# transformers 4 address space for each matrix.
_LIMITS = {("layers", "n_layer", "depth"): 4096, ("vocab_size", "hidden_size", "intermediate_size"): 1 << 26}
# BLAS rounds by a matrix's alignment, which for a mapped one depends on its place in the file. A router's last
# bit can change what follows, so tensors up to this size are copied, and a reload gives the same results.
_MOST_REALIGNED = 8 << 20


def check_limits(config: Any) -> None:
    for name, value in vars(config).items():
        for endings, limit in _LIMITS.items():
            if name.endswith(endings) and isinstance(value, int) and value > limit:
                raise ValueError(f"{name} in config.json is {value:,}; the limit is {limit:,}. Is it right?")
        if hasattr(value, "sub_configs"):
            check_limits(value)


def check_nothing_missing(
    model: Any, expected: Mapping[str, Tensor], found: Mapping[str, Any], tied: Mapping[str, list[str]]
) -> None:
    """transformers would fill a missing tensor with random values. That suits only what a new task adds."""
    same_class = type(model).__name__ in (model.config.architectures or ())
    for name, tensor in expected.items():
        if not isinstance(tensor, nn.Parameter) or any(alias in found for alias in tied.get(name, [name])):
            continue
        is_layers = name.endswith((".weight", ".bias"))
        is_table = isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
        needed = in_block(model, name) or (same_class and is_layers) or (is_table and not in_task_head(model, name))
        if needed and not may_be_absent(model, name):
            raise ValueError(
                f"{name} is missing from the checkpoint. Are its files whole, and are the sizes in config.json right?"
            )


def same_values_fit(found: torch.Size, needed: torch.Size) -> bool:
    """Whether a reshape is safe. One of the shapes must be flat, so that a transposed matrix never passes."""
    return found.numel() == needed.numel() and any(sum(size > 1 for size in shape) <= 1 for shape in (found, needed))


def wrong_shape(name: str, found: torch.Size, needed: torch.Size) -> ValueError:
    return ValueError(
        f"{name} is {list(found)} in the checkpoint; the model needs {list(needed)}. "
        "Are the sizes in config.json right?"
    )


def check_finite(name: str, tensor: Tensor) -> None:
    if tensor.is_floating_point() and not tensor.is_meta and not all_finite(tensor):
        hint = " or it overflows fp16: try dtype=torch.bfloat16" if tensor.dtype == torch.float16 else ""
        raise ValueError(f"{name} holds NaN or infinite values. The checkpoint is damaged{hint}.")


def settle_dense_tensors(model: Any, expected: Mapping[str, Tensor], dtype: torch.dtype) -> None:
    """Gives each loaded tensor the shape and dtype that the model declared, which some releases skip
    when a quantizer is present."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if (declared := expected.get(name)) is None:
            continue
        if tensor.shape != declared.shape:
            if not same_values_fit(tensor.shape, declared.shape):
                raise wrong_shape(name, tensor.shape, declared.shape)
            tensor.data = tensor.data.reshape(declared.shape)
        if tensor.is_floating_point() and declared.is_floating_point():
            tensor.data = tensor.data.to(torch.float32 if keeps_fp32(model, name, dtype) else declared.dtype)
        if isinstance(tensor, nn.Parameter):  # buffers may be masks of -inf
            check_finite(name, tensor)


def realign_small_tensors(model: nn.Module) -> None:
    """For a model that is packed by now, so that no weight is copied only to be dropped."""
    for parameter in model.parameters():
        is_plain = type(parameter) is nn.Parameter and parameter.is_cpu and parameter.is_floating_point()
        if is_plain and parameter.nbytes <= _MOST_REALIGNED and parameter.data_ptr() % 64:
            parameter.data = parameter.data.clone()
