"""Applies an edit of `.weight` to the packed weight behind it."""

import torch
from torch import Tensor

from ..methods.rewrite import requantize, rescale_weight, uniform_factor
from .packed_module import PackedModule
from .shards import is_sharded
from .state import Writes


def rescale(layer: PackedModule, factor: float) -> None:
    """Multiplies the weight by a number, without rounding it again."""
    if layer.quant.model_code.is_calling():
        # The model does not save that it did this, and will do it again after a reload. So it is kept apart.
        layer.quant.gain *= factor
    elif not layer.quant.loading:
        _check_edit_lasts(layer)
        layer.store(rescale_weight(layer.stored(), factor))


def write(layer: PackedModule, values: Tensor) -> None:
    """Makes `values` the weight, rounding again only the groups that differ."""
    if not isinstance(values, Tensor) or values.shape != layer.weight_shape:
        found = list(values.shape) if isinstance(values, Tensor) else values
        raise ValueError(
            f"A quantized weight of shape {list(layer.weight_shape)} cannot become {found}. "
            "Call model.dequantize() first, or leave this layer dense."
        )
    if layer.quant.loading:
        return
    _check_edit_lasts(layer)
    old = layer.dense(values.dtype if values.is_floating_point() else None)
    new = values.detach().clone().to(old)
    if torch.equal(new, old):
        return
    if (factor := uniform_factor(old, new)) is not None:
        rescale(layer, factor)
        return
    wanted, changed = (new.T, (new != old).T) if layer.transposed else (new, new != old)
    layer.store(requantize(layer.stored(), wanted.float() / layer.quant.gain, changed, layer.quant.unbiased_writes))
    layer.quant.writes += _measure_write(old.float(), new.float(), layer.dense(old.dtype).float())


def _check_edit_lasts(layer: PackedModule) -> None:
    qweight = layer.resident().qweight
    if not layer.is_editable:
        raise RuntimeError("Packed experts cannot be written to. Call model.dequantize() first.")
    if is_sharded(qweight) or layer.quant.margins:
        raise RuntimeError("This quantized weight is sharded, and cannot be written. Do that in a single process.")
    if qweight.is_meta:
        raise RuntimeError("This quantized weight is offloaded, so a write would be lost. Load it on a device.")


def _measure_write(old: Tensor, wanted: Tensor, stored: Tensor) -> Writes:
    asked, made = wanted - old, stored - old
    return Writes(
        weight=wanted.square().sum().item(),
        error=(asked - made).square().sum().item(),
        change=asked.square().sum().item(),
        kept=(asked * made).sum().item(),
    )
