"""Finds the GGUF file that the user named, and lists its matrices from its header. It imports no torch."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..formats.gguf.header import Header, TensorInfo
from ..reports.layer_table import LayerReport, Report
from .checkpoint import DENSE, in_natural_order

FORMAT = "gguf"


class HubFile(NamedTuple):
    repository: str
    file: str  # its path in the repository


def is_named(name: str) -> bool:
    return name.lower().endswith(".gguf") and not Path(name).expanduser().is_dir()


def split_hub_name(name: str) -> HubFile | None:
    """Reads `owner/repository/file.gguf`. Returns None for a file on this machine, and raises if it can be neither."""
    if (path := Path(name).expanduser()).exists():
        return None
    parts = name.split("/", 2)
    if len(parts) < 3 or path.parent.is_dir() or not all(part[:1].isalnum() for part in parts):
        raise FileNotFoundError(f"There is no file {name}. Name one on the Hub as owner/repository/file.gguf.")
    return HubFile("/".join(parts[:2]), parts[2])


def find_downloaded(name: str) -> Path:
    """Returns the file that `name` stands for, without fetching it."""
    if (on_hub := split_hub_name(name)) is None:
        return Path(name).expanduser()
    from huggingface_hub import try_to_load_from_cache  # slower to import than all the rest

    with suppress(ValueError):  # not the form of a name on the Hub
        if isinstance(path := try_to_load_from_cache(*on_hub), str):
            return Path(path)
    raise FileNotFoundError(f"There is no file {name}. For one on the Hub, first run: hf download {' '.join(on_hub)}")


def stored_format(header: Header) -> str:
    """A file that holds only floats counts as a dense model."""
    return FORMAT if header.main_type else DENSE


def read_options(header: Header) -> dict[str, object]:
    """Returns the file's quantized types, from the one that takes the most bytes."""
    names = [kind.name for kind, _ in header.bytes_by_type().most_common() if not kind.is_float]
    return {"types": " ".join(names)} if names else {}


def read(header: Header) -> Report:
    """Lists the matrices under their names in the file."""
    size = sum(path.stat().st_size for path in header.paths)
    return Report(in_natural_order(_list_matrices(header)), FORMAT, size)


def _list_matrices(header: Header) -> Iterator[LayerReport]:
    for tensor in header.tensors.values():
        if sum(length > 1 for length in tensor.shape) > 1:
            yield _describe(tensor)


def _describe(tensor: TensorInfo) -> LayerReport:
    name, kind = tensor.name.removesuffix(".weight"), tensor.type
    if kind.is_float:
        return LayerReport(name, tensor.shape, tensor.bytes)
    bits = min(kind.scheme.bits, 8 * kind.bytes // kind.values)  # some types take more bits in memory
    return LayerReport(name, tensor.shape, tensor.bytes, bits, kind.values, codebook=kind.name)
