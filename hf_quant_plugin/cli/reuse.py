"""Decides whether a result that already exists, in a folder or on the Hub, is the one that a job would make."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .. import atomic
from ..formats import NATIVE
from ..reports import card
from ..reports.record import NAME, Record, hash_file, read_record
from . import companions
from .companions import select_names
from .console import say
from .job import Job

# Added beside a result, one of these would change what loads.
OVERRIDING_FILES = ("model.safetensors", "chat_template.*", "adapter_config.json")
_WEIGHTS_FILES = ("model*.safetensors", "model.onnx*")
_MOST_NAMED = 5


@dataclass(frozen=True)
class Place:
    """The files in a folder, or in one commit on the Hub."""

    name: str
    sizes: Mapping[str, int]  # by relative path
    fetch: Callable[[str], Path]  # returns where a file can be read on this machine
    known_sha256: Mapping[str, str] = field(default_factory=dict)  # the Hub gives these for large files

    @classmethod
    def from_folder(cls, folder: Path, name: str) -> "Place":
        files = [file for file in atomic.list_files(folder) if (folder / file).is_file()]
        return cls(name, {file: (folder / file).stat().st_size for file in files}, folder.joinpath)

    def sha256(self, file: str) -> str | None:
        if file not in self.sizes:
            return None
        return self.known_sha256.get(file) or hash_file(self.fetch(file))

    def read_record(self) -> Record | None:
        return read_record(self.fetch(NAME).parent) if NAME in self.sizes else None


def find_reusable(place: Place, job: Job, overwrite: bool) -> Record | None:
    """Returns the record of the job's result if the place holds all of it, and None if the place may be written.

    Anything else there is an error, unless `overwrite` is set.
    """
    if not place.sizes:
        return None
    try:
        record = place.read_record()
    except ValueError as error:
        if overwrite:
            return None
        raise FileExistsError(f"{place.name}: {error} Or pass --overwrite to replace the result.") from error
    problem = _find_problem(place, record, job) if record else "other files"
    if problem is None:
        return record
    if overwrite:
        return None
    raise FileExistsError(f"{place.name} holds {problem}. Pass --overwrite to replace it.")


def _find_problem(place: Place, record: Record, job: Job) -> str | None:
    """Says what is wrong with an earlier result. The cheap checks come first, since the others read every file."""
    if changed := _find_changed_settings(record, job):
        return f"a result with another {_join(changed)}"
    if lost := [name for name in (*record.files, card.NAME) if name not in place.sizes]:
        return f"a result that has lost files ({_join(lost)})"
    if added := select_names(place.sizes.keys() - record.files, OVERRIDING_FILES):
        return f"a result that has gained files ({_join(added)})"
    if record.inputs is None or record.sha256 is None:
        return _find_problem_without_checksums(place, record, job)
    if changed := _find_differences(record.inputs, job.describe_inputs()):
        return f"a result made from another {_join(changed)}"
    if damaged := [name for name in record.files if place.sha256(name) != record.sha256.get(name)]:
        return f"a result with damaged or edited files ({_join(damaged)})"
    return None


def _find_changed_settings(record: Record, job: Job) -> list[str]:
    changed = _find_differences(record.request, json.loads(json.dumps(job.describe_request())))
    if job.source.commit is None and record.inputs is not None:
        # A folder's revision stands for its files' sizes and times. Their checksums are compared instead.
        return [key for key in changed if key != "revision"]
    return changed


def _find_problem_without_checksums(place: Place, record: Record, job: Job) -> str | None:
    """The first release kept no checksums. But it kept the weights' size, and copied companions byte for byte."""
    weights = select_names(record.files, _WEIGHTS_FILES)
    if sum(place.sizes[name] for name in weights) != record.bytes:
        return f"a result with damaged or edited files ({_join(weights)})"
    expected = job.hash_companions()
    # Only a native result has no tokenizer files but the copies. An export writes some of its own.
    copied = select_names(record.files, companions.TOKENIZER) if job.format == NATIVE else []
    if changed := [name for name in sorted({*expected, *copied}) if place.sha256(name) != expected.get(name)]:
        return f"a result made from another {_join(changed)}"
    say(f"{place.name} has no checksums, so its weights were checked by size alone. Delete it to make it again.")
    return None


def _find_differences(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return [key for key in {**now, **before} if before.get(key) != now.get(key)]


def _join(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
