"""The two layouts that several formats share, each under names of its own.

One has a byte for each code, and a scale for each block of the matrix. The other has two FP4 codes in a byte, the
first in its low half, which is our bit stream. Both may have an axis of experts in front.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from .deferred import decoding, torch
from .headers import Sizes, StoredLayer, ceil_div, missing_tensor
from .settings import Rounding, unsupported

if TYPE_CHECKING:
    from torch import Tensor

    from ..tensor.weight import QuantWeight

E4M3 = "float8_e4m3fn"
EXPONENTS = ("uint8", "float8_e8m0fnu")  # the dtypes of a scale that is a bare power of two
MX_GROUP_SIZE = 32
FP4_GROUP_SIZES = {"mxfp4": MX_GROUP_SIZE, "nvfp4": 16}
# Static scales for activations and for the KV cache, which are not quantized here.
ACTIVATION_TENSORS = (
    *("input_scale", "input_zero_point", "input_global_scale", "activation_scale", "output_scale", "output_zero_point"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "k_zero_point", "v_zero_point", "k_bias", "v_bias"),
)


class Block(NamedTuple):
    """The part of a matrix that shares one scale. -1 stands for a whole axis."""

    rows: int
    inputs: int


PER_TENSOR = Block(-1, -1)
PER_CHANNEL = Block(1, -1)


def parse_block(format: str, key: str, value: object) -> Block:
    if not isinstance(value, list | tuple) or len(value) != 2 or any(type(n) is not int or n < 1 for n in value):
        raise unsupported(format, key, value, "two positive whole numbers")
    return Block(*value)


def matrix_sizes(shape: Sequence[int], rounding: Rounding, codebook: str) -> Sizes:
    """`shape` is `[rows, inputs]`, or `[experts, rows, inputs]`."""
    stack_shape = tuple(shape) if len(shape) == 3 else None
    return Sizes(prod(shape[:-1]), shape[-1], rounding.fitted(shape[-1]), stack_shape, codebook)


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def measure_blocks(layer: StoredLayer, shape: Sequence[int], scale: str, blocks: Sequence[Block]) -> Sizes:
    """Finds the first of `blocks` that cuts a matrix of `shape` into the grid of the tensor `scale`.

    Writers differ on axes of length 1, so those are ignored.
    """
    if scale not in layer:
        raise missing_tensor(layer.name, scale)
    *experts, rows, inputs = shape
    found, grids = layer.headers[scale].shape, []
    for block in blocks:
        height = block.rows if 0 < block.rows < rows else rows
        sizes = matrix_sizes(shape, Rounding(8, block.inputs, True), "fp8")._replace(block_rows=height)
        grids.append([*experts, ceil_div(rows, height), sizes.groups])
        if _without_ones(found) == _without_ones(grids[-1]):
            is_mx = layer.headers[scale].dtype in EXPONENTS and block.inputs == MX_GROUP_SIZE
            return sizes._replace(codebook="mxfp8") if is_mx else sizes
    raise ValueError(
        f"{layer.key(scale)} is {list(found)}; a [{rows}, {inputs}] matrix with this config needs {grids[0]}. "
        "The checkpoint is damaged, or its config has the wrong size of block."
    )


def scales_by_row(scale: Tensor, sizes: Sizes) -> Tensor:
    """Repeats each block's scale for its rows. Returns `[outputs, groups]`."""
    experts, rows, _ = sizes.stack_shape or (1, sizes.outputs, sizes.inputs)
    grid = scale.reshape(experts, -1, sizes.groups)
    return grid.repeat_interleave(sizes.block_rows, 1)[:, :rows].flatten(0, 1)


def decode_fp8(layer: StoredLayer, sizes: Sizes, tensors: Mapping[str, Tensor], codes: str, scale: str) -> QuantWeight:
    decoding.check_codes(layer.key(codes), tensors[codes], nan=0x7F)
    values = tensors[scale]
    if layer.headers[scale].dtype in EXPONENTS:
        decoding.check_codes(layer.key(scale), values, nan=0xFF)
        values = values.view(torch.uint8)
        if sizes.codebook == "fp8":
            values = (values.float() - 127).exp2()
    else:
        decoding.check_finite(layer.name, tensors, scale)
    return decoding.scaled_weight(tensors[codes], scales_by_row(values, sizes), sizes)


def measure_fp4(layer: StoredLayer, shape: Sequence[int], scale: str, codebook: str) -> Sizes:
    """`shape` is that of the bytes which hold the codes."""
    sizes = matrix_sizes((*shape[:-1], 2 * shape[-1]), Rounding(4, FP4_GROUP_SIZES[codebook], True), codebook)
    layer.require_shape(scale, (*shape[:-1], sizes.groups), *(EXPONENTS if codebook == "mxfp4" else [E4M3]))
    return sizes


def require_one_float(layer: StoredLayer, leaf: str) -> None:
    """Checks the header of the scale that NVFP4 has for a whole matrix."""
    is_scalar = leaf in layer and not layer.headers[leaf].shape
    layer.require_shape(leaf, () if is_scalar else (1,), "float32", "bfloat16", "float16")


def decode_fp4(
    layer: StoredLayer, sizes: Sizes, codes: Tensor, scale: str, tensors: Mapping[str, Tensor], factor: Tensor | None
) -> QuantWeight:
    """`factor` multiplies the scales of NVFP4. It has one value, or one for each expert."""
    decoding.check_codes(layer.key(scale), tensors[scale], nan=0xFF if sizes.codebook == "mxfp4" else 0x7F)
    extra = {}
    if factor is not None:
        extra["super_scale"] = factor.float().flatten().repeat_interleave(sizes.outputs // factor.numel())[:, None]
    return decoding.scaled_weight(codes, tensors[scale].view(torch.uint8), sizes, **extra)
