"""Runs a batch: checks every task, and then makes and uploads each result. A failure stops only its own task."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from .. import atomic
from ..reports.record import Record
from . import checkpoint
from .console import Output, explain, say
from .disk_space import DiskBudget
from .hub import Repository
from .quantize_job import QuantizeJob
from .reuse import Place, find_reusable
from .staging import Stage
from .task import Forecast, Task, summarize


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
    return summarize(tasks)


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
    checkpoint.read_config(task.job.source.folder)  # refuses a folder that holds no model


def _prepare(task: Task, inputs: Sequence[Path], hub: Repository | None, overwrite: bool, budget: DiskBudget) -> None:
    """Finds what is already done, and makes every check that loads no weights."""
    job = task.job
    task.record = _find_local(task, overwrite)
    if hub and (published := hub.find_result(task.branch, partial(find_reusable, job=job, overwrite=overwrite))):
        task.url = hub.url(task.branch)
        if atomic.is_vacant(job.stage.target):
            task.record = published
    if task.record is None:
        job.stage.check_spares(inputs)
        job.check()
        budget.reserve(job)


def _find_local(task: Task, overwrite: bool) -> Record | None:
    return find_reusable(Place.from_folder(task.job.stage.target, str(task.folder)), task.job, overwrite)


def _forecast(task: Task, hub: Repository | None) -> None:
    job = task.job
    if task.record is None and isinstance(job, QuantizeJob):
        task.forecast = Forecast(job.estimate_bytes(), job.measure_original(), round(job.estimate_seconds(), 1))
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
