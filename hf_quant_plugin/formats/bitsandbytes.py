"""bitsandbytes' layouts, as transformers saves them.

At 4 bits, `weight` is the flattened matrix with the first code of each byte in its high half, and its blocks may
run across rows. At 8 bits it is int8 `[out, in]`, and `SCB` is each row's largest magnitude.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from math import gcd, isfinite
from typing import TYPE_CHECKING, NamedTuple

from .deferred import decoding, levels, rows, torch
from .headers import FLOATS, Sizes, StoredLayer, ceil_div
from .interface import Format, Importer, Layout
from .settings import Foreign, Rounding, Settings, as_word, require_choice

if TYPE_CHECKING:
    from torch import Tensor

    from ..tensor.weight import QuantWeight

_NAME = "bitsandbytes"
_INT8 = "int8"
_STATES = {kind: f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")}
_ABSMAX, _MAP = "weight.absmax", "weight.quant_map"
_NESTED_ABSMAX, _NESTED_MAP = "weight.nested_absmax", "weight.nested_quant_map"
_STORAGE_BYTES = {"uint8": 1, "int8": 1, "float16": 2, "bfloat16": 2, "float32": 4}
_USUAL_BLOCK_SIZE = 64  # the config does not say; each layer does
_TABLE_TOLERANCE = 1e-4  # the first releases typed FP4's levels with few digits


class _State(NamedTuple):
    """What a layer's `quant_state` says."""

    kind: str
    outputs: int
    inputs: int
    block_size: int
    nested_block_size: int | None  # the scales that share a scale of their own, under double quantization
    nested_offset: float


def _recognizes(settings: Settings) -> bool:
    return bool(settings.get("load_in_4bit") or settings.get("load_in_8bit"))


def _parse_config(settings: Settings) -> Foreign:
    if settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
        return Foreign(_NAME, _INT8, (Rounding(8, -1, True),), quantizes_activations=True)
    kind = require_choice(_NAME, "bnb_4bit_quant_type", as_word(settings.get("bnb_4bit_quant_type", "fp4")), _STATES)
    storage = as_word(settings.get("bnb_4bit_quant_storage", "uint8")).removeprefix("torch.")
    return Foreign(
        _NAME,
        kind,
        (Rounding(4, _USUAL_BLOCK_SIZE, True),),
        codebook=f"{kind}_nested" if settings.get("bnb_4bit_use_double_quant") else kind,
        details=require_choice(_NAME, "bnb_4bit_quant_storage", storage, _STORAGE_BYTES),
    )


def _split_key(key: str) -> tuple[str, str]:
    layer, found, rest = key.rpartition(".weight.")
    if found:
        return layer, f"weight.{rest}"
    layer, _, leaf = key.rpartition(".")
    return layer, leaf


def _read_state(layer: StoredLayer) -> _State:
    kind = next((kind for kind, leaf in _STATES.items() if leaf in layer), layer.foreign.variant)
    header = layer.require(_STATES[kind], 1, ("uint8",))
    try:
        found = json.loads(bytes(map(int, header.values)))
        outputs, inputs = found["shape"]
        is_nested = "nested_blocksize" in found
        nested = (found["nested_blocksize"], float(found["nested_offset"])) if is_nested else (None, 0.0)
        state = _State(found["quant_type"], outputs, inputs, found["blocksize"], *nested)
        counts = (outputs, inputs, state.block_size, state.nested_block_size if is_nested else 1)
        if state.kind != kind or not isfinite(state.nested_offset) or any(type(n) is not int or n < 1 for n in counts):
            raise ValueError(f"it has {found!r:.200}")
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"{layer.key(_STATES[kind])} is not the state of an {kind} matrix ({error}). The checkpoint is damaged."
        ) from error
    return state


def _measure_4_bits(layer: StoredLayer) -> Sizes:
    state, storage = _read_state(layer), str(layer.foreign.details)
    count = state.outputs * state.inputs
    blocks = ceil_div(count, state.block_size)
    layer.require_shape("weight", (ceil_div(count, 2 * _STORAGE_BYTES[storage]), 1), storage)
    layer.require_shape(_MAP, (16,), *FLOATS)
    if state.nested_block_size:
        layer.require_shape(_ABSMAX, (blocks,), "uint8")
        layer.require_shape(_NESTED_ABSMAX, (ceil_div(blocks, state.nested_block_size),), *FLOATS)
        layer.require_shape(_NESTED_MAP, (256,), *FLOATS)
    else:
        layer.require_shape(_ABSMAX, (blocks,), *FLOATS)
    # Where blocks run across rows, smaller groups repeat their scales.
    sizes = Sizes(state.outputs, state.inputs, Rounding(4, gcd(state.inputs, state.block_size), True))
    # Where each group would need an fp32 scale of its scale, the product of the two takes less room.
    stays_nested = state.nested_block_size is not None and _super_group_size(state) > sizes.rounding.group_size
    return sizes._replace(codebook=f"{state.kind}_nested" if stays_nested else state.kind)


def _super_group_size(state: _State) -> int:
    """Returns the longest run of inputs that always has one nested scale."""
    return gcd(state.inputs, state.block_size * (state.nested_block_size or 1))


def _measure(layer: StoredLayer) -> Sizes:
    if layer.foreign.variant != _INT8:
        return _measure_4_bits(layer)
    outputs, inputs = layer.require("weight", 2, ("int8",)).shape
    layer.require_shape("SCB", (outputs,), *FLOATS)
    layer.check_dtype("weight_format", ("uint8",))
    if "weight_format" in layer and layer.headers["weight_format"].values != (0,):
        raise ValueError(
            f"{layer.key('weight_format')} is not 0, so the codes are in the tiles of one kind of GPU. "
            "Load and save the model with a recent bitsandbytes, or quantize the original."
        )
    return Sizes(outputs, inputs, Rounding(8, inputs, True))


def _check_table(layer: StoredLayer, tensors: Mapping[str, Tensor], leaf: str, usual: tuple[float, ...]) -> None:
    table = tensors[leaf]
    if not torch.allclose(table.float(), torch.tensor(usual, dtype=table.dtype).float(), rtol=0, atol=_TABLE_TOLERANCE):
        raise ValueError(f"{layer.key(leaf)} is not bitsandbytes' own table of levels. The checkpoint is damaged.")


def _bit_stream(stored: Tensor, sizes: Sizes) -> Tensor:
    stream, inputs = stored.flatten().view(torch.uint8), sizes.inputs
    if inputs % 2 == 0:
        stream = stream[: sizes.outputs * inputs // 2]
        return (stream >> 4).bitwise_or_(stream << 4)

    def codes_of(slab: slice) -> Tensor:
        """A slab starts at an even row, and so at a whole byte."""
        part = stream[slab.start * inputs // 2 : ceil_div(slab.stop * inputs, 2)]
        return torch.stack([part >> 4, part & 15], 1).flatten()[: (slab.stop - slab.start) * inputs].view(-1, inputs)

    return rows.pack_in_slabs(codes_of, sizes.outputs, inputs, 4)


def _spread(values: Tensor, covered: int, group_size: int, sizes: Sizes) -> Tensor:
    """Takes a value for each `covered` weights of the flattened matrix. Returns one for each group of each row."""
    groups = torch.arange(sizes.outputs * sizes.inputs // group_size)
    return values[groups // min(covered // group_size, len(groups))].view(sizes.outputs, -1)


def _decode_4_bits(layer: StoredLayer, sizes: Sizes, tensors: Mapping[str, Tensor]) -> QuantWeight:
    state, group_size = _read_state(layer), sizes.rounding.group_size
    _check_table(layer, tensors, _MAP, levels.NF4 if state.kind == "nf4" else levels.FP4)
    decoding.check_finite(layer.name, tensors, _NESTED_ABSMAX if state.nested_block_size else _ABSMAX)
    scale, extra = _spread(tensors[_ABSMAX], state.block_size, group_size, sizes), {}
    if state.nested_block_size:
        _check_table(layer, tensors, _NESTED_MAP, levels.DYNAMIC)
        covered = state.block_size * state.nested_block_size
        super_scale = _spread(tensors[_NESTED_ABSMAX].float(), covered, _super_group_size(state), sizes)
        shift = torch.full((sizes.outputs, 1), state.nested_offset, dtype=torch.float32)
        if sizes.codebook == state.kind:
            scale = tensors[_NESTED_MAP].float()[scale.int()] * super_scale + shift
        else:
            extra = {"super_scale": super_scale, "scale_shift": shift}
    return decoding.scaled_weight(_bit_stream(tensors["weight"], sizes), scale, sizes, **extra)


def _decode(layer: StoredLayer, sizes: Sizes, tensors: Mapping[str, Tensor]) -> QuantWeight:
    if layer.foreign.variant != _INT8:
        return _decode_4_bits(layer, sizes, tensors)
    decoding.check_finite(layer.name, tensors, "SCB")
    codes = decoding.pack_signed(layer.key("weight"), tensors["weight"], 8)
    return decoding.uniform_weight(codes, tensors["SCB"].float()[:, None] / 127, None, sizes)


_MARKERS = (_ABSMAX, _MAP, *_STATES.values(), "SCB")

FORMAT = Format(
    _NAME,
    layout=Layout(
        markers=_MARKERS,
        code_dtypes=("uint8", "int8"),
        measure=_measure,
        setting_tensors=(*_STATES.values(), "weight_format"),
        uncounted_tensors=("bias", _MAP, _NESTED_MAP, *_STATES.values(), "weight_format"),
        split_key=_split_key,
    ),
    importer=Importer(
        tensors=("weight", *_MARKERS, _NESTED_ABSMAX, _NESTED_MAP, "weight_format"),
        parse_config=_parse_config,
        decode=_decode,
        recognizes=_recognizes,
        packs_conv1d=True,
    ),
)
