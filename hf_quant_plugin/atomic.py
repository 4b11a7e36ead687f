"""Writes files and folders so that a reader finds all of the result or none of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


def nearest_existing(path: Path) -> Path:
    """Returns `path` if it exists, or else its closest parent that does."""
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def flush(path: Path) -> None:
    """Forces a file, or every file under a folder, onto the disk.

    A full disk may only show here. Without this, a crash could keep a later rename but lose the data.
    """
    for each in (path, *path.rglob("*")):
        if each.is_file():
            with open(each, "r+b") as file:
                os.fsync(file.fileno())


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write to. The file there becomes `path` if the block does not raise."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    """Writes a file that is either whole or as it was before."""
    with replacing_file(path) as partial:
        partial.write_bytes(data)


@contextmanager
def creating_folder(path: Path) -> Iterator[Path]:
    """Yields a hidden folder to write to. Its files reach `path`, a new or empty folder, if the block ends well."""
    # An existing folder may be a mount point or the working directory, so it is filled and not replaced.
    with TemporaryDirectory(prefix=".export-", dir=nearest_existing(path)) as scratch:
        (folder := Path(scratch, "model")).mkdir()
        yield folder
        flush(folder)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            folder.rename(path)
            return
        if any(entry.name != Path(scratch).name for entry in path.iterdir()):
            raise FileExistsError(f"{path} gained files during the export. Export to another path.")
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name == "config.json"):
            entry.rename(path / entry.name)
