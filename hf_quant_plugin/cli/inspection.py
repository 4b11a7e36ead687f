"""`hf-quant inspect`: describes a checkpoint from its config and its files' headers."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from ..formats.gguf.header import read_header
from ..reports.formatting import format_megabytes
from ..reports.layer_table import Report
from ..reports.record import MeasuredAgreement, Measurement, read_record
from . import checkpoint, gguf_file, plots
from .console import Output
from .flags import PlotFlags

_LAYER_FIELDS = ("name", "shape", "bytes", "bits", "group_size", "codebook")


@contextmanager
def _pausing_garbage_collection() -> Iterator[None]:
    """With many thousands of tensors, the collector would take a third of the time and find nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class _Description(NamedTuple):
    name: str  # for the title of a picture
    architecture: str | None
    format: str
    settings: dict[str, object]
    stored: Report
    measured: Measurement | MeasuredAgreement | None = None


def _describe_folder(path: str) -> _Description:
    folder = _find_folder(path)
    format = checkpoint.stored_format(folder)
    config, record = checkpoint.read_config(folder), read_record(folder)
    return _Description(
        name=folder.resolve().name if Path(path).is_dir() else path,
        architecture=(config.get("architectures") or [config.get("model_type")])[0],
        format=format,
        stored=checkpoint.read(folder, format),
        settings=checkpoint.read_options(folder, format),
        measured=record.evaluation if record else None,
    )


def _describe_gguf(path: str) -> _Description:
    in_result = gguf_file.find_in_result(path)
    header = read_header(in_result or gguf_file.find_downloaded(path))
    record = read_record(in_result.parent) if in_result else None
    settings = gguf_file.read_options(header)
    return _Description(
        Path(path).name,
        header.architecture,
        gguf_file.FORMAT,
        settings,
        gguf_file.read(header),
        record.evaluation if record else None,
    )


@_pausing_garbage_collection()
def inspect(path: str, picture: PlotFlags) -> Output:
    plots.check_flags(picture)
    describe = _describe_gguf if gguf_file.is_named(path) or gguf_file.find_in_result(path) else _describe_folder
    name, architecture, format, settings, stored, measured = describe(path)

    lines = [f"{architecture}, {format}" + "".join(f", {key}={value}" for key, value in settings.items())]
    if stored.layers:
        lines.append(str(stored))
    else:
        lines.append("Its layers are not listed, as a .bin file would have to be loaded.")
        lines.append(f"{format_megabytes(stored.bytes)} in all")
    if measured:
        lines.append(str(measured))
    if picture.plot:
        plots.draw_bits_by_layer(stored, name, picture.plot)
    data = {
        "architecture": architecture,
        "format": format,
        "settings": settings,
        "bytes": stored.bytes,
        "bits_per_weight": stored.bits_per_weight,
        "evaluation": asdict(measured) if measured else None,
        "layers": [{key: getattr(layer, key) for key in _LAYER_FIELDS} for layer in stored.layers],
    }
    return Output(data, "\n".join(lines))


def _find_folder(path: str) -> Path:
    """Returns the folder that `path` names or is in, or the cache's folder for a model on the Hub."""
    if (folder := Path(path).expanduser()).exists():
        return folder if folder.is_dir() else folder.parent
    from huggingface_hub import try_to_load_from_cache  # slower to import than all the rest

    with suppress(ValueError):  # not the form of a name on the Hub
        if isinstance(config := try_to_load_from_cache(path, "config.json"), str):
            return Path(config).parent
    raise FileNotFoundError(f"{path} is not a folder. For a model on the Hub, first run: hf download {path}")
