"""Checks a checkpoint's dense tensors against the model. The file gives the values, and `__init__` the shapes."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..compat.declarations import keeps_fp32, may_be_absent
from ..structure.roles import in_block, in_task_head
from ..tensor.weight import all_finite

_DENSE_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# BLAS rounds by a matrix's alignment, which for a mapped one depends on its place in the file. A router's last
# bit can change what follows, so tensors up to this size are copied, and a reload gives the same results.
_MOST_REALIGNED = 8 << 20


def already_quantized(method: str) -> ValueError:
    return ValueError(
        f"This checkpoint is already quantized with {method}, and hf_quant_plugin cannot quantize it again. "
        "Load the original, unquantized model instead."
    )


def check_nothing_missing(
    model: PreTrainedModel, declared: Mapping[str, Tensor], found: Collection[str], tied: Mapping[str, list[str]]
) -> None:
    """Raises if the checkpoint lacks a parameter that it must hold. transformers would fill it with random values,
    which suits only what a new task adds."""
    is_same_class = type(model).__name__ in (model.config.architectures or ())
    for name, tensor in declared.items():
        if not isinstance(tensor, nn.Parameter) or any(alias in found for alias in tied.get(name, [name])):
            continue
        belongs_to_a_layer = name.endswith((".weight", ".bias"))
        is_table = isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
        is_needed = (
            in_block(model, name)
            or (is_same_class and belongs_to_a_layer)
            or (is_table and not in_task_head(model, name))
        )
        if is_needed and not may_be_absent(model, name):
            raise missing_tensor(name)


def missing_tensor(name: str) -> ValueError:
    return ValueError(
        f"{name} is missing from the checkpoint. Are its files whole, and are the sizes in config.json right?"
    )


def holds_values(tensor: Tensor) -> bool:
    """Whether a tensor holds ordinary floats, and not integers or the codes of a narrow float type."""
    return tensor.dtype in _DENSE_DTYPES


def check_dense_dtype(name: str, found: Tensor, needed: Tensor) -> None:
    """Raises if a parameter is stored as codes or integers, which the loader would cast as if they were values."""
    if not holds_values(needed) or holds_values(found):
        return
    if name.endswith(".weight"):
        raise already_quantized(f"another library ({name} is {found.dtype})")
    if isinstance(needed, nn.Parameter):
        raise wrong_dtype(name, found.dtype, needed.dtype)


def wrong_dtype(name: str, found: torch.dtype, needed: torch.dtype) -> ValueError:
    return ValueError(f"{name} is {found} in the checkpoint; the model needs {needed}. The checkpoint is damaged.")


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


def settle_dense_tensors(model: PreTrainedModel, expected: Mapping[str, Tensor], dtype: torch.dtype) -> None:
    """Gives each loaded tensor the shape and dtype that the model declared, and checks its values. Some releases
    skip that when a quantizer is present."""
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
    """Copies small parameters to aligned memory. Call it once the model is packed, so that no weight is copied only
    to be dropped."""
    for parameter in model.parameters():
        is_plain = type(parameter) is nn.Parameter and parameter.is_cpu and parameter.is_floating_point()
        if is_plain and parameter.nbytes <= _MOST_REALIGNED and parameter.data_ptr() % 64:
            parameter.data = parameter.data.clone()
