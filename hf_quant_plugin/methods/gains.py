"""Multiplies runs of a weight's inputs by learnt factors, and keeps its codes."""

from collections.abc import Mapping

from torch import Tensor

from ..tensor.scheme import Scheme
from . import BLOCK_CODEBOOKS
from .block_scales import storable_floats
from .grid import storable_scale


def adjustable_scales(tensors: Mapping[str, Tensor], scheme: Scheme) -> dict[str, Tensor]:
    """Returns the floats that a weight's values are proportional to, which all have one shape.

    There may be none, since a scale that is a code has too few values to be learnt in small steps.
    """
    if tensors["scale"].is_floating_point():
        names = ["scale", "group_offset"]
    else:
        names = ["super_scale", "super_offset"] if scheme.codebook in BLOCK_CODEBOOKS else []
    return {name: tensors[name] for name in names if name in tensors}


def gain_like(tensors: Mapping[str, Tensor], scheme: Scheme) -> Tensor | None:
    """Returns a tensor with the shape of a weight's gains, or None if it can take none."""
    return next(iter(adjustable_scales(tensors, scheme).values()), None)


def inputs_per_gain(gain: Tensor, scale: Tensor, group_size: int) -> int:
    return group_size * (scale.shape[1] // gain.shape[1])


def with_gain(tensors: Mapping[str, Tensor], scheme: Scheme, gain: Tensor) -> dict[str, Tensor]:
    """Returns the tensors that change when the weight is multiplied by `gain`, as they are stored."""
    exact = {name: values.float() * gain for name, values in adjustable_scales(tensors, scheme).items()}
    if scheme.codebook in BLOCK_CODEBOOKS:
        return {name: storable_floats(values, scheme.codebook) for name, values in exact.items()}
    return {name: storable_scale(values) for name, values in exact.items()}
