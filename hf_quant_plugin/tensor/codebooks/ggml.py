"""ggml's block types.

Q4_0 to Q8_0 are also `uniform` or `affine` weights, and files open as those. Their names here stand for the limits
that a file sets: groups of 32, and scales in fp16.

ggml subtracts `dmin * m` from each group, so `super_offset` is its `-dmin`.
"""

from dataclasses import replace

import torch

from . import levels
from .scaled import Formula, ScaleCode, ScaledCodebook, scaled_codebook

_TWO_LEVEL = Formula(scale_code=ScaleCode.INT8, super_dtype=torch.float16)


def _in_blocks_of_256(formula: Formula, bits: int, group_size: int) -> ScaledCodebook:
    return scaled_codebook(formula, bits, group_size, super_group_size=256)


CODEBOOKS = {
    "q4_0": scaled_codebook(Formula(zero=8), bits=4, group_size=32),
    "q4_1": scaled_codebook(Formula(has_offset=True), bits=4, group_size=32),
    "q5_0": scaled_codebook(Formula(zero=16), bits=5, group_size=32),
    "q5_1": scaled_codebook(Formula(has_offset=True), bits=5, group_size=32),
    "q8_0": scaled_codebook(Formula(zero=128), bits=8, group_size=32),
    "q2_k": _in_blocks_of_256(replace(_TWO_LEVEL, scale_code=ScaleCode.NIBBLES, has_offset=True), 2, 16),
    "q3_k": _in_blocks_of_256(replace(_TWO_LEVEL, zero=4), 3, 16),
    "q4_k": _in_blocks_of_256(replace(_TWO_LEVEL, has_offset=True), 4, 32),
    "q5_k": _in_blocks_of_256(replace(_TWO_LEVEL, has_offset=True), 5, 32),
    "q6_k": _in_blocks_of_256(replace(_TWO_LEVEL, zero=32), 6, 16),
    "iq4_xs": _in_blocks_of_256(replace(_TWO_LEVEL, levels=levels.IQ4), 4, 32),
    "iq4_nl": scaled_codebook(Formula(levels.IQ4), bits=4, group_size=32),
}
