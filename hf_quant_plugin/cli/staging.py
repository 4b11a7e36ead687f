"""Builds a result in a hidden folder beside its place, so that the place holds all of it or none."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from .. import atomic
from ..reports import record


@dataclass(frozen=True)
class Stage:
    """`target` is a resolved path."""

    target: Path

    @property
    def _root(self) -> Path:
        return self.target.with_name(f".{self.target.name}.partial")

    def work_dir(self, key: str) -> Path:
        """For progress, which outlives a failure but not a success."""
        return self._root / f"work-{key}"

    def check(self) -> None:
        """Refuses a place that holds anything but an earlier result, or that cannot be written."""
        target, parent = self.target, atomic.nearest_existing(self.target.parent)
        if target.is_file() or (target.is_dir() and any(target.iterdir()) and not (target / record.NAME).exists()):
            raise FileExistsError(f"{target} exists, and hf-quant did not write it. Name a new or empty folder.")
        if Path.cwd().is_relative_to(target) or os.path.ismount(target):
            raise ValueError(f"{target} is in use as the current folder or a mount point. Name a folder inside it.")
        if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
            raise PermissionError(f"{parent} is not a folder that you can write to.")

    @contextmanager
    def building(self) -> Iterator[Path]:
        """Yields a path to make the result at."""
        new, old = self._root / "new", self._root / "old"
        self._root.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self._root / "lock").acquire(timeout=0)
        except Timeout as error:
            raise FileExistsError(f"Another hf-quant is writing {self.target}. Wait for it to end.") from error
        done = False
        try:
            with held:
                try:
                    self._tidy(old)  # after a run that was killed
                    yield new
                    atomic.flush(new)
                    self.check()
                    if self.target.exists():
                        self.target.rename(old)
                    new.rename(self.target)
                    done = True
                finally:
                    self._tidy(old)
        finally:
            if done or not (old.exists() or any(self._root.glob("work-*/*"))):
                shutil.rmtree(self._root, ignore_errors=True)

    def _tidy(self, old: Path) -> None:
        if old.exists() and not self.target.exists():
            old.rename(self.target)
        for folder in self._root.iterdir():  # an export stages its own output beside `new`
            if folder.is_dir() and not folder.name.startswith("work-"):
                shutil.rmtree(folder)
