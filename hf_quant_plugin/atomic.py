"""Writes files and folders so that a reader finds all of a change or none of it, even after a kill.

Every write is made in a hidden draft, flushed, and then published. A file or a new folder is published by one rename.

An existing folder cannot be renamed over: it may be a mount point, someone's working directory, or hold files that
must stay. Its files are switched together through a symbolic link, in `SCRATCH/swap` inside it:

1. `new` holds the draft, `old` holds hard links to the files that will change, and `current` points to `old`.
2. Each file that will change becomes a link to its name under `current`. A reader still finds the old files.
3. One rename points `current` to `new`. A reader now finds the new files.
4. Each link is replaced by the file that it points to, or removed if there is none.

Step 4 is also the recovery, which the next write makes: before step 3 it restores the old files, and after it the new.
"""

import errno
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path, PurePosixPath
from tempfile import mkdtemp

SCRATCH = ".hf_quant.partial"
_LOCK = "lock"
# A model or an adapter does not load without these.
_ENTRY_POINTS = ("config.json", "adapter_config.json")


def nearest_existing(path: Path) -> Path:
    """Returns `path` if it exists, or else its closest parent that does."""
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def list_files(folder: Path) -> list[str]:
    """Returns the relative path of each file and link under a folder, other than those in its `SCRATCH`."""
    names = []
    for parent, folders, files in os.walk(folder):
        if parent == str(folder) and SCRATCH in folders:
            folders.remove(SCRATCH)
        links = [name for name in folders if Path(parent, name).is_symlink()]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in (*files, *links)]
    return sorted(names)


def is_vacant(path: Path) -> bool:
    """Whether `path` is absent, or a folder that holds nothing but what an unfinished write has left."""
    if not path.is_dir():
        return not os.path.lexists(path)
    if (path / SCRATCH).exists():
        return not any((path / name).exists() for name in list_files(path))
    return not any(path.iterdir())


@contextmanager
def locked(scratch: Path, wait: bool = True) -> Iterator[None]:
    """Makes a scratch folder and holds its lock. Afterwards the folder is removed, if it is empty.

    Without `wait`, this raises `filelock.Timeout` if the lock is taken. A killed process holds no lock.
    """
    from filelock import FileLock  # slow to import, and `hf-quant inspect` seldom needs it

    for tries_left in reversed(range(10)):
        try:
            scratch.mkdir(parents=True, exist_ok=True)
            held = FileLock(scratch / _LOCK).acquire(timeout=-1 if wait else 0)
            break
        except (FileNotFoundError, FileExistsError):  # the last holder may remove the folder at any moment
            if not tries_left:
                raise
    try:
        with held:
            try:
                yield
            finally:
                with suppress(OSError):  # Windows keeps an open file, and filelock removes it there
                    (scratch / _LOCK).unlink()
    finally:
        with suppress(OSError):
            scratch.rmdir()


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write to. The file there becomes `path` if the block ends well."""
    with _drafting_in(_scratch_beside(path)) as draft:
        yield draft / path.name
        _flush_files(draft)
        (draft / path.name).replace(path)


def write_bytes(path: Path, data: bytes) -> None:
    """Writes a file that is either whole or as it was before."""
    with replacing_file(path) as partial:
        partial.write_bytes(data)


@contextmanager
def creating_folder(path: Path) -> Iterator[Path]:
    """Yields a hidden folder to write to. Its files reach `path`, a new or empty folder, if the block ends well."""

    def refuse_other_files() -> list[str]:
        if not is_vacant(path):
            raise FileExistsError(f"{path} gained files while it was being written. Write to another path.")
        return []

    path = path.resolve()
    _recover(_scratch_beside(path))
    with drafting(path) if path.exists() else _drafting_in(_scratch_beside(path)) as draft:
        yield draft
        publish(draft, path, refuse_other_files)


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yields an empty, hidden folder inside `folder`, to fill and then `publish`. It is removed afterwards."""
    with _drafting_in(folder / SCRATCH) as draft:
        yield draft


def publish(draft: Path, folder: Path, find_obsolete: Callable[[], Iterable[str]] = tuple) -> None:
    """Moves all the files of `draft` into `folder` at once. Both must be on one file system.

    `find_obsolete` gives the relative paths of files to remove in the same step. It runs while no other writer
    can change the folder, so it may also raise to refuse what it finds there.
    """
    _flush_files(draft)
    if not folder.exists():
        try:
            draft.rename(folder)
            return
        except OSError:
            if not folder.is_dir():  # otherwise another writer has just made it
                raise
    scratch = folder / SCRATCH
    with locked(scratch):
        _settle(scratch)
        try:
            obsolete = [name for name in find_obsolete() if os.path.lexists(folder / name)]
            _swap(draft, folder, sorted({*obsolete, *list_files(draft)}))
        finally:
            _settle(scratch)


def recover(folder: Path) -> None:
    """Clears up after a write into `folder` that was killed."""
    _recover(folder / SCRATCH)


# Drafts.


def _scratch_beside(path: Path) -> Path:
    return path.parent / f".{path.name}.draft.partial"


@contextmanager
def _drafting_in(scratch: Path) -> Iterator[Path]:
    """Each draft has a lock of its own, so that several ranks can write at once and a dead writer's can be told."""
    from filelock import FileLock

    new_parents = list(takewhile(lambda parent: not parent.exists(), scratch.absolute().parents))
    try:
        with ExitStack() as stack:
            with locked(scratch):
                _clear_up(scratch)
                home = Path(mkdtemp(prefix="draft-", dir=scratch))
                stack.enter_context(FileLock(home / _LOCK))
            draft = home / "files"
            draft.mkdir()
            stack.callback(shutil.rmtree, draft, ignore_errors=True)  # first, as the disk may be full
            yield draft
    finally:
        _recover(scratch)
        _remove_empty(new_parents)


def _recover(scratch: Path) -> None:
    if scratch.exists():
        with locked(scratch):
            _clear_up(scratch)


def _clear_up(scratch: Path) -> None:
    """Settles any swap, and removes each draft that no process is writing. The caller holds the lock."""
    from filelock import FileLock, Timeout

    _settle(scratch)
    for home in list(scratch.glob("draft-*")):
        with suppress(Timeout):
            with FileLock(home / _LOCK, timeout=0):
                pass
            shutil.rmtree(home)


def _remove_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _flush_files(folder: Path) -> None:
    """A full disk may only show here. Without this, a power cut could keep a later rename but lose the data."""
    for name in list_files(folder):
        with open(folder / name, "r+b" if os.name == "nt" else "rb") as file:
            os.fsync(file.fileno())


# Switching the files of an existing folder.


def _swap(draft: Path, folder: Path, names: Collection[str]) -> None:
    """Takes steps 1 to 3. `names` are the files to add, replace or remove."""
    for name in names:
        _check_replaceable(folder, name)
    existing = [name for name in names if os.path.lexists(folder / name)]
    swap = folder / SCRATCH / "swap"
    swap.mkdir()
    draft.rename(swap / "new")
    if not _link_old_files(folder, swap, existing):
        _commit_without_links(swap, existing)
        return
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _replace_with_link(folder / name, _link_target(name), swap)
    _replace_with_link(swap / "current", "new", swap)


def _check_replaceable(folder: Path, name: str) -> None:
    """Refuses, while nothing has changed, a file that a rename could not put in its place."""
    path = folder / name
    if path.is_dir() and not path.is_symlink():
        raise IsADirectoryError(f"{path} is a folder, where a file must be written. Move it away.")
    for parent in list(PurePosixPath(name).parents)[:-1]:
        if (folder / parent).is_symlink() or (folder / parent).is_file():
            raise NotADirectoryError(f"{folder / parent} is a link or a file, where a folder must be. Move it away.")


def _link_old_files(folder: Path, swap: Path, names: Iterable[str]) -> bool:
    """Takes step 1. Returns False if the file system has no links."""
    if os.name == "nt":  # where a link to a folder cannot be renamed over another
        return False
    try:
        (swap / "current").symlink_to("old")
        for name in names:
            kept = swap / "old" / name
            kept.parent.mkdir(parents=True, exist_ok=True)
            if (folder / name).is_symlink():  # as in the Hub's cache; a relative link would break if it moved
                kept.symlink_to((folder / name).resolve())
            else:
                os.link(folder / name, kept)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        return False
    return True


def _link_target(name: str) -> str:
    return "../" * name.count("/") + f"{SCRATCH}/swap/current/{name}"


def _replace_with_link(path: Path, target: str, swap: Path) -> None:
    (swap / "link").symlink_to(target)
    (swap / "link").replace(path)


def _settle(scratch: Path) -> None:
    """Takes step 4, if a swap is under way. It can be interrupted and taken again. The caller holds the lock."""
    folder, swap = scratch.parent, scratch / "swap"
    if not swap.exists():
        return
    if (swap / "ready").exists():
        _finish_without_links(folder, swap)
    for name in sorted({*list_files(swap / "old"), *list_files(swap / "new")}):
        path, current = folder / name, swap / "current" / name
        if path.is_symlink() and os.readlink(path) == _link_target(name):
            if os.path.lexists(current):
                current.replace(path)
            else:
                path.unlink()
        _remove_empty(folder / parent for parent in list(PurePosixPath(name).parents)[:-1])
    shutil.rmtree(swap)


def _commit_without_links(swap: Path, existing: Iterable[str]) -> None:
    """Notes the files to remove, as empty files of the same names, and marks the new ones as ready to move."""
    for name in existing:
        marker = swap / "obsolete" / name
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    (swap / "new").rename(swap / "ready")


def _finish_without_links(folder: Path, swap: Path) -> None:
    """Moves the files one at a time. The config goes first and returns last, so that no mix can load."""

    def is_entry_point(name: str) -> bool:
        return PurePosixPath(name).name in _ENTRY_POINTS

    for name in sorted(list_files(swap / "obsolete"), key=is_entry_point, reverse=True):
        (folder / name).unlink(missing_ok=True)
        (swap / "obsolete" / name).unlink()
    for name in sorted(list_files(swap / "ready"), key=is_entry_point):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (swap / "ready" / name).replace(folder / name)
