"""NVIDIA ModelOpt's NVFP4 and FP8. Older checkpoints have their settings only in hf_quant_config.json."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

from . import float_layers
from .deferred import decoding
from .float_layers import ACTIVATION_TENSORS, E4M3, PER_CHANNEL, PER_TENSOR, Block
from .headers import FLOATS, Sizes, StoredLayer
from .interface import Format, Importer, Layout
from .settings import Foreign, Rounding, Settings, as_word, require_choice, require_mapping

if TYPE_CHECKING:
    from torch import Tensor

    from ..tensor.weight import QuantWeight

_NAME = "modelopt"
_MIXED = "MIXED_PRECISION"
_FP8_BLOCKS = {"FP8": PER_TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": PER_CHANNEL, "FP8_PB_WO": Block(128, 128)}
_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_WEIGHTS_ONLY = ("FP8_PB_WO", "W4A16_NVFP4")


def _recognizes(settings: Settings) -> bool:
    nested = settings.get("quantization")
    return "quant_algo" in settings or (isinstance(nested, Mapping) and "quant_algo" in nested)


def _parse_algorithm(settings: Settings) -> str:
    algorithm = require_choice(
        _NAME, "quant_algo", as_word(settings.get("quant_algo")).upper(), (*_FP8_BLOCKS, *_NVFP4)
    )
    if algorithm in _NVFP4:
        require_choice(_NAME, "group_size", settings.get("group_size") or 16, [16])
    return algorithm


def _parse_config(settings: Settings) -> Foreign:
    settings = {**require_mapping("quantization", settings.get("quantization", {})), **settings}
    variant = as_word(settings.get("quant_algo")).upper()
    parts: list[Settings] = [settings]
    if variant == _MIXED:
        layers = require_mapping("quantized_layers", settings.get("quantized_layers") or None)
        parts = [require_mapping("each of quantized_layers", layer) for layer in layers.values()]
    algorithms = tuple(dict.fromkeys(map(_parse_algorithm, parts)))
    block = _FP8_BLOCKS.get(algorithms[0])
    has_cache_scheme = bool(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme"))
    return Foreign(
        _NAME,
        variant,
        (Rounding(8, block.inputs, True) if block else Rounding(4, 16, True),),
        codebook="fp8" if block else "nvfp4",
        quantizes_activations=has_cache_scheme or any(each not in _WEIGHTS_ONLY for each in algorithms),
        details=algorithms,
    )


def _measure(layer: StoredLayer) -> Sizes:
    algorithms = cast(tuple[str, ...], layer.foreign.details)
    blocks = [_FP8_BLOCKS[each] for each in algorithms if each in _FP8_BLOCKS]
    dtypes = {E4M3 if each in _FP8_BLOCKS else "uint8" for each in algorithms}
    header = layer.require("weight", 2, ("uint8",) if "weight_scale_2" in layer else tuple(sorted(dtypes)))
    if header.dtype == "uint8":
        float_layers.require_one_float(layer, "weight_scale_2")
        return float_layers.measure_fp4(layer, header.shape, "weight_scale", "nvfp4")
    layer.check_dtype("weight_scale", FLOATS)
    return float_layers.measure_blocks(layer, header.shape, "weight_scale", blocks)


def _decode(layer: StoredLayer, sizes: Sizes, tensors: Mapping[str, Tensor]) -> QuantWeight:
    if sizes.codebook == "fp8":
        return float_layers.decode_fp8(layer, sizes, tensors, "weight", "weight_scale")
    decoding.check_finite(layer.name, tensors, "weight_scale_2")
    return float_layers.decode_fp4(layer, sizes, tensors["weight"], "weight_scale", tensors, tensors["weight_scale_2"])


FORMAT = Format(
    _NAME,
    layout=Layout(
        markers=("weight_scale", "weight_scale_2"),
        code_dtypes=(E4M3, "uint8"),
        measure=_measure,
        uncounted_tensors=("bias", *ACTIVATION_TENSORS),
    ),
    importer=Importer(
        tensors=("weight", "weight_scale", "weight_scale_2"),
        parse_config=_parse_config,
        decode=_decode,
        recognizes=_recognizes,
        side_files=("hf_quant_config.json",),
        ignored_tensors=ACTIVATION_TENSORS,
    ),
)
