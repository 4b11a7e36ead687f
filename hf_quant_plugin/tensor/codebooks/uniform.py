"""Evenly spaced levels: a code stands for `(code - zero_point) * scale`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..groups import in_groups
from ..scheme import UNIFORM, Scheme
from .interface import Codebook


def symmetric_zero_point(bits: int) -> float:
    """Returns the zero point of a weight that stores none. At one bit it lies between the two codes."""
    return 0.5 if bits == 1 else float(1 << (bits - 1))


def zero_point_unit(bits: int) -> float:
    """Returns the step of a one-byte zero point, which has `bits` whole bits and the rest as a binary fraction."""
    return 2.0 ** (bits - 8)


def zero_points(tensors: Mapping[str, Tensor], bits: int) -> Tensor:
    """Returns a weight's zero points in steps of its scale, as fp32 `[out, groups]`."""
    stored = tensors.get("zero_point")
    if stored is None:
        return torch.full_like(tensors["scale"], symmetric_zero_point(bits), dtype=torch.float32)
    return stored.float() * (1.0 if stored.is_floating_point() else zero_point_unit(bits))


def _decode(codes: Tensor, tensors: Mapping[str, Tensor], scheme: Scheme) -> Tensor:
    zero, scale = zero_points(tensors, scheme.bits)[..., None], tensors["scale"].float()[..., None]
    dense = (in_groups(codes, scheme.group_size) - zero).mul_(scale)
    return dense.flatten(1)[:, : codes.shape[1]].contiguous()


CODEBOOKS = {UNIFORM: Codebook(decode=_decode, has_zero_points=True)}
