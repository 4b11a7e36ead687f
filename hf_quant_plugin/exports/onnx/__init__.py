"""Exports one ONNX graph, with packed weights, and checks it in ONNX Runtime against torch."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import PreTrainedModel

from ...nn.convert import DENSE_KINDS
from ...nn.layer import QuantLayer
from ...structure.stacks import find_stacks
from ...tensor.weight import QuantWeight
from ..checks import check_in_memory, check_layer
from ..layers import kind_of
from ..sources import Sources
from . import encoder
from .configs import write_configs
from .decoder import Decoder
from .export_copy import make_export_copy

_PACKAGES = ("onnx", "onnx_ir", "onnxscript", "onnxruntime")


def check_architecture(model: PreTrainedModel, sources: Sources) -> None:
    """Makes the refusals that need no weights, so `model` may be on the meta device."""
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        if sys.version_info < (3, 11):
            raise ImportError("The ONNX export needs Python 3.11 or newer, as the onnxruntime that it uses does.")
        raise ImportError(f"The ONNX export needs {', '.join(missing)}. Run: pip install 'hf_quant_plugin[onnx]'")
    if model.config.is_encoder_decoder or model.main_input_name not in encoder.INPUTS:
        raise ValueError(
            f"{type(model).__name__} cannot be exported to ONNX: the export is for decoder-only language models, "
            "and for encoders of text or images."
        )


def prepare(model: PreTrainedModel, format: str, sources: Sources) -> Callable[[Path], None]:
    """Checks the model's layers, and returns a function that writes it into an empty folder.

    PEFT's wrapper can stand in for `model`, and its adapters then become part of the graph.
    """
    check_architecture(model, sources)
    check_in_memory(model, with_buffers=True)
    for name, layer in model.named_modules():
        if not isinstance(layer, QuantLayer):
            continue
        if not isinstance(layer, DENSE_KINDS):
            raise _stack_error(name)
        check_layer(format, name, layer.stored(), kind_of(model, layer))
    return partial(_write, model)


def _stack_error(name: str) -> ValueError:
    return ValueError(
        f"{name} is a stack of experts, and ONNX's MatMulNBits cannot choose a matrix for each token. "
        "Export a mixture of experts to compressed-tensors instead."
    )


def check_plan(
    model: PreTrainedModel, format: str, blanks: Mapping[str, QuantWeight], group_size: int, sources: Sources
) -> None:
    """Raises what `prepare` would once the dense `model` had these layers and stacks packed."""
    if stacks := blanks.keys() & find_stacks(model).keys():
        raise _stack_error(min(stacks))
    for name, blank in blanks.items():
        check_layer(format, name, blank, kind_of(model, model.get_submodule(name)))


def _write(model: PreTrainedModel, folder: Path) -> None:
    """Traces a copy of the model, so `model` is left as it was."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads this as it is imported
    from . import graph, verify
    from .tracing import trace, trace_encoder

    with torch.inference_mode(False), torch.no_grad():
        export_copy = make_export_copy(model, folder)
        try:
            wrapper = Decoder(export_copy) if model.can_generate() else encoder.Encoder(export_copy)
            program = trace(wrapper) if isinstance(wrapper, Decoder) else trace_encoder(wrapper)
            onnx_model = graph.build(program, wrapper, folder)
            verify.compare_with_torch(graph.save(onnx_model, folder), wrapper)
        except ValueError as error:
            raise ValueError(f"{type(model).__name__} cannot be exported to ONNX: {error}") from error
    # The comparison needs exact activations, so they are allowed to be rounded only now.
    graph.allow_int8(onnx_model, model)
    graph.save(onnx_model, folder)
    write_configs(wrapper, folder)
