"""Reads one data file, compressed or not. Its name says which format it has."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

from .delimited import parse_delimited

MAX_BYTES = 1_000_000_000  # once decompressed, for a file or for all the files of a folder
# Parquet is always compressed. So that a file of `MAX_BYTES` on disk is read, its rows may take this many times more.
_PARQUET_EXPANSION = 4
_CHUNK_BYTES = 1 << 20
_PARQUET_BATCH_ROWS = 64
# A Parquet row counts as at least this much, as empty rows take no room until they become Python objects.
_LEAST_ROW_BYTES = 64

TEXT_SUFFIXES = (".txt", ".md", ".rst")
RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
# A file with any other suffix, such as source code, is plain text unless it is one of these.
_UNREADABLE_SUFFIXES = (
    *(".doc", ".docx", ".odt", ".pdf", ".rtf", ".ods", ".xls", ".xlsx"),
    *(".7z", ".rar", ".tar", ".tgz", ".zip"),
    *(".arrow", ".bin", ".feather", ".npy", ".pkl", ".pt", ".safetensors"),
)


def _import_pyarrow(suffix: str) -> ModuleType:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ImportError(f"Reading a {suffix} file needs pyarrow: pip install pyarrow") from error
    return pyarrow


def _open_zstd(file: BinaryIO) -> io.BufferedIOBase:
    return _import_pyarrow(".zst").CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[str, Callable[[BinaryIO], io.BufferedIOBase]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}
KNOWN_SUFFIXES = (*TEXT_SUFFIXES, *RECORD_SUFFIXES, *_UNREADABLE_SUFFIXES, *_DECOMPRESSORS)


def format_suffix(path: Path) -> str:
    """Returns the suffix that names the format, in lower case: `.jsonl` for `a.JSONL.gz`."""
    if path.suffix.lower() in _DECOMPRESSORS:
        path = path.with_suffix("")
    return path.suffix.lower()


class SizeLimit:
    """Counts the bytes that one source has given, and raises once they pass the limit."""

    def __init__(self) -> None:
        self.remaining = MAX_BYTES

    def spend(self, size: int, path: Path) -> None:
        self.remaining -= size
        if self.remaining < 0:
            raise ValueError(
                f"{path} takes the data over the limit of {MAX_BYTES / 1e9:g} GB once decompressed, or "
                f"{_PARQUET_EXPANSION * MAX_BYTES / 1e9:g} GB of Parquet rows. Pass a part of it, or a Dataset."
            )


def read_file(path: Path, limit: SizeLimit) -> object:
    """Returns a list of the file's records, or the one value of a JSON file. Plain text is one record."""
    suffix = format_suffix(path)
    if suffix in _UNREADABLE_SUFFIXES:
        raise ValueError(
            f"{path} is not a kind of file that is read as data. Unpack it, or save it as plain text or as one of "
            f"{', '.join(RECORD_SUFFIXES)}."
        )
    if suffix == ".parquet":
        return _read_parquet(path, limit)
    text = _decode(_read_bytes(path, limit), path)
    if suffix not in RECORD_SUFFIXES:
        return [text]
    if suffix in (".csv", ".tsv"):
        return parse_delimited(text, path, is_tsv=suffix == ".tsv")
    if suffix == ".json":
        return _parse_json(text, path)
    return _parse_json_lines(text, path)


def _read_bytes(path: Path, limit: SizeLimit) -> io.BytesIO:
    decompress = _DECOMPRESSORS.get(path.suffix.lower())
    if decompress is None:
        limit.spend(path.stat().st_size, path)
        return io.BytesIO(path.read_bytes())
    data = io.BytesIO()
    with open(path, "rb") as file:
        try:
            with decompress(file) as stream:
                while chunk := stream.read(_CHUNK_BYTES):
                    limit.spend(len(chunk), path)
                    data.write(chunk)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{path} cannot be decompressed ({error}). Is it whole, and rightly named?") from error
    data.seek(0)
    return data


def _decode(data: io.BytesIO, path: Path) -> str:
    try:
        with io.TextIOWrapper(data, encoding="utf-8-sig") as file:
            text = file.read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, so it is not UTF-8 text. Save it as UTF-8, without them.")
    return text


def _parse_json_lines(text: str, path: Path) -> list[object]:
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                records.append(json.loads(line))
            except (ValueError, RecursionError) as error:
                raise ValueError(
                    f"{path}, line {number}, is not JSON ({error}). Each line must be one value. "
                    "A file that is one value on many lines must be named .json."
                ) from error
    return records


def _parse_json(text: str, path: Path) -> object:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and error.msg == "Extra data":
            return _parse_json_lines(text, path)  # `Dataset.to_json` writes lines under this suffix
        raise ValueError(f"{path} is not JSON ({error}).") from error
    return value if isinstance(value, list | dict) else [value]


def _read_parquet(path: Path, limit: SizeLimit) -> list[object]:
    pyarrow = _import_pyarrow(".parquet")
    data = _read_bytes(path, SizeLimit())
    records = []
    try:
        file = pyarrow.parquet.ParquetFile(data)
        # The declared size allows a quick refusal. It leaves out repeated values, so the rows are counted as well.
        declared = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
        SizeLimit().spend(max(declared, _LEAST_ROW_BYTES * file.metadata.num_rows) // _PARQUET_EXPANSION, path)
        for batch in file.iter_batches(_PARQUET_BATCH_ROWS):
            limit.spend(batch.nbytes // _PARQUET_EXPANSION, path)
            records += batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a readable Parquet file ({error}).") from error
    return records
