"""Reads the metadata and the table of tensors of a GGUF file, and checks them against the file's size.

The gguf package's reader takes seconds over a vocabulary, and loops or allocates for as long as a count tells it to.
"""

import mmap
import re
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import prod
from pathlib import Path

from .block_types import BlockType, known_types

Value = bool | int | float | str | Sequence["Value"]

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_USUAL_ALIGNMENT = 32
_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)

# The largest real headers take about 15 MB, with a million values in their arrays and a few thousand tensors.
MAX_HEADER_BYTES = 100_000_000
MAX_ARRAY_VALUES = 4_000_000  # in all of a file's arrays
MAX_ENTRIES = 100_000  # of keys, and of tensors
_MAX_AXES = 4


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    type: BlockType
    path: Path
    start: int  # in bytes, from the start of the file

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.type.size_of(self.size)


@dataclass(frozen=True)
class Header:
    """Describes a model in one file, or in the several parts of a split one."""

    paths: Sequence[Path]
    metadata: Mapping[str, Value]
    tensors: Mapping[str, TensorInfo]
    # The number of each value's type, and for an array that of its items too. Writing the metadata again needs them.
    value_types: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    def bytes_by_type(self) -> Counter[BlockType]:
        sizes: Counter[BlockType] = Counter()
        for tensor in self.tensors.values():
            sizes[tensor.type] += tensor.bytes
        return sizes

    @property
    def main_type(self) -> BlockType | None:
        """The quantized type that takes the most bytes, or None if the file holds only floats."""
        return next((kind for kind, _ in self.bytes_by_type().most_common() if not kind.is_float), None)


_Part = tuple[dict[str, Value], list[TensorInfo], dict[str, tuple[int, ...]]]  # as the last fields of `Header`


def damaged(path: Path, fault: str) -> ValueError:
    return ValueError(f"{path} is truncated or damaged: {fault}. Copy or download it again.")


def part_names(name: str) -> list[str]:
    """Returns the names of all the parts of a split file, given any of them. Any other name is returned alone."""
    match = _SPLIT_NAME.fullmatch(name)
    if match is None or not int(match[2]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[2]}.gguf" for number in range(1, int(match[2]) + 1)]


def read_header(path: Path) -> Header:
    """Reads a file, along with its other parts if it is split. No tensor's values are read."""
    paths = [path.with_name(name) for name in part_names(path.name)]
    parts = [_read_part(each) for each in paths]
    metadata, _, value_types = parts[0]
    tensors: dict[str, TensorInfo] = {}
    for number, (each, (own_metadata, own_tensors, _)) in enumerate(zip(paths, parts, strict=True)):
        if (count := own_metadata.get("split.count") or 1) != len(paths) or own_metadata.get("split.no", 0) != number:
            raise ValueError(
                f"{each} says that it is one of {count!r:.20} parts, but its name does not fit its place among them. "
                "Keep the names that the parts came with, such as model-00001-of-00002.gguf."
            )
        for tensor in own_tensors:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise damaged(each, f"it holds a second {tensor.name}")
    if (count := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise damaged(paths[0], f"it counts {count!r:.20} tensors, and its parts hold {len(tensors)}")
    if not isinstance(metadata.get("general.architecture"), str):
        raise damaged(paths[0], "it has no general.architecture")
    return Header(paths, metadata, tensors, value_types)


def _read_part(path: Path) -> _Part:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Copy or download it; a split model needs all of its parts.")
    with open(path, "rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ValueError(f"{path} is not a GGUF file. If it is a Git LFS pointer or is empty, download it again.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return _Parser(path, content).parse()


class _Parser:
    def __init__(self, path: Path, content: mmap.mmap) -> None:
        self.path, self.content = path, content
        self.position = len(_MAGIC)
        self.place = "its header"  # what is being read, for errors
        self.array_values = 0

    def parse(self) -> _Part:
        if (version := self._integer("I")) not in _VERSIONS:
            raise ValueError(f"{self.path} has GGUF version {version}. Only little-endian versions 2 and 3 are read.")
        tensor_count, key_count = self._integer("Q"), self._integer("Q")
        if max(tensor_count, key_count) > MAX_ENTRIES:
            fault = f"it counts {tensor_count:,} tensors and {key_count:,} keys, and the limit is {MAX_ENTRIES:,}"
            raise damaged(self.path, fault)
        metadata: dict[str, Value] = {}
        value_types: dict[str, tuple[int, ...]] = {}
        for _ in range(key_count):
            key = self._name()
            if key in metadata:
                raise damaged(self.path, f"it holds a second {key}")
            metadata[key], value_types[key] = self._value(self._integer("I"))
            self.place = f"the entry after {key}"
        types = known_types()
        entries = [self._tensor_entry(types) for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", _USUAL_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise damaged(self.path, f"general.alignment is {alignment!r:.20}, which is not a power of two")
        data_start = self.position + -self.position % alignment
        tensors = [TensorInfo(name, shape, kind, self.path, data_start + start) for name, shape, kind, start in entries]
        self._check_places(tensors, alignment)
        return metadata, tensors, value_types

    def _take(self, size: int) -> bytes:
        end = self.position + size
        if end > len(self.content):
            raise damaged(self.path, f"it ends within {self.place}")
        if end > MAX_HEADER_BYTES:
            raise damaged(self.path, f"{self.place} takes its header past the limit of {MAX_HEADER_BYTES:,} bytes")
        start, self.position = self.position, end
        return self.content[start:end]

    def _integer(self, code: str) -> int:
        return int.from_bytes(self._take(struct.calcsize(code)), "little")

    def _string(self) -> str:
        return self._take(self._integer("Q")).decode(errors="replace")

    def _name(self) -> str:
        """Reads the name that starts an entry. It is shown in errors, so it must be short and printable."""
        name = self._string()
        if not 0 < len(name) <= 1000 or not name.isprintable():
            raise damaged(self.path, f"{self.place} has no valid name")
        self.place = name
        return name

    def _value(self, kind: int) -> tuple[Value, tuple[int, ...]]:
        if kind != _ARRAY:
            return self._values(kind, 1)[0], (kind,)
        kind, count = self._integer("I"), self._integer("Q")
        self.array_values += count
        if self.array_values > MAX_ARRAY_VALUES:
            raise damaged(self.path, f"{self.place} counts {count:,} values, and the limit is {MAX_ARRAY_VALUES:,}")
        return self._values(kind, count), (_ARRAY, kind)

    def _values(self, kind: int, count: int) -> list[Value]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _NUMBER_CODES:
            raise damaged(self.path, f"{self.place} has values of the unknown type {kind}")
        layout = struct.Struct(f"<{count}{_NUMBER_CODES[kind]}")
        return list(layout.unpack(self._take(layout.size)))

    def _tensor_entry(self, types: Mapping[int, BlockType]) -> tuple[str, tuple[int, ...], BlockType, int]:
        name = self._name()
        if not 0 < (axes := self._integer("I")) <= _MAX_AXES:
            raise damaged(self.path, f"{name} has {axes:,} axes")
        shape = tuple(reversed([self._integer("Q") for _ in range(axes)]))
        number, start = self._integer("I"), self._integer("Q")
        if number not in types:
            raise ValueError(
                f"{name} in {self.path} has the unknown type {number}. If the file is whole, upgrade the gguf package, "
                "or use a file of another type, such as Q4_K_M."
            )
        kind = types[number]
        if 0 in shape or shape[-1] % kind.values:
            raise damaged(self.path, f"{name} is {list(shape)}, which {kind.name} blocks do not fill")
        self.place = f"the entry after {name}"
        return name, shape, kind, start

    def _check_places(self, tensors: list[TensorInfo], alignment: int) -> None:
        """Each tensor must have bytes of its own, so that a small file cannot stand for a large model."""
        in_order = sorted(tensors, key=lambda tensor: tensor.start)
        for tensor in in_order:
            if (end := tensor.start + tensor.bytes) > len(self.content):
                raise damaged(self.path, f"{tensor.name} ends at byte {end:,}, and the file has {len(self.content):,}")
            if tensor.start % alignment:
                raise damaged(self.path, f"{tensor.name} does not start at a multiple of {alignment} bytes")
        for first, second in pairwise(in_order):
            if first.start + first.bytes > second.start:
                raise damaged(self.path, f"{first.name} overlaps {second.name}")
        for first, second in pairwise(in_order):  # as in llama.cpp; a gap shows that a type or a shape is wrong
            if second.start - first.start - first.bytes >= alignment:
                raise damaged(self.path, f"{first.name} does not fill the space before {second.name}")
