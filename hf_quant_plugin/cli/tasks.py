"""Runs a batch: checks every task, and then makes and uploads each result. A failure stops only its own task."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from .. import atomic
from ..reports.layer_table import format_megabytes
from ..reports.record import Record
from . import checkpoint
from .console import Output, explain, say
from .disk_space import DiskBudget
from .hub import Repository
from .job import Job, QuantizeJob
from .reuse import Place, find_reusable
from .staging import Stage


@dataclass(frozen=True)
class Forecast:
    """What a dry run expects of a result."""

    bytes: int
    original_bytes: int
    seconds: float


@dataclass
class Task:
    """One result, and how far it has got."""

    model: str
    folder: Path
    branch: str
    make_job: Callable[[Stage], Job]  # this may fetch the model's config, so it can fail
    job: Job = field(init=False, repr=False)
    status: Literal["skipped", "planned", "done", "failed"] = "skipped"
    record: Record | None = None  # set once the result exists
    url: str | None = None  # set once the result is on the Hub
    forecast: Forecast | None = None
    error: str | None = None


def run_tasks(
    tasks: Sequence[Task], inputs: Sequence[Path], hub: Repository | None, overwrite: bool, dry_run: bool
) -> Output:
    """`inputs` are the paths that the flags name to be read. No task may delete them, or another task's model."""
    for task in tasks:
        with _catching_failure(task):
            _open(task, dry_run)
            inputs = [*inputs, *task.job.list_source_paths()]
    budget = DiskBudget()
    for task in tasks:
        if task.status != "failed":
            with _catching_failure(task):
                _prepare(task, inputs, hub, overwrite, budget)
    ready = [task for task in tasks if task.status != "failed"]
    if hub and not dry_run and not all(task.url for task in ready):
        hub.create()
    for task in ready:
        with _catching_failure(task):
            if dry_run:
                _forecast(task, hub)
            else:
                _finish(task, hub, overwrite)
        gc.collect()
    return Output(
        data=[_format_json(task) for task in tasks],
        text="\n".join(map(_format_line, tasks)),
        failed=any(task.status == "failed" for task in tasks),
    )


@contextmanager
def _catching_failure(task: Task) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        task.status, task.error = "failed", explain(error)
        say(f"Error, for {task.folder}: {task.error}")


def _open(task: Task, dry_run: bool) -> None:
    """Checks the task's two ends: the folder to write, and the model to read."""
    stage = Stage(task.folder.expanduser().resolve())
    if not dry_run:
        stage.recover()
    stage.check()
    task.job = task.make_job(stage)
    if task.job.source.folder.resolve().is_relative_to(stage.target):
        raise ValueError(f"{task.folder} holds the model that is to be read. Name another folder.")
    checkpoint.config(task.job.source.folder)  # refuses a folder that holds no model


def _prepare(task: Task, inputs: Sequence[Path], hub: Repository | None, overwrite: bool, budget: DiskBudget) -> None:
    """Finds what is already done, and makes every check that loads no weights."""
    job = task.job
    task.record = _find_local(task, overwrite)
    if hub and (published := hub.find_result(task.branch, partial(find_reusable, job=job, overwrite=overwrite))):
        task.url = hub.url(task.branch)
        if atomic.is_vacant(job.stage.target):
            task.record = published
    if task.record is None:
        job.check()
        job.stage.check_spares(inputs)
        budget.reserve(job)


def _find_local(task: Task, overwrite: bool) -> Record | None:
    return find_reusable(Place.from_folder(task.job.stage.target, str(task.folder)), task.job, overwrite)


def _forecast(task: Task, hub: Repository | None) -> None:
    job = task.job
    if task.record is None and isinstance(job, QuantizeJob):
        task.forecast = Forecast(job.estimate_bytes(), job.original_bytes(), round(job.estimate_seconds(), 1))
    if task.record is None or (hub and not task.url):
        task.status = "planned"


def _finish(task: Task, hub: Repository | None, overwrite: bool) -> None:
    job = task.job
    if task.record and (hub is None or task.url):
        # A run that was killed just as it ended has left its progress behind.
        job.stage.recover(finished_work=job.work_dir if isinstance(job, QuantizeJob) else None)
        return
    with job.stage.locked():
        # Another run may have written the folder since it was checked.
        job.stage.check()
        was_finished, task.record = task.record is not None, None
        task.record = _find_local(task, overwrite)
        if task.record is None:
            if was_finished:
                raise FileExistsError(f"{task.folder} changed while this run waited for it. Run the command again.")
            task.record = job.run()
            task.status = "done"
        if hub and not task.url:
            say(f"Uploading to {hub.url(task.branch)}")
            check = partial(find_reusable, job=job, overwrite=overwrite)
            hub.upload(job.stage.target, task.branch, task.record, check)
            task.url = hub.url(task.branch)
            task.status = "done"


def _format_json(task: Task) -> dict[str, object]:
    facts: dict[str, object] = {"model": task.model, "folder": str(task.folder), "status": task.status}
    if task.error is not None:
        facts["error"] = task.error
    if task.forecast:
        facts |= asdict(task.forecast)
    if task.record:
        recorded = asdict(task.record)
        facts |= {key: recorded[key] for key in ("bytes", "original_bytes", "bits_per_weight", "evaluation")}
    if task.url:
        facts["url"] = task.url
    return facts


def _format_line(task: Task) -> str:
    parts = ["skipped, as it is finished" if task.status == "skipped" else task.status]
    if sizes := task.record or task.forecast:
        parts.append(" -> ".join(format_megabytes(size) for size in (sizes.original_bytes, sizes.bytes) if size))
    if task.forecast:
        parts.append(f"roughly {_format_duration(task.forecast.seconds)} here, beside any download or upload")
    if task.record and task.record.evaluation:
        parts.append(str(task.record.evaluation))
    if task.url:
        parts.append(task.url)
    return f"{task.folder}: {'; '.join(parts)}"


def _format_duration(seconds: float) -> str:
    if seconds > 90 * 60:
        return f"{seconds / 3600:.0f} h"
    if seconds > 90:
        return f"{seconds / 60:.0f} min"
    return f"{max(1, seconds):.0f} s"
