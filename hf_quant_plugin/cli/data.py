"""Turns the value of `--calibration` or `--text` into data: a file, or a data set as `NAME[:CONFIG[:SPLIT]]`."""

import hashlib
import json
import re
import sys
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ..data.files import read_records
from ..data.samples import STREAM_FACTOR, text_column

_TEXT_RECORDS = 5_000
_FILE_NAME = re.compile(r"^[./~\\]|^\w:[\\/]|/.*/|\.(txt|jsonl?|[ct]sv|parquet|md|gz)$", re.IGNORECASE)


@dataclass(frozen=True)
class Data:
    value: Any  # for the Python API
    label: str  # for the card: never a path on this machine
    digest: str | None = None


def calibration(given: str, samples: int) -> Data:
    if given == "self":
        return Data(given, given)
    if (path := Path(given).expanduser()).is_file():
        read_records(path)  # so that a fault shows before the model is downloaded
        return file(path)
    rows = _rows(given, "train", STREAM_FACTOR * samples)
    return Data(rows, _label(given), digest(rows))


def text(given: str | None) -> Data:
    if given is None:  # the one long English text that is on every machine
        from pydoc_data.topics import topics

        label = "the Python {}.{} language reference".format(*sys.version_info)
        return Data("\n".join(topics.values()), label)
    if (path := Path(given).expanduser()).is_file():
        if path.suffix.lower() not in (".jsonl", ".csv", ".parquet"):
            return file(path)
        rows = list(read_records(path)[:_TEXT_RECORDS])
    else:
        rows = _rows(given, "test", _TEXT_RECORDS)
    joined = "\n\n".join(filter(None, (_text_of(row, given) for row in rows)))
    return Data(joined, _label(given), digest(joined))


def file(path: Path) -> Data:
    total = hashlib.sha256()
    with open(path, "rb") as opened:
        while chunk := opened.read(1 << 20):
            total.update(chunk)
    return Data(path, path.name, total.hexdigest()[:16])


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=lambda each: type(each).__name__).encode()).hexdigest()[:16]


def _label(given: str) -> str:
    return Path(given).name if Path(given.partition(":")[0]).expanduser().exists() else given


def _text_of(row: Any, given: str) -> str | None:
    value = text_column(row, given) if isinstance(row, dict) else row
    if value is not None and not isinstance(value, str):
        raise ValueError(f"{given} holds {value!r:.60}. Measuring needs plain text, in a column called 'text'.")
    return value


def _rows(given: str, usual_split: str, count: int) -> list[Any]:
    """The first rows. They are streamed, as a data set may be far larger than the disk."""
    name, config, split = [*given.split(":", 2), "", ""][:3]
    if _FILE_NAME.search(name) and not Path(name).is_dir():
        raise FileNotFoundError(f"There is no file {given}.")
    try:
        from datasets import load_dataset
    except ImportError as error:
        raise ImportError(
            f"There is no file {given}, and reading it as a data set needs datasets: pip install datasets"
        ) from error
    try:
        splits = load_dataset(name, config or None, streaming=True)
    except (OSError, ValueError) as error:
        raise ValueError(f"{given} is not a file, or a data set as NAME[:CONFIG[:SPLIT]]. {error}") from error
    split = split or (next(iter(splits)) if len(splits) == 1 else usual_split)
    if split not in splits:
        raise ValueError(f"{name} has no split {split!r}. Write {name}:{config}:SPLIT, with one of {list(splits)}.")
    return list(islice(splits[split], count))
