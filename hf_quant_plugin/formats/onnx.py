"""ONNX graphs with ONNX Runtime's block-quantized operators. exports/onnx/ writes them, and they are not imported."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

from .contents import LayerKind, Unfit
from .interface import Container, Exporter, Format, StoredMatrix

if TYPE_CHECKING:
    from onnx import TensorProto

    from ..tensor.weight import QuantWeight

GRAPH_FILE = "model.onnx"


def _check_layer(weight: QuantWeight, kind: LayerKind) -> None:
    if weight.shares_scales:
        raise Unfit(
            "has groups that run across outputs (HQQ's axis 0), and ONNX's MatMulNBits groups along the inputs. "
            "Quantize the dense model with QuantConfig instead"
        )


def _find_files(folder: Path) -> list[Path]:
    """Returns the graph and the files that hold its weights."""
    return sorted(folder.glob(f"{GRAPH_FILE}*")) if (folder / GRAPH_FILE).is_file() else []


def _list_matrices(folder: Path) -> Iterator[StoredMatrix]:
    try:
        import onnx
    except ImportError as error:
        raise ImportError("Reading an ONNX graph needs onnx: pip install onnx") from error

    def size_of(tensor: TensorProto) -> int:
        return prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize

    graph = onnx.load(folder / GRAPH_FILE, load_external_data=False).graph
    packed: dict[str, dict[str, int]] = {}  # the attributes of each packed layer's operator
    for node in graph.node:
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        if "bits" in attributes:
            packed[node.name.partition("/")[0]] = attributes
    modules: dict[str, list[TensorProto]] = defaultdict(list)
    for tensor in graph.initializer:
        modules[tensor.name.rpartition(".")[0] or tensor.name].append(tensor)

    for name, tensors in modules.items():
        if operator := packed.get(name):
            outputs, *row_bytes = next(tensor.dims for tensor in tensors if tensor.name.endswith(".qweight"))
            inputs = operator.get("K", prod(row_bytes) * 8 // operator["bits"])  # a look-up has no K
            size = sum(map(size_of, tensors))
            yield StoredMatrix(name, (outputs, inputs), size, operator["bits"], operator["block_size"])
            continue
        largest = max(tensors, key=size_of)
        if sum(size > 1 for size in largest.dims) > 1:
            yield StoredMatrix(name, tuple(largest.dims), size_of(largest))


FORMAT = Format(
    "onnx",
    container=Container(find_files=_find_files, list_matrices=_list_matrices),
    exporter=Exporter(
        codebooks=("uniform",),
        check_layer=_check_layer,
        default_method="sinq",
        holds_input_scales=True,
        holds_fractional_zero_points=True,
        writer="onnx",
        checks_itself=True,
        progress_note="tracing takes some seconds a layer",
    ),
)
