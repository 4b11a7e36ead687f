"""Finds which rows of a GGUF file make up each of a model's tensors. It reads only names and shapes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...compat.ties import tied_names
from ...nn.convert import is_transposed
from ...structure.roles import in_task_head
from .architectures import Change, architecture_of
from .blocks import can_decode
from .header import Header, TensorInfo
from .names import Source, find_sources, numbers_in

# Tensors that a converter may have joined from others, by rows. The parts after the first are equally high.
_JOINED = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# The config has these, or the model does without them: a class may have no head, and activations are not quantized.
_NEVER_NEEDED = ("*rope_freqs.weight", "*rope_factors_*.weight", "output.*", "*.input_scale", "*.[kv]_scale")


class Band(NamedTuple):
    """A run of rows of one matrix in the file. A tensor of experts has a matrix for each."""

    tensor: TensorInfo
    height: int  # of each matrix
    first_row: int
    rows: int
    matrix_scale: TensorInfo | None  # NVFP4 has one value for each matrix


@dataclass(frozen=True)
class Route:
    """Where one of the model's tensors comes from. Each of its matrices is its bands, one after another."""

    shape: torch.Size  # in the model
    bands: Sequence[Band]
    matrices: range  # which of the file's matrices it takes
    columns: int
    is_stack: bool
    is_transposed: bool  # the model holds `[in, out]`
    change: Change

    @property
    def rows(self) -> int:
        return sum(band.rows for band in self.bands)


def _interleaved(config: object, rows: int) -> Tensor:
    return torch.arange(rows).view(2, -1).T.flatten()


def find_routes(header: Header, model: PreTrainedModel) -> dict[str, Route]:
    """Returns a route for each tensor of an empty model, by its name. Of tied tensors, only one has a route.

    Raises unless the file and the model fit each other exactly.
    """
    for tensor in header.tensors.values():
        if not can_decode(tensor.type):
            raise ValueError(
                f"{tensor.name} in {tensor.path} has the type {tensor.type.name}, which the gguf package cannot "
                "decode. Upgrade it, or use a file of another type, such as Q4_K_M."
            )
    return _Router(header, model).route_all()


class _Router:
    def __init__(self, header: Header, model: PreTrainedModel) -> None:
        self.header, self.model, self.architecture = header, model, architecture_of(header)
        self.declared = model.state_dict(keep_vars=True)
        self.sources = find_sources(header.architecture, model, header.tensors)
        self.wanted = {name for source in self.sources.values() if source for name in source.names}

    def route_all(self) -> dict[str, Route]:
        tied = tied_names(self.model)
        routes: dict[str, Route] = {}
        for name, source in self.sources.items():
            is_taken = any(other in routes and self.sources[other] == source for other in tied.get(name, ()))
            if source and not is_taken and all(map(self._locate, source.names)):
                routes[name] = self._route(name, source)
        for name, source in self.sources.items():
            is_needed = source is not None or isinstance(self.declared[name], nn.Parameter)
            if is_needed and routes.keys().isdisjoint(tied.get(name, [name])) and not in_task_head(self.model, name):
                absent = next(each for each in source.names if not self._locate(each)) if source else "tensor"
                raise ValueError(
                    f"{self.header.paths[0]} has no {absent} for {name}. It is damaged, or is not a file for "
                    f"{type(self.model).__name__}."
                )
        self._check_all_used(routes)
        return routes

    def _locate(self, name: str) -> tuple[TensorInfo, int] | None:
        """Returns the tensor that holds `name`, and its place there: 0 if it comes first, and else -1 for the last."""
        if name in self.header.tensors:
            return self.header.tensors[name], 0
        for joined, parts in _JOINED.items():
            for place, part in enumerate(parts):
                if tensor := self.header.tensors.get(name.replace(f".{part}.", f".{joined}.")):
                    return tensor, place and place - len(parts)
        return None

    def _route(self, name: str, source: Source) -> Route:
        shape = self.declared[name].shape
        interleaves = source.is_stack and self.architecture.interleaves_experts
        matrix = list(shape[1:] if source.is_stack else shape) or [1]
        transposed = len(matrix) == 2 and (interleaves or is_transposed(self._holder(name)))
        if transposed:
            matrix.reverse()
        matrix[0] //= len(source.names)
        first = source.matrix or 0
        matrices = range(first, first + (shape[0] if source.is_stack else 1))
        bands = [self._band(name, each, matrix, source, matrices) for each in source.names]

        changes = self.architecture.changes.items()
        change = next((change for pattern, change in changes if fnmatchcase(source.names[0], pattern)), Change())
        if interleaves and len(bands) > 1:
            change = Change(rows=_interleaved)
        return Route(shape, bands, matrices, prod(matrix[1:]), source.is_stack, transposed, change)

    def _holder(self, name: str) -> nn.Module:
        return self.model.get_submodule(name.rpartition(".")[0])

    def _band(self, target: str, name: str, matrix: list[int], source: Source, matrices: range) -> Band:
        """Finds the rows called `name`, which must have the shape `matrix` apart from any axes of length 1."""
        location = self._locate(name)
        assert location
        tensor, place = location
        is_stacked = source.is_stack or source.matrix is not None
        count, found = (tensor.shape[0], tensor.shape[1:]) if is_stacked else (1, tensor.shape)
        rows, columns = matrix[0], prod(matrix[1:])
        height = prod(found) // columns
        fits = _squeezed(found) == _squeezed([height, *matrix[1:]]) and matrices.stop <= count
        if not fits or (height != rows if tensor.name == name else height < rows * max(1, -place)):
            raise ValueError(
                f"{tensor.name} in {tensor.path} is {list(tensor.shape)}, which does not fit {target}, of shape "
                f"{list(self.declared[target].shape)}. The file is damaged, or the config is another model's."
            )
        if columns % tensor.type.values:
            raise ValueError(f"{tensor.name} in {tensor.path} is {tensor.type.name}, but it must hold floats.")
        return Band(tensor, height, place * rows % height, rows, self._matrix_scale(tensor, count))

    def _matrix_scale(self, tensor: TensorInfo, count: int) -> TensorInfo | None:
        scale = self.header.tensors.get(tensor.name.removesuffix(".weight") + ".scale")
        if scale is None or scale.name in self.wanted or tensor.type.name != "NVFP4":
            return None
        if scale.type.name != "F32" or scale.size != count:
            raise ValueError(f"{scale.name} in {scale.path} must hold {count} F32 values. The file is damaged.")
        return scale

    def _check_all_used(self, routes: dict[str, Route]) -> None:
        """A tensor that is left over belongs to a computation that the model would not make."""
        used: Counter[str] = Counter()
        for route in routes.values():
            for band in route.bands:
                used[band.tensor.name] += len(route.matrices) * band.rows * route.columns
                if band.matrix_scale:
                    used[band.matrix_scale.name] = band.matrix_scale.size
        optional = [*_NEVER_NEEDED, *self.architecture.optional]
        if self.header.metadata.get(f"{self.header.architecture}.nextn_predict_layers"):
            optional += [f"blk.{numbers_in(name)[0]}.*" for name in self.header.tensors if ".nextn." in name]
        for name, tensor in self.header.tensors.items():
            if used[name] != tensor.size and (used[name] or not any(fnmatchcase(name, each) for each in optional)):
                raise ValueError(
                    f"{tensor.path} holds {name}, and {type(self.model).__name__} has no place for "
                    f"{'all of it' if used[name] else 'it'}, so its outputs would be wrong. Quantize the original."
                )


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]
