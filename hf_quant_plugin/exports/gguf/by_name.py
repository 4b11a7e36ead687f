"""Lays out a model's tensors for an architecture that formats/gguf/ knows, by running its routes backwards."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...formats.gguf.block_types import type_named
from ...formats.gguf.header import Header, TensorInfo
from ...formats.gguf.names import find_sources
from ...formats.gguf.routes import Route, find_routes
from .contents import CopiedTensor, FileTensor, ModelTensor, Piece
from .matrices import Matrix

# llama.cpp takes these matrices only in fp32, as it does every vector.
_FP32_MATRICES = ("*.ffn_gate_inp.weight", "position_embd.weight")

Matrices = Mapping[str, list[Matrix]]  # by the names that the skeleton has


def make_header(architecture: str, skeleton: PreTrainedModel, matrices: Matrices) -> Header:
    """Returns the names and shapes that llama.cpp's converter would give a file of this model."""
    shapes: dict[str, tuple[int, ...]] = {}
    declared, seen = skeleton.state_dict(), set()
    for name, source in find_sources(architecture, skeleton).items():
        if source is None or name not in matrices or id(matrices[name]) in seen:  # a tied head is left out
            continue
        seen.add(id(matrices[name]))
        first = matrices[name][0]
        shape: tuple[int, ...] = (
            (first.height // len(source.names), first.width) if declared[name].dim() > 1 else (first.height,)
        )
        if source.is_stack or source.matrix is not None:
            shape = (len(declared[name]) if source.matrix is None else source.matrix + 1, *shape)
        shapes |= dict.fromkeys(source.names, shape)
    path, tensors = Path(f"llama.cpp's {architecture}"), {}
    for name, shape in shapes.items():
        needs_fp32 = len(shape) == 1 or any(fnmatchcase(name, pattern) for pattern in _FP32_MATRICES)
        tensors[name] = TensorInfo(name, shape, type_named("F32" if needs_fp32 else "F16"), path, 0)
    return Header([path], {"general.architecture": architecture}, tensors)


def lay_out(header: Header, skeleton: PreTrainedModel, matrices: Matrices) -> list[FileTensor]:
    """Returns the tensors of `header` with the model's values. Any that the model does not have are copied."""
    routes = find_routes(header, skeleton)
    _check_all_have_a_place(routes, matrices, header)
    pieces: dict[str, dict[tuple[int, int], Piece]] = defaultdict(dict)
    changes = {}
    for name, route in routes.items():
        for in_file, place, piece in _cut(name, route, matrices[name], skeleton):
            pieces[in_file][place], changes[in_file] = piece, route.change.values_to_file
    tensors: list[FileTensor] = []
    for name, tensor in header.tensors.items():
        in_order = [piece for _, piece in sorted(pieces[name].items())]
        if in_order:
            tensors.append(ModelTensor(name, tensor.shape, in_order, needs_fp32(header, tensor), changes[name]))
        else:
            tensors.append(CopiedTensor(tensor))
    return tensors


def needs_fp32(header: Header, tensor: TensorInfo) -> bool:
    """A converter leaves in F32 what llama.cpp needs so. In a file of nothing else, its rules are the only guide."""
    if tensor.type.name != "F32":
        return False
    is_matrix = sum(length > 1 for length in tensor.shape) > 1
    if not is_matrix or any(fnmatchcase(tensor.name, pattern) for pattern in (*_FP32_MATRICES, "*conv*")):
        return True
    return any(other.type.name != "F32" for other in header.tensors.values())


def _check_all_have_a_place(routes: Mapping[str, Route], matrices: Matrices, header: Header) -> None:
    if missing := routes.keys() - matrices.keys():
        raise ValueError(f"{header.paths[0]} needs {min(missing)}, and this model has no such tensor.")
    placed = {id(matrices[name]) for name in routes}
    if left := next((name for name, found in matrices.items() if id(found) not in placed), None):
        raise ValueError(f"{header.paths[0]} has no place for {left}, so its outputs would be wrong.")


def _cut(
    name: str, route: Route, matrices: list[Matrix], skeleton: PreTrainedModel
) -> Iterator[tuple[str, tuple[int, int], Piece]]:
    """Yields each piece after the name of its tensor in the file, and its matrix and first row there."""
    if len(matrices) == 1 and route.is_stack:
        matrices = _split_experts(matrices[0], len(route.matrices))
    shapes = {(matrix.height, matrix.width) for matrix in matrices}
    if len(matrices) != len(route.matrices) or shapes != {(route.rows, route.columns)}:
        raise ValueError(f"{name} does not have the shape {list(route.shape)} that the model's config gives it.")
    change, config = route.change, skeleton.config
    rows = change.rows(config, route.rows).argsort() if change.rows else torch.arange(route.rows)
    columns = change.columns(config, route.columns).argsort() if change.columns else None
    for number, matrix in zip(route.matrices, matrices, strict=True):
        for band, own in zip(route.bands, rows.split([band.rows for band in route.bands]), strict=True):
            yield band.tensor.name, (number, band.first_row), Piece(matrix, own, columns)


def _split_experts(stack: Matrix, experts: int) -> list[Matrix]:
    """Cuts up a tensor that has a row for each expert and is no stack of matrices: the experts' biases."""

    def read(expert: int, rows: Tensor) -> Tensor:
        return stack.values(torch.tensor([expert]))[0, rows, None]

    return [Matrix(stack.name, stack.width, 1, partial(read, expert)) for expert in range(experts)]
