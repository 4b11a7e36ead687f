"""What a codebook declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..scheme import Scheme


@dataclass(frozen=True)
class Codebook:
    """Says what a code stands for."""

    # Takes uint8 codes `[out, in]`, the weight's tensors by name, and its scheme. Returns new fp32 `[out, in]`.
    decode: Callable[[Tensor, Mapping[str, Tensor], Scheme], Tensor]
    # The name and dtype of each `[out, groups]` tensor that it needs beside `scale` and `zero_point`.
    extra_tensors: Mapping[str, torch.dtype] = field(default_factory=dict)
