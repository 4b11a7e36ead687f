"""One result of a batch: how far it has got, and how that is printed."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from ..reports.formatting import format_megabytes
from ..reports.record import Record
from .console import Output
from .job import Job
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


def summarize(tasks: Sequence[Task]) -> Output:
    """Returns a line of text and a JSON object for each task."""
    return Output(
        data=[_format_json(task) for task in tasks],
        text="\n".join(map(_format_line, tasks)),
        failed=any(task.status == "failed" for task in tasks),
    )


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
    parts: list[str] = ["skipped, as it is finished" if task.status == "skipped" else task.status]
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
