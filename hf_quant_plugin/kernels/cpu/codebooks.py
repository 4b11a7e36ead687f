"""Describes the package's codebooks to the C kernel."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...tensor.codebooks import CODEBOOKS, levels
from ...tensor.codebooks.scaled import SCALE_LEVELS, Formula, ScaledCodebook

_INTEGER, _TABLE, _E4M3 = range(3)  # as `hq_level_kind` in csrc/kernel.h
_SUPER_DTYPES = {None: -1, torch.float32: 0, torch.float16: 1}


def _level_kind(formula: Formula) -> int | None:
    """Returns None for levels that the kernel has no routine for."""
    if formula.levels is None:
        return _INTEGER
    if formula.has_offset:
        return None
    return _E4M3 if formula.levels is levels.E4M3 else _TABLE if len(formula.levels) == 16 else None


def _padded_table(values: tuple[float, ...] | None) -> Tensor:
    values = values or ()
    return torch.tensor([*values, *[0.0] * (256 - len(values))], dtype=torch.float32, device="cpu")


def describe_codebooks() -> Iterator[tuple[str, tuple[object, ...]]]:
    """Yields the name of each codebook that the kernel runs beside `uniform`, and its `add_codebook` arguments."""
    for name, codebook in CODEBOOKS.items():
        if isinstance(codebook, ScaledCodebook) and (kind := _level_kind(formula := codebook.formula)) is not None:
            traits = (
                kind,
                formula.zero,
                formula.scale_code.value,
                formula.has_offset,
                _SUPER_DTYPES[formula.super_dtype],
            )
            yield name, (*traits, _padded_table(formula.levels), _padded_table(SCALE_LEVELS.get(formula.scale_code)))
