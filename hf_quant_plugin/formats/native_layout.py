"""The plugin's own format, as its files' headers show it. docs/format.md specifies it, and native.py loads it."""

from ..tensor.descriptor import parse_descriptor
from .headers import Sizes, StoredLayer
from .interface import Format, Layout
from .settings import Rounding

QUANT_METHOD = "hf_quant_plugin"


def _measure(layer: StoredLayer) -> Sizes:
    header = layer.require("weight", 1, ("int32", "uint8"))
    found = parse_descriptor(f"{layer.name}.weight", header.dtype, [int(value) for value in header.values])
    stack_shape = tuple(map(int, layer.require("layout", 1, ("int32",)).values[:3])) if "layout" in layer else None
    rounding = Rounding(found.bits, found.group_size, symmetric="zero_point" not in layer)
    return Sizes(found.out_features, found.in_features, rounding, stack_shape, found.codebook)


FORMAT = Format(
    "native",
    layout=Layout(
        markers=("qweight",),
        measure=_measure,
        setting_tensors=("weight", "layout"),
        uncounted_tensors=("bias", "weight", "layout"),
    ),
)
