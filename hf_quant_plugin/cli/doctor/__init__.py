"""`hf-quant doctor`: runs this machine's kernels against plain torch, and writes a report to paste into a bug."""

import logging
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from logging.handlers import BufferingHandler

import torch

from ...kernels.interface import root_cause
from ...log import warn_once
from ...reports.formatting import align_columns
from ..console import Output, say
from .cases import CASES, Case
from .engines import Engine, find_engines

# No case starts after this. Importing torch and the last case take the rest of the minute.
_SECONDS = 40
_PACKAGES = ("hf_quant_plugin", "torch", "transformers", "accelerate", "triton", "triton-windows", "peft")
_OK, _NOT_RUN = "ok", "not run"


@dataclass
class _Result:
    device: str
    backend: str
    case: str
    status: str = _NOT_RUN  # or ok, WRONG or FAILED
    error: float | None = None  # relative to the reference
    ms: float | None = None
    dense_ms: float | None = None
    notes: list[str] = field(default_factory=list)  # the reason for each fallback or failure


def examine() -> Output:
    deadline = time.monotonic() + _SECONDS
    with _collecting_warnings() as notes:
        engines, missing = find_engines()
    by_engine: list[list[_Result]] = [[] for _ in engines]
    for case in CASES:
        say(f"Checking {case.title}")
        for engine, own in zip(engines, by_engine, strict=True):
            if case.suits(engine):
                own.append(_Result(str(engine.device), engine.name, case.title))
                if time.monotonic() < deadline:
                    _run(case, engine, own[-1])
    results = [result for own in by_engine for result in own]
    machine = {**_versions(), **{str(engine.device): engine.hardware for engine in engines}}
    fallbacks = [*missing, *notes]
    data = {"machine": machine, "results": [asdict(result) for result in results], "unavailable": fallbacks}
    failed = any(result.status not in (_OK, _NOT_RUN) for result in results)
    return Output(data, _format(machine, results, fallbacks, failed), failed)


def _run(case: Case, engine: Engine, result: _Result) -> None:
    with _collecting_warnings() as result.notes, engine.selected():
        try:
            found = case.run(engine)
        except Exception as error:  # whatever a driver or a compiler raises belongs in the report
            result.status = "FAILED"
            result.notes.append(root_cause(error))
            return
    result.status = _OK if found.error <= found.allowed else "WRONG"
    result.error, result.ms, result.dense_ms = found.error, found.ms, found.dense_ms
    name, _, reason = (found.kernel or engine.name).partition(" (")
    result.backend = name
    if reason and not result.notes:  # only the first kernel that fails its check gives a warning
        result.notes.append(reason.removesuffix(")"))


@contextmanager
def _collecting_warnings() -> Iterator[list[str]]:
    """Gives a list that holds the package's warnings once the context ends, also those that it gave earlier."""
    logger, handler = logging.getLogger("hf_quant_plugin"), BufferingHandler(capacity=1000)
    messages: list[str] = []
    warn_once.cache_clear()
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        messages += [record.getMessage().removeprefix("hf_quant_plugin: ") for record in handler.buffer]


def _versions() -> dict[str, str]:
    found = {"system": platform.platform(), "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    runtimes = {"cuda": torch.version.cuda, "hip": torch.version.hip}
    return found | {f"{name} runtime": version for name, version in runtimes.items() if version}


def _format(machine: dict[str, str], results: list[_Result], unavailable: list[str], failed: bool) -> str:
    rows = [("device", "back end", "case", "result", "error", "ms", "dense ms", "x dense")]
    cases_by_note: dict[str, list[str]] = {note: [] for note in unavailable}
    for each in results:
        error = "" if each.error is None else f"{each.error:.0e}"
        times = ("", "", "")
        if each.ms and each.dense_ms:
            times = (f"{each.ms:.3f}", f"{each.dense_ms:.3f}", f"{each.dense_ms / each.ms:.2f}")
        rows.append((each.device, each.backend, each.case, each.status + "*" * bool(each.notes), error, *times))
        for note in each.notes:
            cases_by_note.setdefault(f"{each.device}, {each.backend}: {note}", []).append(each.case)
    notes = [f"* {note}" + f" ({'; '.join(cases)})" * bool(cases) for note, cases in cases_by_note.items()]
    verdict = "Some kernels are wrong or do not run. Please report this." if failed else "No result is wrong."
    if skipped := sum(each.status == _NOT_RUN for each in results):
        verdict += f" There was no time for {skipped} cases. Compiled kernels are kept, so a second run gets further."
    tables = (align_columns(list(machine.items()), (0, 1)), align_columns(rows, (0, 1, 2, 3)))
    return "\n\n".join([*tables, "\n".join(notes) or "Nothing fell back to a slower path.", verdict])
