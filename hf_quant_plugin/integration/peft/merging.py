"""Reports the rounding error that PEFT adds when it changes a packed weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torch import nn

from ...log import warn_once
from ...nn.state import Writes
from .layers import packed_layers

if TYPE_CHECKING:
    from peft.tuners.tuners_utils import BaseTuner


def merge_and_report(original: Callable[..., object], tuner: "BaseTuner", *args: object, **kwargs: object) -> object:
    """Runs a method that merges an adapter into its base, or takes it out again."""
    advice = "To add none, keep the adapter apart, or call dequantize() before merging."
    with reporting_writes(tuner.model, original.__name__, advice):
        return original(tuner, *args, **kwargs)


@contextmanager
def reporting_writes(model: nn.Module, action: str, advice: str) -> Iterator[None]:
    """Within this context, writes to packed weights are rounded without bias. Their error is then logged, and is
    noted for `report`."""
    layers = packed_layers(model)
    for layer in layers.values():
        layer.quant.writes = Writes()
        layer.quant.unbiased_writes = True
    try:
        yield
    finally:
        for layer in layers.values():
            layer.quant.unbiased_writes = False
    written = {name: layer.quant.writes for name, layer in layers.items() if layer.quant.writes.change}
    if not written:
        return
    warn_once(f"{action} rounded {len(written)} quantized layers again: {sum(written.values(), Writes())}. {advice}")
    notes = getattr(getattr(model, "hf_quantizer", None), "reasons", {})
    notes.update({name.removesuffix(".base_layer"): f"{action}: {writes}" for name, writes in written.items()})
