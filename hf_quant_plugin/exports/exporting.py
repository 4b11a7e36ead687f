"""`export`: a quantized model in a format that other tools read."""

import os
import shutil
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import atomic
from ..compat.portable import save_tokenizer
from ..config import suggestion
from ..data.tokenizer import load_tokenizer
from ..formats.layouts import LAYOUTS
from ..integration import remote_code, side_files
from ..log import warn_once
from ..nn.layer import QuantLayer
from ..structure.roles import quantized_part
from ..tensor.weight import QuantWeight
from . import onnx, writing

FORMATS = (*LAYOUTS, "onnx")
# The best method that needs no data, of those whose weights each format holds.
DEFAULT_METHOD = {**dict.fromkeys(FORMATS, "rtn"), "hqq": "hqq", "onnx": "sinq"}
_PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


def export(model: nn.Module, path: str | os.PathLike[str], format: str) -> None:
    """Writes a quantized model, with its config and tokenizer, into a new or empty folder.

    Args:
        format: `"compressed-tensors"`, `"gptq"`, `"awq"`, `"hqq"` or `"onnx"`.

    No weight is rounded again. If the format cannot hold the model, this raises and names the setting to change.
    A failed export leaves nothing behind.
    """
    format, path = _known(format), Path(path).expanduser()
    if not isinstance(model, nn.Module):
        raise TypeError(f"export takes a model, not {type(model).__name__}.")
    owner = quantized_part(model)
    if owner is None or not any(isinstance(module, QuantLayer) for module in owner.modules()):
        raise ValueError("This model has no packed layer. Load it with quantization_config=QuantConfig(...) first.")
    if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} exists and is not an empty folder. Remove it, or export to another path.")
    write: Callable[[Path], None]
    if format == "onnx":
        write = partial(onnx.write, model)
    else:
        _check_stands_alone(model, owner)
        write = writing.writer(owner, format)
    with torch.no_grad(), atomic.creating_folder(path) as folder:
        write(folder)
        _add_tokenizer(owner, folder)


def check(format: str, weights: Mapping[str, QuantWeight], embeddings: Collection[str] = ()) -> None:
    """Raises what `export` would for layers of these sizes and schemes. The weights may be blanks."""
    if (format := _known(format)) in LAYOUTS:
        for name, weight in weights.items():
            writing.check_layer(format, name, weight, "embedding" if name in embeddings else "linear")


def _known(format: Any) -> str:
    if (name := str(format).lower().replace("_", "-")) not in FORMATS:
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(FORMATS)}.{suggestion(name, FORMATS)}")
    return name


def _check_stands_alone(model: nn.Module, owner: Any) -> None:
    """Whether the parameters of `owner`, as they are in this process, are all there is to `model`."""
    is_wrapped = any("peft_config" in vars(each) for each in model.modules() if each is not owner)
    if is_wrapped or any(name.endswith(".base_layer") for name, _ in owner.named_modules()):
        raise ValueError("This model has adapters, which the format cannot hold. Merge or unload them first.")
    if any(tensor.is_meta for tensor in owner.parameters()):
        raise ValueError("Part of this model is offloaded. Load it without offloading to export it.")
    if getattr(owner, "_tp_size", None) or any(hasattr(tensor, "to_local") for tensor in owner.parameters()):
        raise ValueError("This model is sharded over processes. Save it, and export it from one process.")
    if any(isinstance(layer, QuantLayer) and layer.quant.gain != 1 for layer in owner.modules()):
        remote_code.check_no_dense_rescale(owner, owner.hf_quantizer._write_counts)


def _add_tokenizer(model: Any, folder: Path) -> None:
    source = model.hf_quantizer.source_options
    try:
        save_tokenizer(load_tokenizer(None, model, **source), folder)
    except ValueError:
        warn_once(f"{model.name_or_path!r} has no tokenizer to export. Add one with tokenizer.save_pretrained(path).")
    where = {key: value for key, value in source.items() if key != "trust_remote_code"}
    try:
        found = [side_files.find(model.name_or_path, name, **where) for name in _PROCESSOR_FILES]
    except (OSError, ValueError):  # the folder that the model came from is gone
        return
    for file in filter(None, found):
        shutil.copyfile(file, folder / file.name)
