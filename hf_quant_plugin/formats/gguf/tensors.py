"""Reads a model's tensors from a GGUF file, along their routes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from transformers import PretrainedConfig

from ...tensor.groups import row_slabs
from ...tensor.scheme import Scheme
from ...tensor.weight import QuantWeight
from . import blocks
from .header import damaged
from .routes import Band, Route

_SLAB_ELEMENTS = 1 << 20


def scheme_of(route: Route) -> Scheme:
    """Returns the scheme of a quantized route, whose bands may differ in type."""
    return blocks.common_scheme({band.tensor.type.scheme for band in route.bands})


class TensorReader:
    def __init__(self, config: PretrainedConfig) -> None:
        self.config = config
        self._map_file = cache(lambda path: torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8))

    def read_packed(self, route: Route, height: int) -> QuantWeight:
        """Returns a quantized route's matrices one after another, each with rows of zeros up to `height`."""
        scheme, change = scheme_of(route), route.change
        places = change.rows(self.config, route.rows).argsort() if change.rows else torch.arange(route.rows)
        whole: dict[str, Tensor] = {}
        for number, matrix in enumerate(route.matrices):
            row = 0
            for slab in self._decode_slabs(route, matrix, scheme):
                targets = places[row : row + slab.out_features] + number * height
                row += slab.out_features
                for name, part in slab.tensors().items():
                    if name not in whole:
                        whole[name] = part.new_zeros((len(route.matrices) * height, part.shape[1]))
                    elif part.element_size() > whole[name].element_size():  # scales that fp16 cannot hold
                        whole[name] = whole[name].to(part.dtype)
                    whole[name][targets] = part.to(whole[name].dtype)
        weight = slab.with_tensors(whole)
        if change.columns:  # moving columns would break up the blocks, so the layer reorders its input
            order = change.columns(self.config, route.columns)
            if not torch.equal(order, torch.arange(route.columns)):
                return replace(weight, input_order=order.argsort().int())
        return weight

    def _decode_slabs(self, route: Route, matrix: int, scheme: Scheme) -> Iterator[QuantWeight]:
        """Reads the file, and does not map it, so that its pages do not count towards the process's memory."""
        for band in route.bands:
            tensor, matrix_scale = band.tensor, _matrix_scale(band, matrix)
            start, row_bytes = _place_in_file(band, matrix, route.columns)
            with open(tensor.path, "rb") as file:
                file.seek(start)
                for rows in row_slabs(band.rows, route.columns, _SLAB_ELEMENTS):
                    content = torch.empty((rows.stop - rows.start, row_bytes), dtype=torch.uint8)
                    if file.readinto(content.numpy().data) != content.numel():
                        raise damaged(tensor.path, f"it ends within {tensor.name}")
                    try:
                        weight = blocks.to_weight(content, tensor.type, matrix_scale)
                    except ValueError as error:
                        raise damaged(tensor.path, f"in {tensor.name}, {error}") from error
                    yield blocks.widen(weight, scheme)

    def read_dense(self, route: Route) -> Tensor:
        """Returns a route's values. Floats that need no change are a view of the mapped file."""
        change, bands = route.change, [self._read_band(route, band) for band in route.bands]
        values = torch.cat(bands, 1) if len(bands) > 1 else bands[0]
        if change.rows:
            values = values[:, change.rows(self.config, route.rows)]
        if change.columns:
            values = values[:, :, change.columns(self.config, route.columns)]
        if change.values:
            values = change.values(values.float())
        return (values.mT if route.is_transposed else values).reshape(route.shape).contiguous()

    def _read_band(self, route: Route, band: Band) -> Tensor:
        """Returns `[matrices, rows, columns]`."""
        tensor = band.tensor
        content = self._map_file(tensor.path)[tensor.start : tensor.start + tensor.bytes]
        content = content.view(-1, band.height, tensor.type.size_of(route.columns))
        content = content[route.matrices.start : route.matrices.stop, band.first_row : band.first_row + band.rows]
        if tensor.type.is_float:
            return blocks.to_floats(content, tensor.type)
        matrices = zip(content, route.matrices, strict=True)
        return torch.stack(
            [blocks.to_floats(rows, tensor.type, _matrix_scale(band, index)) for rows, index in matrices]
        )


def _place_in_file(band: Band, matrix: int, columns: int) -> tuple[int, int]:
    """Returns where a band of one matrix starts, and the size of a row, both in bytes."""
    row_bytes = band.tensor.type.size_of(columns)
    return band.tensor.start + (matrix * band.height + band.first_row) * row_bytes, row_bytes


def _matrix_scale(band: Band, matrix: int) -> float:
    scale = band.matrix_scale
    return 1.0 if scale is None else np.fromfile(scale.path, "<f4", 1, offset=scale.start + 4 * matrix).item()
