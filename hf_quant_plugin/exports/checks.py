"""The refusals that every writer makes."""

from collections.abc import Iterable
from itertools import chain

from torch import nn
from transformers import PreTrainedModel

from ..formats import exporters
from ..formats.contents import LayerKind, Unfit
from ..integration import remote_code
from ..methods import METHODS
from ..nn.layer import QuantLayer
from ..tensor.weight import QuantWeight


def check_layer(format: str, name: str, weight: QuantWeight, kind: LayerKind) -> None:
    """Raises unless the format holds the layer called `name` without loss."""
    exporter = exporters()[format]
    try:
        if weight.codebook not in exporter.codebooks:
            raise Unfit(_describe_foreign_codebook(weight.codebook, exporter.codebooks))
        if weight.input_scale is not None and not exporter.holds_input_scales:
            raise Unfit(_describe_input_scale(weight.codebook, exporter.default_method))
        exporter.check_layer(weight, kind)
    except Unfit as fault:
        raise ValueError(f"Cannot export to {format!r} without loss: {name} {fault}.") from None


def _describe_foreign_codebook(codebook: str, known: Iterable[str]) -> str:
    holders = " or ".join(repr(name) for name, each in exporters().items() if codebook in each.codebooks)
    other_way = f"export to {holders}" if holders else "keep it with save_pretrained"
    return f"has the {codebook!r} codebook. Quantize with codebook={' or '.join(map(repr, known))}, or {other_way}"


def _describe_input_scale(codebook: str, default_method: str) -> str:
    with_data = [name for name, method in METHODS.items() if method.needs_data and codebook in method.codebooks]
    *methods, last = map(repr, (default_method, *with_data))
    holders = [
        repr(name) for name, each in exporters().items() if each.holds_input_scales and codebook in each.codebooks
    ]
    return (
        "has an input scale, as method='sinq', the default without calibration, gives. Quantize with "
        f"method={', '.join(methods)} or {last}" + (f", or export to {' or '.join(holders)}" if holders else "")
    )


def check_in_memory(model: nn.Module, with_buffers: bool = False) -> None:
    """Raises unless this process holds the values of all the model's parameters."""
    if any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers() if with_buffers else ())):
        raise ValueError("Part of this model is offloaded. Load it without offloading to export it.")
    if getattr(model, "_tp_size", None) or any(hasattr(tensor, "to_local") for tensor in model.parameters()):
        raise ValueError("This model is sharded over processes. Save it, and export it from one process.")


def check_self_contained(model: nn.Module, quantized: PreTrainedModel) -> None:
    """Raises unless the parameters of `quantized`, as they are in this process, are all there is to `model`."""
    is_wrapped = any("peft_config" in vars(module) for module in model.modules() if module is not quantized)
    if is_wrapped or any(name.endswith(".base_layer") for name, _ in quantized.named_modules()):
        raise ValueError("This model has adapters, which the format cannot hold. Merge or unload them first.")
    check_in_memory(quantized)
    if any(isinstance(layer, QuantLayer) and layer.quant.gain != 1 for layer in quantized.modules()):
        remote_code.check_no_dense_rescale(quantized, quantized.hf_quantizer.write_counts_at_load)
