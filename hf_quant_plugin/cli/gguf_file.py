"""Finds the GGUF file that the user named, and lists its matrices from its header. It imports no torch."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..formats.gguf import find_files, list_matrices
from ..formats.gguf.header import Header
from ..reports.layer_table import Report
from .checkpoint import DENSE, describe_matrix, in_natural_order

FORMAT = "gguf"


class HubFile(NamedTuple):
    repository: str
    file: str  # its path in the repository


def is_named(name: str) -> bool:
    return name.lower().endswith(".gguf") and not Path(name).expanduser().is_dir()


def find_in_result(name: str) -> Path | None:
    """Returns the GGUF file of a folder that an export wrote."""
    folder = Path(name).expanduser()
    files = find_files(folder) if (folder / "Modelfile").is_file() and not (folder / "config.json").exists() else []
    return files[0] if len(files) == 1 else None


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
    size = sum(path.stat().st_size for path in header.paths)
    return Report(in_natural_order(map(describe_matrix, list_matrices(header))), FORMAT, size)
