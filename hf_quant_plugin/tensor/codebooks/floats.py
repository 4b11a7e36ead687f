"""Codebooks of small floats: FP8, and the microscaling formats."""

from dataclasses import replace

import torch

from . import levels
from .scaled import Formula, ScaleCode, scaled_codebook

CODEBOOKS = {
    "fp8": replace(scaled_codebook(Formula(levels.E4M3), bits=8), usual_group_size=-1),
    "mxfp8": scaled_codebook(Formula(levels.E4M3, scale_code=ScaleCode.E8M0), bits=8, group_size=32),
    "mxfp4": scaled_codebook(Formula(levels.E2M1, scale_code=ScaleCode.E8M0), bits=4, group_size=32),
    # Files have one `super_scale` for a whole matrix. It is repeated for each row, so that rows can be moved.
    "nvfp4": scaled_codebook(
        Formula(levels.E2M1, scale_code=ScaleCode.E4M3, super_dtype=torch.float32), bits=4, group_size=16
    ),
}
