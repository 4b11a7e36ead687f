"""The plugin's own format, as its files' headers show it. docs/format.md specifies it, and native.py loads it."""

from .headers import Sizes, StoredLayer
from .interface import Format, Layout
from .settings import Rounding

QUANT_METHOD = "hf_quant_plugin"


def _read_descriptor(layer: StoredLayer, leaf: str) -> list[int]:
    numbers = [int(number) for number in layer.require(leaf, 1, ("int32",)).values]
    if len(numbers) != 4:
        raise ValueError(f"{layer.name}.{leaf} is not the int32 [4] that describes a packed layer.")
    return numbers


def _measure(layer: StoredLayer) -> Sizes:
    outputs, inputs, bits, group_size = _read_descriptor(layer, "weight")
    stack_shape = tuple(_read_descriptor(layer, "layout")[:3]) if "layout" in layer else None
    return Sizes(outputs, inputs, Rounding(bits, group_size, symmetric="zero_point" not in layer), stack_shape)


FORMAT = Format(
    "native",
    layout=Layout(
        markers=("qweight",),
        measure=_measure,
        setting_tensors=("weight", "layout"),
        uncounted_tensors=("bias", "weight", "layout"),
    ),
)
