"""`hf-quant quantize` and `export`: checks every job, then runs each in turn. A failure stops only its own."""

import gc
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import cache, partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from .. import atomic
from ..config import QuantConfig, resolve_defaults
from ..exports import exporting
from ..reports import card
from ..reports.layer_table import megabytes
from . import checkpoint, data, record
from .console import Result, explain, say
from .hub import MAIN, Repository
from .inspection import summary
from .job import Job, Quantizing
from .record import Record
from .source import Loader, Source
from .staging import Stage

_MARGIN = 1.05  # for headers, the tokenizer and another format's wider zero points


@dataclass
class _Entry:
    """One result, and how far it has got."""

    model: str
    folder: Path
    branch: str
    make_job: Callable[[Stage], Job]
    job: Any = None
    made: Record | None = None
    uploaded: bool = False
    status: str = "skipped"
    facts: dict[str, Any] = field(default_factory=dict)


def quantize(
    models: Sequence[str],
    out: Path,
    bits: list[int],
    format: str,
    eval_text: str | None,
    eval_windows: int,
    base_model: str | None,
    **flags: Any,
) -> Result:
    open_source, publishing = cache(partial(Source, loader=_loader(flags))), _publishing(flags, base_model)
    dry_run, models = flags.pop("dry_run"), list(dict.fromkeys(models))
    options = {name: value for name, value in flags.items() if value not in (None, ())}
    if base_model and len(models) > 1:
        raise ValueError("--base-model goes with one model.")
    _choose_method(options, format)
    widths: list[dict[str, Any]] = [{"bits": width} for width in bits] or [{}]
    config = resolve_defaults(QuantConfig(**options | widths[0]), pre_quantized=False)

    hub = _hub(publishing)
    files = {"awq_results": data.file(options["awq_results"])} if "awq_results" in options else {}
    if "calibration" in options:
        files["calibration"] = data.calibration(options["calibration"], config.calibration_samples)
        options["calibration"] = files["calibration"].value
    text = data.text(eval_text) if eval_text else None

    def make_job(model: str, own: dict[str, Any], stage: Stage) -> Job:
        return Quantizing(open_source(model), stage, format, base_model, options | own, files, text, eval_windows)

    entries, several = [], len(models) > 1 or len(bits) > 1
    for model in models:
        for own in map(dict, widths):
            name = _name(model, own.get("bits") or config.target_bits or config.bits)
            own |= {"work_dir": options["work_dir"] / name} if several and "work_dir" in options else {}
            place = (out / name, name) if several else (out, MAIN)
            entries.append(_Entry(model, *place, partial(make_job, model, own)))
    for name, count in Counter(str(entry.folder).lower() for entry in entries).items():
        if count > 1:
            raise ValueError(f"Two of the models would both be written to {name}. Quantize them in separate calls.")
    return _run(entries, hub, publishing["overwrite"], dry_run)


def export(model: str, out: Path, format: str, base_model: str | None, **flags: Any) -> Result:
    loader, publishing = _loader(flags), _publishing(flags, base_model)
    entry = _Entry(model, out, MAIN, lambda stage: Job(Source(model, loader), stage, format, base_model))
    return _run([entry], _hub(publishing), publishing["overwrite"], dry_run=False)


def _loader(flags: dict[str, Any]) -> Loader:
    return Loader(**{each.name: flags.pop(each.name) for each in fields(Loader) if each.name in flags})


def _publishing(flags: dict[str, Any], base_model: str | None) -> dict[str, Any]:
    if base_model and not card.is_repository(base_model):
        raise ValueError(
            f"--base-model is {base_model!r}; it must be a name on the Hub, such as openai-community/gpt2."
        )
    if flags["private"] and not flags["push_to_hub"]:
        raise ValueError("--private goes with --push-to-hub.")
    return {name: flags.pop(name) for name in ("push_to_hub", "private", "overwrite")}


def _hub(publishing: dict[str, Any]) -> Repository | None:
    return None if publishing["push_to_hub"] is None else Repository(publishing["push_to_hub"], publishing["private"])


def _choose_method(options: dict[str, Any], format: str) -> None:
    """The default with data fits every format. The default without has an input scale, which few can hold."""
    if format == "native":
        return
    if "scale_only" in options:
        raise ValueError("--scale-only leaves a dense model, so it takes no --format.")
    method = options.get("method", "auto").lower()
    if method == "hqq" and format not in ("hqq", "onnx") and "symmetric" not in options:
        raise ValueError(f"--method hqq gives fractional zero points, which {format} cannot hold. Leave it out.")
    if method == "auto" and not options.keys() & {"calibration", "awq_results"}:
        options["method"] = exporting.DEFAULT_METHOD[format]


def _name(model: str, bits: float) -> str:
    """For a folder, and for a branch."""
    return re.sub(r"[^\w.-]+|\.\.+", "-", f"{Path(model).resolve().name}-{bits:g}bit").lstrip(".-")


def _run(entries: list[_Entry], hub: Repository | None, overwrite: bool, dry_run: bool) -> Result:
    reserved: Counter[Any] = Counter()
    for entry in entries:
        with _surviving(entry):
            _prepare(entry, hub, overwrite, reserved)
    ready = [entry for entry in entries if entry.status != "failed"]
    if hub and not dry_run and not all(entry.uploaded for entry in ready):
        hub.open()
    for entry in ready:
        with _surviving(entry):
            if dry_run:
                _predict(entry, hub)
            else:
                _finish(entry, hub)
        gc.collect()

    for entry in entries:
        shown = ("bytes", "original_bytes", "bits_per_weight", "evaluation")
        entry.facts |= {key: entry.made[key] for key in shown} if entry.made else {}
        entry.facts |= {"url": hub.url(entry.branch)} if hub and entry.uploaded else {}
    results = [{"model": e.model, "folder": str(e.folder), "status": e.status, **e.facts} for e in entries]
    return Result(results, "\n".join(map(_line, results)), any(entry.status == "failed" for entry in entries))


@contextmanager
def _surviving(entry: _Entry) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        entry.status, entry.facts["error"] = "failed", explain(error)
        say(f"Error, for {entry.folder}: {entry.facts['error']}")


def _prepare(entry: _Entry, hub: Repository | None, overwrite: bool, reserved: Counter[Any]) -> None:
    """Finds what is already done, and makes every check that needs no weights."""
    stage = Stage(entry.folder.expanduser().resolve())
    stage.check()
    entry.job = job = entry.make_job(stage)
    if job.source.folder.resolve().is_relative_to(stage.target):
        raise ValueError(f"{entry.folder} holds the model that is to be read. Name another folder.")
    checkpoint.config(job.source.folder)  # refuses a folder that holds no model

    def finished(found: Record | None, place: object, whole: bool = True) -> Record | None:
        if found is None:
            return None
        changed = record.differences(found, job.request())
        if not changed and whole:
            return found
        if not overwrite:
            what = f"a result with another {changed}" if changed else "a result that has lost files"
            raise FileExistsError(f"{place} holds {what if found else 'other files'}. Pass --overwrite to replace it.")
        return None

    local = record.read(stage.target)
    whole = all((stage.target / name).is_file() for name in (*(local or {}).get("files", ()), "README.md"))
    entry.made = finished(local, entry.folder, whole)
    if hub and (published := finished(hub.result_on(entry.branch), hub.url(entry.branch))):
        entry.uploaded = True
        entry.made = entry.made or (None if local else published)
    if entry.made is None:
        job.check()
        _reserve_disk(job, reserved)


def _reserve_disk(job: Job, reserved: Counter[Any]) -> None:
    """`reserved` counts what earlier jobs will take on each disk, and each download once."""
    needs, source = [(job.stage.target, job.size())], job.source
    if isinstance(job, Quantizing):
        needs += [(work, job.size())] if (work := job.work_dir()) and not work.exists() else []
        if source.commit and not source.is_downloaded and not reserved[source]:
            needs.append((Path(constants.HF_HUB_CACHE), job.original_size()))
    wanted = Counter({source: 1}) + reserved
    for path, size in needs:
        disk = atomic.nearest_existing(path.resolve())
        wanted[device := disk.stat().st_dev] += int(size * _MARGIN)
        if wanted[device] > (free := shutil.disk_usage(disk).free):
            raise OSError(f"This needs {megabytes(wanted[device])} on the disk of {disk}; {megabytes(free)} is free.")
    reserved |= wanted


def _predict(entry: _Entry, hub: Repository | None) -> None:
    if entry.made is None:
        job = entry.job
        entry.facts = {"bytes": job.size(), "original_bytes": job.original_size(), "seconds": round(job.seconds(), 1)}
    if entry.made is None or (hub and not entry.uploaded):
        entry.status = "planned"


def _finish(entry: _Entry, hub: Repository | None) -> None:
    if entry.made is None:
        entry.made, entry.status = entry.job.run(), "done"
    if hub and not entry.uploaded:
        say(f"Uploading to {hub.url(entry.branch)}")
        hub.upload(entry.job.stage.target, entry.branch, entry.made)
        entry.uploaded, entry.status = True, "done"


def _line(result: dict[str, Any]) -> str:
    parts = ["skipped, as it is finished" if result["status"] == "skipped" else result["status"]]
    if "bytes" in result:
        parts.append(" -> ".join(megabytes(size) for size in (result["original_bytes"], result["bytes"]) if size))
    if (seconds := result.get("seconds")) is not None:
        unit, name = (3600, "h") if seconds > 5400 else (60, "min") if seconds > 90 else (1, "s")
        parts.append(f"roughly {max(1, seconds / unit):.0f} {name} here, beside any download or upload")
    parts += [summary(result["evaluation"])] if result.get("evaluation") else []
    parts += [result["url"]] if "url" in result else []
    return f"{result['folder']}: {'; '.join(parts)}"
