"""ONNX: one graph for prefill and decode, with packed weights, checked in ONNX Runtime against torch."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ...nn.convert import DENSE_KINDS
from ...nn.layer import QuantLayer
from .blocks import check_fits
from .configs import write_configs
from .decoder import Decoder
from .twin import twin_of


def check_exportable(model: Any) -> None:
    """The refusals that need no weights, so `model` may be on the meta device."""
    if missing := [name for name in ("onnx", "onnx_ir", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise ImportError(f"The ONNX export needs {', '.join(missing)}. Run: pip install 'hf_quant_plugin[onnx]'")
    if model.config.is_encoder_decoder or not model.can_generate():
        raise ValueError(
            f"{type(model).__name__} cannot be exported to ONNX: the export is for decoder-only language models. "
            "If this is one, load it with AutoModelForCausalLM."
        )


def write(model: Any, folder: Path) -> None:
    """Fills an empty `folder`, or raises with the reason. `model` is left as it was."""
    check_exportable(model)
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        raise ValueError("Part of this model is offloaded. Load it without offloading to export it to ONNX.")
    if getattr(model, "_tp_size", None) or any(hasattr(tensor, "to_local") for tensor in model.parameters()):
        raise ValueError("This model is sharded over processes. Save it, and export it to ONNX from one process.")
    for name, layer in model.named_modules():
        if isinstance(layer, QuantLayer):
            if not isinstance(layer, DENSE_KINDS):
                raise ValueError(
                    f"{name} is a stack of experts, and ONNX's MatMulNBits cannot choose a matrix for each token. "
                    "Export a mixture of experts to compressed-tensors instead."
                )
            check_fits(layer.stored(), name)

    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads this as it is imported
    from . import graph, verify
    from .tracing import trace

    with torch.inference_mode(False), torch.no_grad():
        twin = twin_of(model, folder)
        try:
            decoder = Decoder(twin)
            onnx_model = graph.build(trace(decoder), decoder, folder)
            verify.compare(graph.save(onnx_model, folder), decoder)
        except ValueError as error:
            raise ValueError(f"{type(model).__name__} cannot be exported to ONNX: {error}") from error
    graph.allow_int8(onnx_model, model)
    graph.save(onnx_model, folder)
    write_configs(decoder, folder)
