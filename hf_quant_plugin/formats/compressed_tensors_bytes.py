"""Reads the layouts of compressed-tensors that store bytes: FP8 and INT8 in `weight`, and FP4 in `weight_packed`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from . import float_layers
from .deferred import decoding
from .float_layers import E4M3, EXPONENTS, FP4_GROUP_SIZES, MX_GROUP_SIZE, PER_CHANNEL, PER_TENSOR, Block
from .headers import FLOATS, Sizes, StoredLayer
from .settings import Rounding, Settings, as_word, parse_rounding, require_choice

if TYPE_CHECKING:
    from torch import Tensor

    from ..tensor.weight import QuantWeight

_NAME = "compressed-tensors"
_UNIFORM = "uniform"
# A group's `format` -> the codebook for each `type` of weight that it may hold.
LAYOUTS = {
    "float-quantized": {"float": "fp8"},
    "int-quantized": {"int": _UNIFORM},
    "naive-quantized": {"float": "fp8", "int": _UNIFORM},
    "mxfp8-quantized": {"float": "mxfp8"},
    "mxfp4-pack-quantized": {"float": "mxfp4"},
    "nvfp4-pack-quantized": {"float": "nvfp4"},
}


class ByteScheme(NamedTuple):
    codebook: str
    rounding: Rounding
    block: Block

    @property
    def codes(self) -> tuple[str, str]:
        """The name and the dtype of the tensor that holds the codes."""
        if self.codebook in FP4_GROUP_SIZES:
            return "weight_packed", "uint8"
        return "weight", "int8" if self.codebook == _UNIFORM else E4M3


def _parse_block(weights: Settings, codebook: str) -> Block:
    if own_size := {**FP4_GROUP_SIZES, "mxfp8": MX_GROUP_SIZE}.get(codebook):
        return Block(1, require_choice(_NAME, "group_size", weights.get("group_size"), [own_size]))
    group_size = weights.get("group_size")
    usual = "tensor" if group_size is None else "channel" if group_size == -1 else "group"
    strategy = as_word(weights.get("strategy", usual))
    require_choice(_NAME, "strategy", strategy, ("tensor", "channel", "group", "block"))
    if strategy == "block":
        return float_layers.parse_block(_NAME, "block_structure", weights.get("block_structure"))
    return {"tensor": PER_TENSOR, "channel": PER_CHANNEL}.get(strategy) or Block(1, weights.get("group_size", 0))


def parse_scheme(layout: str, weights: Settings) -> ByteScheme:
    """Reads the `weights` of a config group whose `format` is one of `LAYOUTS`."""
    kind = require_choice(_NAME, f"{layout} with type", as_word(weights.get("type", "int")), LAYOUTS[layout])
    codebook = LAYOUTS[layout][kind]
    block, symmetric = _parse_block(weights, codebook), weights.get("symmetric", True)
    if codebook != _UNIFORM:
        require_choice(_NAME, "symmetric", symmetric, [True])
    widths = range(2, 9) if codebook == _UNIFORM else [4 if codebook in FP4_GROUP_SIZES else 8]
    rounding = parse_rounding(_NAME, widths, weights.get("num_bits", 8), block.inputs, symmetric)
    return ByteScheme(codebook, rounding, block)


def _measure_fp4(layer: StoredLayer, shape: tuple[int, ...], codebooks: set[str]) -> Sizes:
    has_fp8_scales = "weight_scale" in layer and layer.headers["weight_scale"].dtype == E4M3
    if "weight_global_scale" in layer or codebooks == {"nvfp4"} or ("nvfp4" in codebooks and has_fp8_scales):
        float_layers.require_one_float(layer, "weight_global_scale")
        return float_layers.measure_fp4(layer, shape, "weight_scale", "nvfp4")
    return float_layers.measure_fp4(layer, shape, "weight_scale", "mxfp4")


def _measure_integers(layer: StoredLayer, sizes: Sizes, schemes: Sequence[ByteScheme]) -> Sizes:
    """A byte holds a code of any width, so of the schemes with this size of group, the widest is safe."""
    group_size, has_zeros = sizes.rounding.group_size, "weight_zero_point" in layer
    fitting = [each.rounding for each in schemes if each.rounding.fitted(sizes.inputs).group_size == group_size]
    if has_zeros or not any(rounding.symmetric for rounding in fitting):
        layer.require_shape("weight_zero_point", layer.headers["weight_scale"].shape, "int8")
    symmetric = not has_zeros or all(rounding.symmetric for rounding in fitting)
    bits = max(rounding.bits for rounding in fitting if rounding.symmetric or has_zeros)
    return sizes._replace(codebook=_UNIFORM, rounding=Rounding(bits, group_size, symmetric))


def measure(layer: StoredLayer, schemes: Sequence[ByteScheme]) -> Sizes:
    leaves = [each.codes[0] for each in schemes]
    leaf = next((leaf for leaf in leaves if leaf in layer), leaves[0])
    header = layer.require(leaf, 2, tuple(dict.fromkeys(each.codes[1] for each in schemes if each.codes[0] == leaf)))
    schemes = [each for each in schemes if each.codes == (leaf, header.dtype)]
    codebooks = {each.codebook for each in schemes}
    if leaf == "weight_packed":
        return _measure_fp4(layer, header.shape, codebooks)
    scale_dtypes = (*(FLOATS if codebooks != {"mxfp8"} else ()), *(EXPONENTS if "mxfp8" in codebooks else ()))
    layer.check_dtype("weight_scale", scale_dtypes)
    sizes = float_layers.measure_blocks(layer, header.shape, "weight_scale", [each.block for each in schemes])
    return _measure_integers(layer, sizes, schemes) if header.dtype == "int8" else sizes


def decode(layer: StoredLayer, sizes: Sizes, tensors: Mapping[str, Tensor]) -> QuantWeight:
    zeros = tensors.get("weight_zero_point")
    if sizes.codebook == _UNIFORM:
        decoding.check_finite(layer.name, tensors, "weight_scale")
        bits = sizes.rounding.bits
        if zeros is not None:
            zeros = float_layers.scales_by_row(zeros.int(), sizes) + 2 ** (bits - 1)
        codes = decoding.pack_signed(layer.key("weight"), tensors["weight"], bits)
        return decoding.uniform_weight(codes, float_layers.scales_by_row(tensors["weight_scale"], sizes), zeros, sizes)
    if zeros is not None and zeros.float().any():  # older releases store zeros
        raise ValueError(f"{layer.key('weight_zero_point')} is not zero, but float codes have no zero point.")
    if sizes.rounding.bits == 8:
        return float_layers.decode_fp8(layer, sizes, tensors, "weight", "weight_scale")
    factor = None
    if sizes.codebook == "nvfp4":
        factor = tensors["weight_global_scale"].float().reciprocal()
        if not 0 < factor.item() < float("inf"):
            raise ValueError(f"{layer.key('weight_global_scale')} is not a positive number. The checkpoint is damaged.")
    return float_layers.decode_fp4(layer, sizes, tensors["weight_packed"], "weight_scale", tensors, factor)
