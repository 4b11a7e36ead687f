"""Tells paths from texts, and lists the data files of a folder."""

import os
import re
from pathlib import Path
from typing import TypeGuard

from ..log import warn_once
from .files import KNOWN_SUFFIXES, RECORD_SUFFIXES, TEXT_SUFFIXES, format_suffix

_LONGEST_PATH = 4096
_ROOTED = re.compile(r"(~|\.\.?|[A-Za-z]:)[\\/]|[\\/][\w.-]+[\\/]")
# With no spaces: a short bare name, or anything that has a slash or a suffix.
_ONE_WORD_PATH = re.compile(r"[\w-]{1,32}|\S*[\\/]\S*|\S*\w\.[A-Za-z]\w{0,9}", re.ASCII)
# The files that describe a data set, and hold none of it.
_METADATA = re.compile(r"(readme|license)(\.\w+)?|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE)
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}


def looks_like_path(text: str) -> bool:
    """Whether a string names a file or folder, or was probably meant to. Such a string is never used as text."""
    text = text.strip()
    if not text or len(text) > _LONGEST_PATH or "\n" in text:
        return False
    path = os.path.expanduser(text)
    if os.path.exists(path) or _ROOTED.match(text) or text.lower().endswith(KNOWN_SUFFIXES):
        return True
    folder = os.path.dirname(path)
    return bool(text.isascii() and _ONE_WORD_PATH.fullmatch(text)) or (len(folder) > 1 and os.path.isdir(folder))


def is_list_of_paths(data: object) -> TypeGuard[list[str | os.PathLike[str]]]:
    """Whether `data` lists files. One text of a list may well be a single word, so only clear names count."""
    if not isinstance(data, list | tuple) or not data or not all(isinstance(each, str | os.PathLike) for each in data):
        return False
    return any(isinstance(each, os.PathLike) for each in data) or all(map(_is_clear_path, data))


def _is_clear_path(text: str) -> bool:
    if len(text) > _LONGEST_PATH or "://" in text:
        return False
    is_spelt_as_path = _ROOTED.match(text) or text.lower().endswith(KNOWN_SUFFIXES)
    return os.path.exists(os.path.expanduser(text)) or bool(is_spelt_as_path and len(text.split()) == 1)


def list_data_files(path: Path, split: str) -> list[Path]:
    """Returns `path` if it is a file, or else the data files under it, in the order of their names.

    Where their names divide them into splits, such as `train.jsonl` and `test/0.parquet`, only `split` is returned.
    """
    if not path.is_dir():
        return [path]
    names = sorted((file.relative_to(path) for file in path.rglob("*") if file.is_file()), key=Path.as_posix)
    names = [name for name in names if not is_hidden(name) and not _METADATA.fullmatch(name.name)]
    readable = [name for name in names if format_suffix(name) in (*TEXT_SUFFIXES, *RECORD_SUFFIXES)]
    if not readable:
        suffixes = ", ".join((*TEXT_SUFFIXES, *RECORD_SUFFIXES))
        raise ValueError(f"The folder {path} holds no data file. These kinds are read from a folder: {suffixes}.")
    if others := sorted(set(names) - set(readable)):
        warn_once(f"{len(others):,} files of {path} are of other kinds and are left out, such as {others[0]}.")
    return [path / name for name in select_split(readable, split, path)]


def is_hidden(name: Path) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in name.parts)


def _split_of(name: Path) -> str | None:
    words = re.split(r"[^a-z]+", name.as_posix().lower())
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)


def select_split(names: list[Path], split: str, folder: Path) -> list[Path]:
    splits = {name: _split_of(name) for name in names}
    found = {each for each in splits.values() if each}
    # A few documents may have such a word in their names by chance.
    has_splits = len(found) > 1 and ("train" in found or all(splits.values()))
    if not has_splits:
        return names
    if split not in found:
        raise ValueError(f"The folder {folder} has the splits {sorted(found)}, and no {split!r}. Pass a file of it.")
    return [name for name in names if splits[name] == split]
