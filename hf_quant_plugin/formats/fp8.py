"""FP8 in blocks, as DeepSeek and Qwen publish it. `weight_scale_inv` multiplies the codes, despite its name.

The same `quant_method` covers one scale for each matrix, MXFP8, and experts in MXFP4.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, cast

from . import float_layers
from .float_layers import ACTIVATION_TENSORS, E4M3, EXPONENTS, MX_GROUP_SIZE, PER_TENSOR, Block
from .headers import FLOATS, Sizes, StoredLayer
from .interface import Format, Importer, Layout, split_at_last_dot
from .settings import Foreign, Rounding, Settings, as_word, require_choice

if TYPE_CHECKING:
    from torch import Tensor

    from ..tensor.weight import QuantWeight

_NAME = "fp8"
# A stack of experts is a parameter, such as `experts.down_proj`, and its other tensors add to that name.
_STACK_ENDING = "_proj"
_STACK_TENSORS = ("", "_scale_inv", "_activation_scale")


class _Details(NamedTuple):
    block: Block
    scale_dtypes: tuple[str, ...]
    has_fp4: bool


def _parse_config(settings: Settings) -> Foreign:
    require_choice(_NAME, "fmt", as_word(settings.get("fmt", "e4m3")), ["e4m3"])
    scale_format = require_choice(_NAME, "scale_fmt", as_word(settings.get("scale_fmt", "float")), ("float", "ue8m0"))
    experts = require_choice(_NAME, "expert_dtype", as_word(settings.get("expert_dtype", "fp8")), ("fp8", "fp4"))
    is_mx = as_word(settings.get("quant_method")) == "mxfp8"
    block = Block(1, MX_GROUP_SIZE) if is_mx else PER_TENSOR
    if "weight_block_size" in settings:
        block = float_layers.parse_block(_NAME, "weight_block_size", settings["weight_block_size"])
    # With "ue8m0" the scales are powers of two, which some writers still store as floats.
    scale_dtypes = EXPONENTS if is_mx else (*FLOATS, *EXPONENTS) if scale_format == "ue8m0" else FLOATS
    return Foreign(
        _NAME,
        "tensor" if block == PER_TENSOR else f"{block.rows}x{block.inputs}",
        (Rounding(8, block.inputs, True),),
        codebook="mxfp8" if is_mx and block.inputs == MX_GROUP_SIZE else "fp8",
        quantizes_activations=True,
        details=_Details(block, scale_dtypes, experts == "fp4"),
    )


def _split_key(key: str) -> tuple[str, str]:
    for leaf in _STACK_TENSORS:
        if key.endswith(_STACK_ENDING + leaf):
            return key.removesuffix(leaf), leaf
    return split_at_last_dot(key)


def _leaves(layer: StoredLayer) -> tuple[str, str]:
    """Returns the names of the codes and of the scales."""
    if "" in layer or "_scale_inv" in layer:
        return "", "_scale_inv"
    return "weight", "weight_scale" if "weight_scale" in layer else "weight_scale_inv"


def _measure(layer: StoredLayer) -> Sizes:
    details, (codes, scale) = cast(_Details, layer.foreign.details), _leaves(layer)
    header = layer.require(codes, 2 if codes else 3, (E4M3, "int8") if details.has_fp4 else (E4M3,))
    if header.dtype == "int8":
        return float_layers.measure_fp4(layer, header.shape, scale, "mxfp4")
    layer.check_dtype(scale, details.scale_dtypes)
    return float_layers.measure_blocks(layer, header.shape, scale, [details.block])


def _decode(layer: StoredLayer, sizes: Sizes, tensors: Mapping[str, Tensor]) -> QuantWeight:
    codes, scale = _leaves(layer)
    if sizes.codebook == "mxfp4":
        return float_layers.decode_fp4(layer, sizes, tensors[codes], scale, tensors, None)
    return float_layers.decode_fp8(layer, sizes, tensors, codes, scale)


FORMAT = Format(
    _NAME,
    layout=Layout(
        markers=("weight_scale_inv", "weight_scale", "_scale_inv"),
        code_dtypes=(E4M3, "int8"),
        measure=_measure,
        uncounted_tensors=("bias", *ACTIVATION_TENSORS),
        split_key=_split_key,
    ),
    importer=Importer(
        tensors=("weight", "weight_scale_inv", "weight_scale", *_STACK_TENSORS),
        parse_config=_parse_config,
        decode=_decode,
        other_names=("mxfp8",),
        ignored_tensors=ACTIVATION_TENSORS,
    ),
)
