"""`hf-quant quantize` and `export`: turns their flags into a list of tasks, one for each result."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..config import QuantConfig
from ..formats import NATIVE
from ..integration.export_format import resolve_options
from ..reports import card
from ..tensor.scheme import UNIFORM
from . import data
from .console import Output
from .export_job import ExportJob
from .flags import LoadFlags, OutputFlags
from .gguf_source import open_source
from .hub import MAIN, Repository
from .job import Job
from .quantize_job import QuantizeJob
from .runner import run_tasks
from .staging import Stage
from .task import Task

_PATH_OPTIONS = ("calibration", "awq_results", "work_dir", "export_template")


def quantize(
    models: Sequence[str],
    out: Path,
    bits: Sequence[int],
    format: str,
    eval_text: str | None,
    eval_windows: int,
    dry_run: bool,
    loading: LoadFlags,
    output: OutputFlags,
    config_flags: Mapping[str, object],
) -> Output:
    """Makes a result for each model and each width. `config_flags` has the other options of `QuantConfig`."""
    _check_output_flags(output)
    models = list(dict.fromkeys(models))
    if output.base_model and len(models) > 1:
        raise ValueError("--base-model goes with one model.")
    options: dict[str, Any] = {name: value for name, value in config_flags.items() if value not in (None, ())}
    if bits:
        options["bits"] = bits[0]
    if format != NATIVE:
        options["export_format"] = format
    config = resolve_options(QuantConfig(**options))

    hub = _connect(output)
    data_options = {}
    for option in {"awq_results", "export_template"} & options.keys():
        data_options[option] = data.file(options[option])
    if "calibration" in options:
        data_options["calibration"] = data.calibration(options["calibration"], config.calibration_samples)
        options["calibration"] = data_options["calibration"].value
    text = data.text(eval_text) if eval_text else None
    open_once = cache(partial(open_source, flags=loading))

    def make_job(model: str, own_options: Mapping[str, object], stage: Stage) -> Job:
        source, job_options = open_once(model), {**options, **own_options}
        return QuantizeJob(source, stage, format, output.base_model, job_options, data_options, text, eval_windows)

    tasks = []
    is_batch = len(models) > 1 or len(bits) > 1
    widths: Sequence[int | None] = bits if bits else [None]
    for model in models:
        for width in widths:
            name = _name_result(model, config, width, "codebook" in options)
            own_options: dict[str, object] = {"bits": width} if width else {}
            if is_batch and "work_dir" in options:
                own_options["work_dir"] = options["work_dir"] / name
            folder, branch = (out / name, name) if is_batch else (out, MAIN)
            tasks.append(Task(model, folder, branch, partial(make_job, model, own_options)))
    _check_folders_differ(tasks)
    inputs = _find_local_paths([eval_text, *(config_flags[name] for name in _PATH_OPTIONS)])
    return run_tasks(tasks, inputs, hub, output.overwrite, dry_run)


def export(
    model: str, out: Path, format: str, template: Path | None, loading: LoadFlags, output: OutputFlags
) -> Output:
    """Converts one quantized model."""
    if template and format != "gguf":
        raise ValueError("--template goes with --format gguf.")
    _check_output_flags(output)

    def make_job(stage: Stage) -> Job:
        return ExportJob(
            open_source(model, loading), stage, format, output.base_model, data.file(template) if template else None
        )

    task = Task(model, out, MAIN, make_job)
    return run_tasks([task], _find_local_paths([template]), _connect(output), output.overwrite, dry_run=False)


def _check_output_flags(output: OutputFlags) -> None:
    if output.base_model and not card.is_repository_name(output.base_model):
        raise ValueError(
            f"--base-model is {output.base_model!r}; it must be a name on the Hub, such as openai-community/gpt2."
        )
    if output.private and not output.push_to_hub:
        raise ValueError("--private goes with --push-to-hub.")


def _find_local_paths(values: Iterable[object]) -> list[Path]:
    """Returns the paths on this machine that these values of flags name. A data set's may be followed by `:SPLIT`."""
    names = [str(value) for value in values if value]
    paths = [Path(os.path.expanduser(each)) for name in names for each in (name, name.partition(":")[0])]
    return [path for path in paths if os.path.lexists(path)]


def _connect(output: OutputFlags) -> Repository | None:
    return None if output.push_to_hub is None else Repository(output.push_to_hub, output.private)


def _name_result(model: str, config: QuantConfig, bits: int | None, names_codebook: bool) -> str:
    """Returns a name, such as `gpt2-4bit` or `gpt2-nf4`, that is valid for both a folder and a branch."""
    bits_or_target = bits or config.target_bits or config.bits
    ending = f"{bits_or_target:g}bit"
    if config.max_size:
        ending = f"{config.max_size / 1e6:g}MB"
    elif names_codebook and config.codebook != UNIFORM:
        ending = config.codebook if bits_or_target == config.bits else f"{config.codebook}-{ending}"
    return re.sub(r"[^\w.-]+|\.\.+", "-", f"{Path(model).resolve().name.removesuffix('.gguf')}-{ending}").lstrip(".-")


def _check_folders_differ(tasks: Sequence[Task]) -> None:
    counts = Counter(str(task.folder).lower() for task in tasks)  # a file system may ignore case
    if shared := [folder for folder, count in counts.items() if count > 1]:
        raise ValueError(f"Two of the models would both be written to {shared[0]}. Quantize them in separate calls.")
