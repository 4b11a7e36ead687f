"""Evenly spaced levels from an offset, as MLX and ggml's Q4_1 and Q5_1 have: `code * scale + offset`."""

from ..scheme import AFFINE
from .scaled import Formula, scaled_codebook

CODEBOOKS = {AFFINE: scaled_codebook(Formula(has_offset=True))}
