"""Turns a trace into ONNX files. Weights go to the data file one layer at a time, which bounds the memory used."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import BinaryIO, cast

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn
from torch.export import ExportedProgram

from ...formats.onnx import GRAPH_FILE
from ...nn.layer import QuantLayer
from .blocks import to_blocks
from .decoder import Decoder
from .encoder import Encoder
from .nodes import CONTRIB, NodeBuilder
from .tracing import DOMAIN, summarize_error

DATA_FILE = f"{GRAPH_FILE}_data"  # the name that Optimum downloads beside a graph
_OPSET = 18
_ALIGNMENT = 64
_INLINE_BYTES = 256  # shape inference reads small constants, and only from the graph's own file
_INT8_ACCURACY = 4  # the `accuracy_level` at which MatMulNBits may round its input to int8


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """torch warns about torchvision's absence and about its own deprecations."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        logger.setLevel(level)


def build(program: ExportedProgram, wrapper: Decoder | Encoder, folder: Path) -> ir.Model:
    """Writes the data file, and returns the graph, whose activations are exact."""
    try:
        with _quiet_exporter():
            exported = torch.onnx.export(
                program,
                input_names=wrapper.input_names,
                output_names=wrapper.output_names,
                opset_version=_OPSET,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ValueError(f"it uses an operation that torch cannot translate ({summarize_error(error)}).") from error
    assert exported is not None
    model = exported.model
    # Folding the transpose of a dense head would copy it.
    onnxscript.optimizer.optimize_ir(model, should_fold=lambda node: False if node.op_type == "Transpose" else None)
    if isinstance(wrapper, Decoder):
        _name_axes(model.graph, wrapper)
    else:
        _name_encoder_axes(model.graph, wrapper)
    with (folder / DATA_FILE).open("wb") as data:
        for value in model.graph.initializers.values():
            if value.const_value.nbytes > _INLINE_BYTES:
                value.const_value = _append_tensor(data, value.const_value, value.name)
        _expand_placeholders(model.graph, wrapper.model, data)
    model.opset_imports.pop(DOMAIN, None)
    model.opset_imports[CONTRIB] = 1
    # The metadata holds stack traces, with the paths of this machine.
    return ir.passes.Sequential(passes.NameFixPass(), passes.ClearMetadataAndDocStringPass())(model).model


def _forget_axis_names(graph: ir.Graph) -> None:
    """torch made these up."""
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None:
                value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])


def _name_encoder_axes(graph: ir.Graph, encoder: Encoder) -> None:
    _forget_axis_names(graph)
    names = ["batch_size", *["sequence_length"] * encoder.reads_text]
    for value in (*graph.inputs, *graph.outputs):
        sizes = zip_longest(value.shape, names[: len(value.shape)])
        value.shape = ir.Shape([size if isinstance(size, int) else name for size, name in sizes])


def _name_axes(graph: ir.Graph, decoder: Decoder) -> None:
    """Names the variable axes of the inputs and outputs. Optimum sizes its buffers by evaluating these names."""
    batch, new, past = "batch_size", "sequence_length", "past_sequence_length"
    total = f"{past} + {new}"
    logits, *presents = graph.outputs
    width = logits.shape[-1]
    _forget_axis_names(graph)
    logits.shape = ir.Shape([batch, new, width])
    count = len(decoder.token_names)
    for value in graph.inputs[:count]:
        value.shape = ir.Shape([batch, total if value.name == "attention_mask" else new])
    for before, after, (heads, size) in zip(graph.inputs[count:], presents, decoder.head_shapes, strict=True):
        before.shape, after.shape = ir.Shape([batch, heads, past, size]), ir.Shape([batch, heads, total, size])


def _append_tensor(data: BinaryIO, tensor: ir.TensorProtocol, name: str) -> ir.ExternalTensor:
    """Writes a tensor at the end of the data file, and returns a reference to it."""
    data.write(bytes(-data.tell() % _ALIGNMENT))
    offset = data.tell()
    tensor.tofile(data)
    return ir.ExternalTensor(DATA_FILE, offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=name)


def _get_initializer(graph: ir.Graph, data: BinaryIO, name: str, tensor: Tensor) -> ir.Value:
    """Returns the initializer called `name`, and stores `tensor` as its value if it is new."""
    if name not in graph.initializers:
        held = _append_tensor(data, ir.tensor(tensor.contiguous().numpy()), name)
        graph.register_initializer(ir.val(name, held.dtype, held.shape, const_value=held))
    return graph.initializers[name]


def _expand_placeholders(graph: ir.Graph, model: nn.Module, data: BinaryIO) -> None:
    """Replaces the node that stands for each packed layer with the operators that run it."""
    owners: dict[int, str] = {}  # tied layers share the tensors of the first
    for node in [node for node in graph.all_nodes() if node.domain == DOMAIN]:
        name = node.attributes["layer"].as_string()
        layer = cast(QuantLayer, model.get_submodule(name))
        tape = ir.tape.Tape()
        weight = to_blocks(layer.stored(), layer.quant.gain)
        nodes = NodeBuilder(
            tape, partial(_get_initializer, graph, data), owners.setdefault(id(layer.quant), name), weight
        )
        rank = len(node.outputs[0].shape) - (node.op_type == "look_up")  # of the input
        result = getattr(nodes, node.op_type)(node.inputs[0], rank)
        for new in tape.nodes:
            new.name = f"{name}/{new.op_type}"
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs, [result])


def allow_int8(onnx_model: ir.Model, model: nn.Module) -> None:
    """Lets ONNX Runtime round activations to int8 where the model's own kernel does."""
    for node in onnx_model.graph.all_nodes():
        if node.op_type == "MatMulNBits":
            layer = model.get_submodule(str(node.name).partition("/")[0])
            if isinstance(layer, QuantLayer) and layer.quant.int8_activations:
                node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", _INT8_ACCURACY)


def save(model: ir.Model, folder: Path) -> Path:
    ir.save(model, folder / GRAPH_FILE)
    return folder / GRAPH_FILE
