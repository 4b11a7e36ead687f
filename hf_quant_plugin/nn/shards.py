"""Tensors that FSDP2 has spread over the ranks."""

from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: object) -> "TypeGuard[DTensor]":
    return hasattr(tensor, "full_tensor")  # some builds of torch have no DTensor to import


def gather_shards(tensor: Tensor) -> Tensor:
    """Gathers a sharded tensor, which every rank must do together. Any other tensor passes through."""
    detached = tensor.detach() if is_sharded(tensor) else tensor
    return detached.full_tensor() if is_sharded(detached) else tensor


def sharded_like(tensor: Tensor, other: Tensor | None) -> Tensor:
    """Returns this rank's part of a tensor that every rank holds, spread as `other` is."""
    if not is_sharded(other):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, other.device_mesh, other.placements, src_data_rank=None)
