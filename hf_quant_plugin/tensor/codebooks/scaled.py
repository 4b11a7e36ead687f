"""The family of codebooks whose codes stand for `level(code) * scale + offset`.

A scale may be a code itself. Its value is then `level(scale) * super_scale + scale_shift`.
A coded offset is a whole number times `super_offset`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cache

import torch
from torch import Tensor

from ..groups import per_input
from ..scheme import Scheme
from . import levels
from .interface import FLOATS, Codebook, TensorSpec


class ScaleCode(Enum):
    """How a group's scale is stored. The values are those of `hq_scale_code` in the C kernel."""

    FLOAT = 0
    INT8 = 1
    NIBBLES = 2  # the low four bits are the scale's code, and the high four are the offset's
    E4M3 = 3
    E8M0 = 4
    DYNAMIC = 5


SCALE_LEVELS = {ScaleCode.E4M3: levels.E4M3, ScaleCode.E8M0: levels.E8M0, ScaleCode.DYNAMIC: levels.DYNAMIC}


@dataclass(frozen=True)
class Formula:
    """The parts of the formula that one codebook has. Kernels are built from this."""

    levels: tuple[float, ...] | None = None  # the value of each code; None is the whole number `code - zero`
    zero: int = 0
    scale_code: ScaleCode = ScaleCode.FLOAT
    super_dtype: torch.dtype | None = None  # of `super_scale` and `super_offset`; None where there are none
    has_offset: bool = False

    def code_values(self, codes: Tensor) -> Tensor:
        """Returns `level(code)` in fp32."""
        return codes.float().sub_(self.zero) if self.levels is None else _look_up(self.levels, codes)

    def scales(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Returns each group's scale, as fp32 `[out, groups]`."""
        stored = tensors["scale"]
        if self.scale_code in SCALE_LEVELS:
            scale = _look_up(SCALE_LEVELS[self.scale_code], stored)
        else:
            scale = (stored & 15 if self.scale_code is ScaleCode.NIBBLES else stored).float()
        if self.super_dtype is not None:
            scale = scale * _per_group(tensors["super_scale"], scale.shape[1])
        return scale + tensors["scale_shift"] if self.scale_code is ScaleCode.DYNAMIC else scale

    def offsets(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Returns each group's offset, as fp32 `[out, groups]`."""
        offset = (tensors["scale"] >> 4 if self.scale_code is ScaleCode.NIBBLES else tensors["group_offset"]).float()
        return offset if self.super_dtype is None else offset * _per_group(tensors["super_offset"], offset.shape[1])

    def decode(self, codes: Tensor, tensors: Mapping[str, Tensor], scheme: Scheme) -> Tensor:
        inputs = codes.shape[1]
        dense = self.code_values(codes).mul_(per_input(self.scales(tensors), scheme.group_size, inputs))
        return dense.add_(per_input(self.offsets(tensors), scheme.group_size, inputs)) if self.has_offset else dense

    def scale_spec(self) -> TensorSpec:
        by_code = {ScaleCode.FLOAT: FLOATS, ScaleCode.INT8: (torch.int8,)}
        return TensorSpec(by_code.get(self.scale_code, (torch.uint8,)))

    def extra_specs(self) -> dict[str, TensorSpec]:
        specs = {}
        if self.has_offset and self.scale_code is not ScaleCode.NIBBLES:
            specs["group_offset"] = self.scale_spec()
        if self.super_dtype is not None:
            names = ("super_scale", "super_offset") if self.has_offset else ("super_scale",)
            specs |= dict.fromkeys(names, TensorSpec((self.super_dtype,), "super-group"))
        if self.scale_code is ScaleCode.DYNAMIC:
            specs["scale_shift"] = TensorSpec((torch.float32,), "row")
        return specs


@dataclass(frozen=True, kw_only=True)
class ScaledCodebook(Codebook):
    formula: Formula = field(default_factory=Formula)


def scaled_codebook(
    formula: Formula, bits: int | None = None, group_size: int | None = None, super_group_size: int | None = None
) -> ScaledCodebook:
    return ScaledCodebook(
        formula=formula,
        decode=formula.decode,
        scale=formula.scale_spec(),
        extra_tensors=formula.extra_specs(),
        bits=bits,
        group_size=group_size,
        usual_group_size=group_size,
        super_group_size=super_group_size,
    )


@cache
def level_table(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Returns a table of levels as an fp32 tensor, which must not be written to."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def _look_up(values: tuple[float, ...], codes: Tensor) -> Tensor:
    return level_table(values, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


def _per_group(values: Tensor, groups: int) -> Tensor:
    """Repeats each super-group's value for its groups."""
    return values.float().repeat_interleave(groups // values.shape[1], 1)
