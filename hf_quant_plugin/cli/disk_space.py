"""Checks, before any work, that the disks have room for a whole batch."""

import shutil
from collections import Counter
from pathlib import Path

from huggingface_hub import constants

from .. import atomic
from ..reports.formatting import format_megabytes
from .job import Job
from .quantize_job import QuantizeJob
from .source import Source

_MARGIN = 1.05  # for headers, the tokenizer and another format's wider zero points


class DiskBudget:
    """The space that the jobs accepted so far will take."""

    def __init__(self) -> None:
        self._bytes_by_device: Counter[int] = Counter()
        self._counted_sources: set[Source] = set()  # a model that several jobs read is downloaded once

    def reserve(self, job: Job) -> None:
        """Adds a job's needs to the budget. If they do not fit, it raises and adds nothing."""
        totals = self._bytes_by_device.copy()
        for path, size in self._list_writes(job):
            folder = atomic.nearest_existing(path.resolve())
            device = folder.stat().st_dev
            totals[device] += int(size * _MARGIN)
            free = shutil.disk_usage(folder).free
            if totals[device] > free:
                raise OSError(
                    f"This needs {format_megabytes(totals[device])} on the disk of {folder}; "
                    f"{format_megabytes(free)} is free."
                )
        self._bytes_by_device = totals
        self._counted_sources.add(job.source)

    def _list_writes(self, job: Job) -> list[tuple[Path, int]]:
        """Returns each place that the job will write to, with the number of bytes."""
        writes = [(job.stage.target, job.estimate_bytes())]
        if isinstance(job, QuantizeJob):
            if job.work_dir and not job.work_dir.exists():
                writes.append((job.work_dir, job.estimate_bytes()))
            source = job.source
            if source.commit and not source.is_downloaded and source not in self._counted_sources:
                writes.append((Path(constants.HF_HUB_CACHE), job.measure_original()))
        return writes
