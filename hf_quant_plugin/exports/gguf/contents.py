"""What a GGUF file is to hold. Nothing is encoded until it is written."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formats.contents import Unfit
from ...formats.gguf.block_types import FLOAT_DTYPES, BlockType, type_named
from ...formats.gguf.encoders import to_blocks
from ...formats.gguf.header import TensorInfo, damaged
from ...formats.rows import slabs
from ...tensor.weight import QuantWeight
from .matrices import Matrix

_COPIED_BYTES = 1 << 24


class Piece(NamedTuple):
    """A run of rows in the file, and where the model has them."""

    matrix: Matrix
    rows: Tensor
    columns: Tensor | None = None  # the model's column for each of the file's, if they differ

    def row_slabs(self) -> list[Tensor]:
        return [self.rows[slab] for slab in slabs(len(self.rows), self.matrix.width)]

    def block_order(self, kind: BlockType) -> Tensor | None:
        """Returns the stored block for each of the file's. Raises if the order of the columns would break blocks up."""
        if self.columns is None and self.matrix.input_order is None:
            return None
        straight = torch.arange(self.matrix.width)
        stored = straight if self.columns is None else self.columns
        if self.matrix.input_order is not None:
            stored = self.matrix.input_order.argsort()[stored]
        order = stored[:: kind.values] // kind.values
        if not torch.equal(stored, straight.view(-1, kind.values)[order].flatten()):
            raise Unfit(
                f"has its inputs in an order that breaks up {kind.name} blocks. If that is act-order, quantize the "
                "original model. Otherwise give it codebook='q8_0' or 'iq4_nl' with overrides, or name it in skip"
            )
        return order


@dataclass(frozen=True)
class ModelTensor:
    """A tensor of the file whose values come from the model."""

    name: str
    shape: tuple[int, ...]
    pieces: Sequence[Piece]
    needs_fp32: bool  # llama.cpp takes no other type for it
    change: Callable[[Tensor], Tensor] | None = None  # of the values

    def check(self) -> BlockType | None:
        """Returns its quantized type, or None if it is to hold floats. It reads no values."""
        if self.needs_fp32 or self.change:
            return None
        kind, *others = dict.fromkeys(piece.matrix.type for piece in self.pieces)
        if others:
            names = " and ".join(list(dict.fromkeys(piece.matrix.name for piece in self.pieces))[:3])
            raise ValueError(f"GGUF joins {names} in {self.name}, which has one type. Change overrides or skip.")
        for piece in self.pieces:
            with piece.matrix.naming_faults():
                if kind:
                    piece.block_order(kind)
        return kind

    @cached_property
    def type(self) -> BlockType:
        """A dense matrix gets the narrowest floats that hold it exactly."""
        if kind := self.check():
            return kind
        for name in () if self.needs_fp32 or self.change else ("F16", "BF16"):
            dtype = getattr(torch, FLOAT_DTYPES[name])
            if all(torch.equal(values.to(dtype).float(), values.float()) for values in self._values()):
                return type_named(name)
        return type_named("F32")

    def _values(self) -> Iterator[Tensor]:
        for piece in self.pieces:
            for rows in piece.row_slabs():
                values = piece.matrix.values(rows)
                values = values if piece.columns is None else values[:, piece.columns]
                yield self.change(values.float()) if self.change else values

    def encode(self) -> Iterator[Tensor]:
        """Yields its bytes, a few megabytes at a time."""
        if self.type.is_float:
            dtype = getattr(torch, FLOAT_DTYPES[self.type.name])
            yield from (values.to(dtype).contiguous().view(-1).view(torch.uint8) for values in self._values())
            return
        for piece in self.pieces:
            with piece.matrix.naming_faults():
                order = piece.block_order(self.type)
                for rows in piece.row_slabs():
                    weight = piece.matrix.read(rows)
                    assert isinstance(weight, QuantWeight)
                    yield to_blocks(weight) if order is None else to_blocks(weight)[:, order].contiguous()


class CopiedTensor:
    """A tensor that goes unchanged from another GGUF file into this one."""

    def __init__(self, source: TensorInfo) -> None:
        self.source, self.name, self.shape, self.type = source, source.name, source.shape, source.type

    def check(self) -> BlockType | None:
        return None if self.type.is_float else self.type

    def encode(self) -> Iterator[Tensor]:
        for start in range(0, self.source.bytes, _COPIED_BYTES):
            yield read_bytes(self.source, start, min(_COPIED_BYTES, self.source.bytes - start))


def read_bytes(tensor: TensorInfo, start: int, count: int) -> Tensor:
    content = torch.empty(count, dtype=torch.uint8)
    with open(tensor.path, "rb") as file:
        file.seek(tensor.start + start)
        if file.readinto(content.numpy().data) != count:
            raise damaged(tensor.path, f"it ends within {tensor.name}")
    return content


FileTensor = ModelTensor | CopiedTensor


def size_of(tensor: FileTensor) -> int:
    return tensor.type.size_of(prod(tensor.shape))


@dataclass(frozen=True)
class FileContents:
    metadata: Mapping[str, Any]
    tensors: Sequence[FileTensor]
    # As `Header` has them. Any other whole number is unsigned, but is signed in an array; floats have 32 bits.
    value_types: Mapping[str, tuple[int, ...]]
