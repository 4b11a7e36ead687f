"""MXFP4 as gpt-oss has it, for stacks of experts alone.

The stack `<name>` is stored as `<name>_blocks`, uint8 `[experts, rows, groups, 16]`, and `<name>_scales`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from . import float_layers
from .float_layers import MX_GROUP_SIZE
from .headers import Sizes, StoredLayer
from .interface import Format, Importer, Layout, split_at_last_dot
from .settings import Foreign, Rounding, Settings

if TYPE_CHECKING:
    from torch import Tensor

    from ..tensor.weight import QuantWeight

_NAME = "mxfp4"
_TENSORS = ("_blocks", "_scales")
_GROUP_BYTES = MX_GROUP_SIZE // 2


def _parse_config(settings: Settings) -> Foreign:
    return Foreign(_NAME, "experts", (Rounding(4, MX_GROUP_SIZE, True),), codebook="mxfp4")


def _split_key(key: str) -> tuple[str, str]:
    leaf = next((leaf for leaf in _TENSORS if key.endswith(leaf)), None)
    return (key.removesuffix(leaf), leaf) if leaf else split_at_last_dot(key)


def _measure(layer: StoredLayer) -> Sizes:
    experts, rows, groups, _ = layer.require("_blocks", 4, ("uint8",)).shape
    layer.require_shape("_blocks", (experts, rows, groups, _GROUP_BYTES), "uint8")
    return float_layers.measure_fp4(layer, (experts, rows, groups * _GROUP_BYTES), "_scales", "mxfp4")


def _decode(layer: StoredLayer, sizes: Sizes, tensors: Mapping[str, Tensor]) -> QuantWeight:
    return float_layers.decode_fp4(layer, sizes, tensors["_blocks"], "_scales", tensors, None)


FORMAT = Format(
    _NAME,
    layout=Layout(markers=_TENSORS, measure=_measure, split_key=_split_key),
    importer=Importer(tensors=_TENSORS, parse_config=_parse_config, decode=_decode),
)
