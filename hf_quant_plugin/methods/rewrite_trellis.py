"""Changes a weight with trellis codes."""

import torch
from torch import Tensor

from ..kernels.cpu.search import search_trellis
from ..tensor.codebooks.trellis import look_up, read_indices
from ..tensor.packing import pack
from ..tensor.rotation import rotate
from ..tensor.weight import QuantWeight
from .grid import reciprocal
from .trellis import DISTORTION, SPREAD, error_weights, round_to_trellis

# The search keeps a change of this many times its own error, and mostly rounds a smaller one away.
_KEPT_SIZE = 2.5
# Leaving the old path and finding it again costs a few rows, so rows change in runs of this many.
_RUN = 64


def requantize_trellis(weight: QuantWeight, values: Tensor, changed: Tensor, unbiased: bool) -> QuantWeight:
    """Searches again, for a change to the whole matrix or with `unbiased`.

    A small change is made larger in a random part of the matrix and left out of the rest, which keeps it on average.
    """
    if not unbiased and not changed.any(1).all():
        raise ValueError(
            "Some rows of a weight with trellis codes cannot be written alone, as each row's values depend on the rows "
            "before it. It is unchanged. Call model.dequantize() first, or give this layer uniform codes."
        )
    assert weight.input_scale is not None
    change = rotate(torch.where(changed, values - weight.dequantize(), 0.0) / weight.input_scale)
    step = weight.scale.float() * weight.extra["column_scale"]  # what one level stands for
    kept_size = _KEPT_SIZE * SPREAD[weight.bits] * DISTORTION[weight.bits] ** 0.5
    share = float(change.cpu().double().norm() / (kept_size * step.cpu().double().norm()))
    if not share < 1:
        return round_to_trellis(values, weight.scheme)
    rows = torch.arange(weight.out_features, device=values.device)
    draws = torch.rand(
        len(rows) // _RUN + 1, weight.in_features, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    chosen = draws.to(values.device)[rows // _RUN] < share
    wanted = look_up(read_indices(weight.qweight, rows, weight.bits, weight.in_features), weight.bits)
    wanted += torch.where(chosen, change * reciprocal(step) / share, 0.0)
    codes, _ = search_trellis(wanted.T, error_weights(weight.scale[:, 0]), weight.bits)
    return weight.with_tensors({"qweight": pack(codes.T.contiguous(), weight.bits)})
