"""Tensors that FSDP2 has spread over the ranks."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")  # some builds of torch have no DTensor to import


def gather_shards(tensor: Any) -> Any:
    """Gathers a sharded tensor, which every rank must do together. Anything else passes through."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def sharded_like(tensor: Tensor, other: Any) -> Tensor:
    """This rank's part of a tensor that every rank holds, spread as `other` is."""
    if not is_sharded(other):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, other.device_mesh, other.placements, src_data_rank=None)
