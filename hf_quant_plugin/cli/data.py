"""Resolves the value of `--calibration`, `--eval-text` or `--text`: a path, or a data set as `NAME[:CONFIG[:SPLIT]]`.

What the records hold is left to the package's one reader, so a flag means what the same argument does in Python.
"""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ..data import files
from ..data.media import find_media
from ..data.paths import list_data_files
from ..data.reader import read_data
from ..data.samples import STREAM_FACTOR
from ..data.sequence import MAX_RECORDS

# What cannot be the name of a data set on the Hub: a rooted path, or one with several slashes.
_PATH_ONLY = re.compile(r"^[./~\\]|/.*/")
_DRIVE = re.compile(r"\w:[\\/]")
_DIGEST_LENGTH = 16


@dataclass(frozen=True)
class Data:
    value: object  # what the Python API is given
    label: str  # for the card, so never a path on this machine
    digest: str | None = None  # of the contents


def calibration(given: str, samples: int) -> Data:
    """Resolves `--calibration`, for a run that wants `samples` samples."""
    if given == "self":
        return Data(given, given)
    return _resolve(given, "train", STREAM_FACTOR * samples)


def text(given: str | None) -> Data:
    """Resolves the text to measure on. The default is the one long English text that is on every machine."""
    if given is not None:
        return _resolve(given, "test", MAX_RECORDS)
    from pydoc_data.topics import topics

    return Data("\n".join(topics.values()), "the Python {}.{} language reference".format(*sys.version_info))


def file(path: Path) -> Data:
    """Describes a file that is not read as data, such as AWQ results."""
    return Data(path, path.name, _digest_files([path]))


def digest(value: object) -> str:
    """Returns a short hash of a value that is mostly JSON. Anything else in it counts by its type alone."""
    encoded = json.dumps(value, default=lambda each: type(each).__name__).encode()
    return hashlib.sha256(encoded).hexdigest()[:_DIGEST_LENGTH]


def _resolve(given: str, split: str, stream_limit: int) -> Data:
    path = Path(os.path.expanduser(given))
    if os.path.isfile(path) or (given and os.path.isdir(path) and not _needs_datasets(path, split)):
        if paths := find_media(path, split):
            paths += _list_any_data_files(path, split)  # the model decides which of the two kinds is read
        else:  # it is read now, so that a fault shows before the model is downloaded
            paths = read_data(path, given, split, stream_limit).paths
        return Data(path, Path(os.path.abspath(path)).name, _digest_files(paths))
    rows = _stream_rows(given, split, stream_limit)
    is_local = os.path.exists(os.path.expanduser(given.partition(":")[0]))
    return Data(rows, Path(given).name if is_local else given, digest(rows))


def _needs_datasets(folder: Path, split: str) -> bool:
    """Whether a folder is a data set that only `datasets` reads: by its card, in Arrow files, or as a stream."""
    card = folder / "README.md"
    if card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE):
        return True
    if any(folder.rglob("*.arrow")):
        return True
    return sum(each.stat().st_size for each in _list_any_data_files(folder, split)) > files.MAX_BYTES


def _list_any_data_files(path: Path, split: str) -> list[Path]:
    """A folder of images or sound may have none. Reading any other folder raises the error that this drops."""
    try:
        return list_data_files(path, split)
    except ValueError:
        return []


def _digest_files(paths: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as opened:
            while chunk := opened.read(1 << 20):
                total.update(chunk)
    return total.hexdigest()[:_DIGEST_LENGTH]


def _stream_rows(given: str, usual_split: str, count: int) -> list[object]:
    """Returns the first rows of a data set. They are streamed, as it may be far larger than the disk."""
    name, config, split = [*given.split(":", 2), "", ""][:3]
    is_path = _PATH_ONLY.search(name) or _DRIVE.match(given) or name.lower().endswith(files.KNOWN_SUFFIXES)
    if not name or (is_path and not os.path.isdir(os.path.expanduser(name))):
        raise FileNotFoundError(f"There is no file {given}.")
    try:
        from datasets import load_dataset
    except ImportError as error:
        raise ImportError(
            f"There is no file {given}, and reading it as a data set needs datasets: pip install datasets"
        ) from error
    try:
        splits = load_dataset(os.path.expanduser(name), config or None, streaming=True)
    except (OSError, ValueError) as error:
        raise ValueError(f"{given} is not a file, or a data set as NAME[:CONFIG[:SPLIT]]. {error}") from error
    split = split or (next(iter(splits)) if len(splits) == 1 else usual_split)
    if split not in splits:
        raise ValueError(f"{name} has no split {split!r}. Write {name}:{config}:SPLIT, with one of {list(splits)}.")
    return list(islice(splits[split], count))
