"""The hidden folder beside a result, where the result is built and calibration keeps its progress."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from .. import atomic
from ..reports import record


class BusyError(FileExistsError):
    """Another run holds the lock on a result."""


@dataclass(frozen=True)
class Stage:
    target: Path  # the result's folder, as a resolved path

    @property
    def _root(self) -> Path:
        return self.target.with_name(f".{self.target.name}.partial")

    def work_dir(self, key: str) -> Path:
        """Returns a folder for progress, which outlives a failure but not a success."""
        return self._root / f"work-{key}"

    def check(self) -> None:
        """Refuses a target that holds anything but an earlier result, or that cannot be written."""
        target = self.target
        if not atomic.is_vacant(target) and not (target / record.NAME).exists():
            raise FileExistsError(f"{target} exists, and hf-quant did not write it. Name a new or empty folder.")
        if Path.cwd().is_relative_to(target) or os.path.ismount(target):
            raise ValueError(f"{target} is in use as the current folder or a mount point. Name a folder inside it.")
        parent = atomic.nearest_existing(target.parent)
        if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
            raise PermissionError(f"{parent} is not a folder that you can write to.")

    def check_spares(self, inputs: Iterable[Path]) -> None:
        """Refuses to go on if writing the result would delete one of these paths, or a link on the way to it."""
        for path in inputs:
            spellings = [path.resolve()]
            for each in (absolute := Path(os.path.abspath(path)), *absolute.parents):
                spellings.append(each.parent.resolve() / each.name)
            for folder in (self.target, self._root):
                if any(spelling.is_relative_to(folder) for spelling in spellings):
                    raise ValueError(
                        f"{path} is to be read, but writing the result would delete it, as it is inside {folder}. "
                        "Move it out, or name another folder."
                    )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs away from the result. It clears up first, after a run that was killed, and afterwards."""
        with ExitStack() as stack:
            try:
                stack.enter_context(atomic.locked(self._root, wait=False))
            except Timeout as error:
                raise BusyError(f"Another hf-quant is writing {self.target}. Wait for it to end.") from error
            stack.callback(self._clear_up)
            self._clear_up()
            yield

    def recover(self, finished_work: Path | None = None) -> None:
        """Clears up after a killed run, unless one is running. `finished_work` is progress that is no longer needed."""
        if not self._root.exists() and not (self.target / atomic.SCRATCH).exists():
            return
        with suppress(BusyError), self.locked():
            if finished_work and finished_work.parent == self._root:
                shutil.rmtree(finished_work, ignore_errors=True)

    def claim_work_dir(self, work_dir: Path, inputs_digest: str) -> None:
        """Discards the progress in a folder from `work_dir`, if it was made from other files. The lock must be held."""
        note = work_dir.with_suffix(".inputs")
        if note.exists() and note.read_text() != inputs_digest and work_dir.exists():
            shutil.rmtree(work_dir)
        atomic.write_bytes(note, inputs_digest.encode())

    @contextmanager
    def building(self) -> Iterator[Path]:
        """Yields a path to make the result at, which then takes the target's place. The lock must be held."""

        def list_earlier_result() -> list[str]:
            self.check()
            return atomic.list_files(self.target)

        draft = self._root / "new"
        yield draft
        atomic.publish(draft, self.target, list_earlier_result)
        for work_dir in filter(Path.is_dir, list(self._root.glob("work-*"))):
            shutil.rmtree(work_dir)

    def _clear_up(self) -> None:
        """Removes all but the lock and calibration's progress."""
        old = self._root / "old"  # the first release moved a result here as it replaced it
        if old.exists() and not self.target.exists():
            old.rename(self.target)
        atomic.recover(self.target)
        for folder in filter(Path.is_dir, list(self._root.iterdir())):
            if not folder.name.startswith("work-") or not any(folder.iterdir()):
                shutil.rmtree(folder)
        for note in list(self._root.glob("work-*.inputs")):
            if not note.with_suffix("").exists():
                note.unlink()
