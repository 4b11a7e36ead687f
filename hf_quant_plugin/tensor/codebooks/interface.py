"""What a codebook declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..scheme import Scheme

FLOATS = (torch.float16, torch.float32)


class TensorSpec(NamedTuple):
    """One of a weight's tensors."""

    dtypes: tuple[torch.dtype, ...]  # those that it may have, the usual one first
    # Each value covers one "group" of inputs, a whole "row", or a "super-group", which is a run of groups.
    # A row has as many super-groups as the tensor has columns, all of the same length.
    # Those have a row for each output. One that covers an "input" is a single vector, which all the rows share.
    covers: str = "group"


@dataclass(frozen=True, kw_only=True)
class Codebook:
    """Says what a code stands for."""

    # Takes uint8 codes `[out, in]`, the weight's tensors by name, and its scheme. Returns new fp32 `[out, in]`.
    decode: Callable[[Tensor, Mapping[str, Tensor], Scheme], Tensor]
    # Where a code's meaning depends on the rows before it, `decode` is given what this returns in place of the codes.
    # It takes the whole `qweight`, the numbers of some rows, the bits and the inputs.
    read_indices: Callable[[Tensor, Tensor, int, int], Tensor] | None = None
    scale: TensorSpec = field(default=TensorSpec(FLOATS))
    extra_tensors: Mapping[str, TensorSpec] = field(default_factory=dict)  # those it needs beside `scale`
    has_zero_points: bool = False
    needs_input_scale: bool = False
    bits: int | None = None  # None where any width will do
    most_bits: int = 8
    group_size: int | None = None  # None where any size will do; -1 is always a whole row
    usual_group_size: int | None = None  # what it gets unless told otherwise, if not the package's default
    super_group_size: int | None = None  # the usual inputs in one; None is a whole row
