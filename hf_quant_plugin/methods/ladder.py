"""Finds the nearest of a codebook's levels."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensor.codebooks import CODEBOOKS
from ..tensor.codebooks.scaled import Formula, ScaledCodebook


class Ladder(NamedTuple):
    """A codebook's levels in rising order. A value's position on it is fractional between two levels."""

    levels: Tensor  # fp32
    codes: Tensor  # uint8: the code of each level
    midpoints: Tensor  # between neighbouring levels
    by_high_bits: Tensor  # the nearest level for each value of an fp32's upper 16 bits, counted from -32768
    whole_range: tuple[int, int] | None  # the first and last level, if the levels are all the whole numbers between

    def nearest_rung(self, values: Tensor) -> Tensor:
        if self.whole_range:
            return self.round(values).sub_(self.whole_range[0]).long()
        return torch.bucketize(values.contiguous(), self.midpoints)

    def round(self, values: Tensor) -> Tensor:
        if self.whole_range:
            return values.round().nan_to_num_().clamp_(*self.whole_range)
        return self.levels.take(self.nearest_rung(values))

    def round_roughly(self, values: Tensor) -> Tensor:
        """Is several times as fast as `round`, but may pick the other level within 0.4% of a midpoint."""
        if self.whole_range:
            return values.round().clamp_(*self.whole_range)
        cells = (values.contiguous().view(torch.int32) >> 16).add_(1 << 15)
        return self.by_high_bits.index_select(0, cells.flatten()).view_as(values)

    def encode(self, values: Tensor) -> Tensor:
        return self.codes.take(self.nearest_rung(values))

    def position(self, values: Tensor) -> Tensor:
        """Interpolates between the rungs on either side. Past an end, it carries on with the last gap."""
        below = torch.bucketize(values.contiguous(), self.levels).sub_(1).clamp_(0, len(self.levels) - 2)
        return below + (values - self.levels.take(below)) / self.levels.diff().take(below)


@cache
def ladder_of(codebook: str, bits: int, device: torch.device) -> Ladder:
    with torch.inference_mode(False):
        values = formula_of(codebook).code_values(torch.arange(1 << bits, dtype=torch.uint8, device="cpu")).tolist()
        code_of: dict[float, int] = {}
        for code, value in enumerate(values):
            if value == value:  # not NaN
                code_of.setdefault(value, code)  # and -0.0 is left out, as it equals 0.0
        levels = torch.tensor(sorted(code_of), dtype=torch.float32, device=device)
        codes = torch.tensor([code_of[value] for value in sorted(code_of)], dtype=torch.uint8, device=device)
        midpoints = (levels[1:] + levels[:-1]) / 2
        cells = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32, device=device)
        centres = (cells << 16 | 1 << 15).view(torch.float32)
        whole_range = None if formula_of(codebook).levels else (int(min(code_of)), int(max(code_of)))
        return Ladder(levels, codes, midpoints, levels[torch.bucketize(centres, midpoints)], whole_range)


def formula_of(codebook: str) -> Formula:
    found = CODEBOOKS[codebook]
    if not isinstance(found, ScaledCodebook):
        raise ValueError(f"Nothing can be rounded to the {codebook!r} codebook, as it declares no levels.")
    return found.formula
