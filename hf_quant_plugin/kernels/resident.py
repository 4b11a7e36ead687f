"""A weight as a layer holds it in memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..tensor.weight import KERNEL_TENSORS


class ResidentWeight(NamedTuple):
    """The tensors of a `QuantWeight` in either layout, with what their shapes do not tell.

    The tensors say which layout they are in. A 2-D `qweight` is the checkpoint's, and a 4-D one is
    the CPU kernel's. Scales are held as bytes (see `as_bytes`), or as floats straight from a file, and
    so are float zero points. An `input_order` is not here: the layer applies it.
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

    @property
    def shares_scales(self) -> bool:
        """See `QuantWeight.shares_scales`. Only the plain-torch path runs such a weight."""
        return not self.is_tiled and self.scale.shape[0] != self.out_features

    def zeros(self) -> Tensor | None:
        """`zero_point` in its own dtype: uint8 for fixed point, or floats."""
        zero_point = self.zero_point
        return as_floats(zero_point) if zero_point is not None and zero_point.dim() > 2 + self.is_tiled else zero_point

    def tensors(self) -> dict[str, Tensor | None]:
        return {name: getattr(self, name) for name in KERNEL_TENSORS}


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
