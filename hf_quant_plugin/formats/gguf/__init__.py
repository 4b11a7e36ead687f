"""llama.cpp's GGUF files. integration/gguf/ opens them, and exports/gguf/ writes them. This file imports no torch."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ...methods.ggml_types import GGML_TYPES, type_for_bits
from ...tensor.scheme import AFFINE, UNIFORM
from ..contents import LayerKind
from ..interface import Container, Exporter, Format, StoredMatrix
from .header import Header, read_header

if TYPE_CHECKING:
    from ...tensor.weight import QuantWeight


def find_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.gguf"))


def list_matrices(header: Header) -> Iterator[StoredMatrix]:
    """Lists the matrices under their names in the file."""
    for tensor in header.tensors.values():
        name, kind = tensor.name.removesuffix(".weight"), tensor.type
        if sum(length > 1 for length in tensor.shape) < 2:
            continue
        if kind.is_float:
            yield StoredMatrix(name, tensor.shape, tensor.bytes)
        else:
            bits = min(kind.scheme.bits, 8 * kind.bytes // kind.values)  # some types take more bits in memory
            yield StoredMatrix(name, tensor.shape, tensor.bytes, bits, kind.values, kind.name)


def _check_layer(weight: QuantWeight, kind: LayerKind) -> None:
    from .encoders import type_of  # which imports torch

    type_of(weight)


FORMAT = Format(
    "gguf",
    container=Container(
        find_files=find_files, list_matrices=lambda folder: list_matrices(read_header(find_files(folder)[0]))
    ),
    exporter=Exporter(
        codebooks=(*GGML_TYPES, "mxfp4", UNIFORM, AFFINE),
        check_layer=_check_layer,
        default_codebook=partial(type_for_bits, "bits"),
        writer="gguf",
        holds_tokenizer=True,
        checks_itself=True,
    ),
)
