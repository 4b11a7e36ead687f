"""A weight as a layer holds it in memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..weight import TENSOR_NAMES


class Resident(NamedTuple):
    """The tensors of a `QuantWeight` in either layout, with what their shapes do not tell.

    The tensors say which layout they are in. A 2-D `qweight` is the checkpoint's, and a 4-D one is
    the CPU kernel's. Scales are held as bytes (see `as_bytes`), or as floats straight from a file.
    """

    qweight: Tensor
    scale: Tensor
    zero_point: Tensor | None
    input_scale: Tensor | None
    out_features: int
    in_features: int
    bits: int
    group_size: int
    gain: float = 1.0  # multiplies the whole weight, and is not saved

    @property
    def is_tiled(self) -> bool:
        return self.qweight.dim() == 4

    def tensors(self) -> dict[str, Tensor | None]:
        return {name: getattr(self, name) for name in TENSOR_NAMES}


def as_bytes(values: Tensor) -> Tensor:
    """float `[...]` -> uint8 `[..., itemsize]`.

    Casts of a model leave integers alone, and `model.dtype` passes over them.
    """
    return values.contiguous().view(-1).view(torch.uint8).view(*values.shape, values.element_size())


def as_floats(values: Tensor) -> Tensor:
    """The inverse of `as_bytes`. Floats pass through."""
    if values.is_floating_point():
        return values
    return values.view(torch.float16 if values.shape[-1] == 2 else torch.float32).squeeze(-1)
