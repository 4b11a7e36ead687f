"""`hf-quant inspect`."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..reports.layer_table import megabytes
from . import checkpoint, plots, record
from .console import Result

_FIELDS = ("name", "shape", "bytes", "bits", "group_size")


@contextmanager
def _no_cycle_collection() -> Iterator[None]:
    """With many thousands of tensors, it would take a third of the time, and find nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_no_cycle_collection()
def inspect(path: str, plot: Path | None, overwrite: bool) -> Result:
    plots.check(plot, overwrite)
    folder = _folder(path)
    format = checkpoint.stored_format(folder)
    found, settings, made = checkpoint.read(folder, format), checkpoint.settings(folder, format), record.read(folder)
    config, measured = checkpoint.config(folder), (made or {}).get("evaluation")
    architecture = (config.get("architectures") or [config.get("model_type")])[0]
    lines = [f"{architecture}, {format}" + "".join(f", {key}={value}" for key, value in settings.items())]
    lines += [] if found.layers else ["Its layers are not listed, as a .bin file would have to be loaded."]
    lines.append(str(found) if found.layers else f"{megabytes(found.bytes)} in all")
    if measured:
        lines.append(summary(measured))
    if plot:
        plots.bits_by_layer(found, folder.resolve().name if Path(path).is_dir() else path, plot)
    data = {
        "architecture": architecture,
        "format": format,
        "settings": settings,
        "bytes": found.bytes,
        "bits_per_weight": found.bits_per_weight,
        "evaluation": measured,
        "layers": [{key: getattr(layer, key) for key in _FIELDS} for layer in found.layers],
    }
    return Result(data, "\n".join(lines))


def summary(measured: dict[str, Any]) -> str:
    return (
        f"KL {measured['kl']:.4f}; perplexity {measured['reference_perplexity']:.2f} -> {measured['perplexity']:.2f}, "
        f"on {measured['tokens']:,} tokens of {measured['text']}"
    )


def _folder(path: str) -> Path:
    if (folder := Path(path).expanduser()).exists():
        return folder if folder.is_dir() else folder.parent
    from huggingface_hub import try_to_load_from_cache  # slower to import than all the rest

    with suppress(ValueError):  # not the form of a name on the Hub
        if isinstance(config := try_to_load_from_cache(path, "config.json"), str):
            return Path(config).parent
    raise FileNotFoundError(f"{path} is not a folder. For a model on the Hub, first run: hf download {path}")
