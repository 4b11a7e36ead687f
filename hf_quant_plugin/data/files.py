"""Reads a calibration file into records: texts, or rows by column name."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 1_000_000_000


def read_records(path: Path) -> Sequence[Any]:
    readers = {".txt": _txt, ".jsonl": _jsonl, ".csv": _csv, ".parquet": _parquet}
    if not path.is_file():
        raise FileNotFoundError(
            f"calibration is {str(path)!r:.80}, which is neither a file nor 'self'. Pass texts as a list."
        )
    if path.suffix.lower() not in readers:
        raise ValueError(f"{path} is not a kind of file that calibration reads: {', '.join(readers)}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES / 1e9:g} GB. Pass a part of it, or a Dataset.")
    try:
        return readers[path.suffix.lower()](path)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def _text(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def _txt(path: Path) -> list[str]:
    return [_text(path)]


def _jsonl(path: Path) -> list[Any]:
    records = []
    for number, line in enumerate(_text(path).split("\n"), 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}, is not JSON ({error}). Each line must be one value.") from error
    return records


def _csv(path: Path) -> list[dict[str, str]]:
    text = _text(path).lstrip("\n")
    separator = max(",;\t|", key=text.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=True)
    limit = csv.field_size_limit(MAX_FILE_BYTES)
    try:
        rows = [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}, is not CSV ({error}). Check its quotes.") from error
    finally:
        csv.field_size_limit(limit)
    header = rows[0][1] if rows else []
    if len(header) == 1 and len(header[0].split()) > 2:
        raise ValueError(f"{path} starts with {header[0]!r:.60}, which is not a header. Its first line must be: text")
    for number, row in rows[1:]:
        if any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(
                f"{path}, line {number}, has {len(row)} fields, and the header {header!r:.80} has {len(header)}. "
                f"The first line must name the columns, and text that holds {separator!r} must be quoted."
            )
    return [dict(zip(header, row + [""] * len(header), strict=False)) for _, row in rows[1:]]


def _parquet(path: Path) -> Sequence[dict[str, Any]]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise ImportError("Reading a .parquet file needs pyarrow: pip install pyarrow") from error
    try:
        return parquet.read_table(path).to_pylist()
    except ArrowException as error:
        raise ValueError(f"{path} is not a readable Parquet file ({error}).") from error
