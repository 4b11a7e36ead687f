"""What the kernels are given for a weight with a codebook, beside what a uniform one has."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...tensor.codebooks import CODEBOOKS, levels, trellis
from ...tensor.codebooks.scaled import SCALE_LEVELS, Formula, ScaleCode, ScaledCodebook, level_table

FORMULAS = {name: codebook.formula for name, codebook in CODEBOOKS.items() if isinstance(codebook, ScaledCodebook)}


# A kernel's first launch takes tensors, whose dtypes it is compiled for. Later ones take their addresses.
Pointer = Tensor | int


class CodebookTensors(NamedTuple):
    """The table of levels stands in for a tensor that the codebook lacks."""

    levels: Pointer
    scale_levels: Pointer
    group_offset: Pointer
    super_scale: Pointer
    super_offset: Pointer
    scale_shift: Pointer


@dataclass(frozen=True)
class Decoding:
    """A codebook's formula, as constants that a kernel can branch on when it is compiled."""

    levels: str = "uniform"  # or "integer", "table", "e2m1", "e4m3" or "trellis"
    zero: int = 0
    scale: str = "plain"  # or "nibbles", "table" or "e4m3"
    has_offset: bool = False
    supers: int = 0  # in a row
    has_shift: bool = False

    @property
    def has_table(self) -> bool:
        return self.levels in ("table", "e2m1", "e4m3", "trellis")


def decoding_of(formula: Formula, supers: int) -> Decoding:
    kind = {None: "integer", levels.E2M1: "e2m1", levels.E4M3: "e4m3"}.get(formula.levels, "table")
    by_code = {
        ScaleCode.NIBBLES: "nibbles",
        ScaleCode.E4M3: "e4m3",
        ScaleCode.E8M0: "table",
        ScaleCode.DYNAMIC: "table",
    }
    scale, has_shift = by_code.get(formula.scale_code, "plain"), formula.scale_code is ScaleCode.DYNAMIC
    return Decoding(kind, formula.zero, scale, formula.has_offset, supers, has_shift)


@cache
def _tables(codebook: str, device: torch.device) -> tuple[Tensor, ...]:
    formula = FORMULAS[codebook]
    tables = (formula.levels, SCALE_LEVELS.get(formula.scale_code))
    return tuple(torch.tensor(table or [0.0], dtype=torch.float32, device=device) for table in tables)


def codebook_tensors(codebook: str, extra: Mapping[str, Tensor], device: torch.device) -> list[Tensor]:
    """Returns the fields of `CodebookTensors`."""
    table, scale_table = _tables(codebook, device)
    return [table, scale_table, *(extra.get(name, table) for name in CodebookTensors._fields[2:])]


def trellis_tensors(bits: int, device: torch.device) -> list[Tensor]:
    return [level_table(trellis.LEVELS[bits], device)] * len(CodebookTensors._fields)
