"""The 4-bit codebooks of bitsandbytes. The nested ones have its "double quantization" of the scales."""

import torch

from . import levels
from .scaled import Formula, ScaleCode, scaled_codebook


def _nested(table: tuple[float, ...]) -> Formula:
    return Formula(table, scale_code=ScaleCode.DYNAMIC, super_dtype=torch.float32)


CODEBOOKS = {
    "nf4": scaled_codebook(Formula(levels.NF4), bits=4),
    "fp4": scaled_codebook(Formula(levels.FP4), bits=4),
    "nf4_nested": scaled_codebook(_nested(levels.NF4), bits=4),
    "fp4_nested": scaled_codebook(_nested(levels.FP4), bits=4),
}
