"""The refusals that every writer makes."""

from itertools import chain

from torch import nn

from ..formats import exporters
from ..formats.contents import LayerKind, Unfit
from ..tensor.weight import QuantWeight


def check_layer(format: str, name: str, weight: QuantWeight, kind: LayerKind) -> None:
    """Raises unless the format holds the layer called `name` without loss."""
    exporter = exporters()[format]
    try:
        if weight.input_scale is not None and not exporter.holds_input_scales:
            holders = " or ".join(repr(other) for other, each in exporters().items() if each.holds_input_scales)
            raise Unfit(
                "has an input scale, as method='sinq', the default without calibration, gives. Quantize with "
                f"method={exporter.default_method!r}, 'awq', 'gptq' or 'tuned', or export to {holders}"
            )
        exporter.check_layer(weight, kind)
    except Unfit as fault:
        raise ValueError(f"Cannot export to {format!r} without loss: {name} {fault}.") from None


def check_in_memory(model: nn.Module, with_buffers: bool = False) -> None:
    """Raises unless this process holds the values of all the model's parameters."""
    if any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers() if with_buffers else ())):
        raise ValueError("Part of this model is offloaded. Load it without offloading to export it.")
    if getattr(model, "_tp_size", None) or any(hasattr(tensor, "to_local") for tensor in model.parameters()):
        raise ValueError("This model is sharded over processes. Save it, and export it from one process.")
