"""`export`, which writes a quantized model in a format that other tools read."""

import os
import shutil
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

import torch
from torch import nn
from transformers import PreTrainedModel

from .. import atomic
from ..compat.portable import save_tokenizer
from ..config import suggestion
from ..data.tokenizer import load_tokenizer
from ..formats import exporters
from ..integration import side_files
from ..log import warn_once
from ..nn.layer import QuantLayer
from ..structure.roles import quantized_part
from ..tensor.weight import QuantWeight
from .checks import check_layer

_PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


class _Writer(Protocol):
    """The module in this folder that a format names as its `writer`."""

    def check_architecture(self, model: PreTrainedModel) -> None:
        """Makes the refusals that need no weights, so `model` may be on the meta device."""

    def check_plan(
        self, model: PreTrainedModel, format: str, blanks: Mapping[str, QuantWeight], group_size: int
    ) -> None:
        """Makes the refusals that need only the sizes and schemes of the layers."""

    def prepare(self, model: nn.Module, format: str) -> Callable[[Path], None]:
        """Checks that the format holds the model, and returns a function that writes it into an empty folder."""


def export(model: nn.Module, path: str | os.PathLike[str], format: str) -> None:
    """Writes a quantized model, with its config and tokenizer, into a new or empty folder.

    Args:
        format: `"compressed-tensors"`, `"gptq"`, `"awq"`, `"hqq"` or `"onnx"`.

    No weight is rounded again. If the format cannot hold the model, this raises and names the setting to change.
    A failed export leaves nothing behind.
    """
    format, path = _resolve_format(format), Path(path).expanduser()
    if not isinstance(model, nn.Module):
        raise TypeError(f"export takes a model, not {type(model).__name__}.")
    quantized = quantized_part(model)
    if quantized is None or not any(isinstance(module, QuantLayer) for module in quantized.modules()):
        raise ValueError("This model has no packed layer. Load it with quantization_config=QuantConfig(...) first.")
    if not atomic.is_vacant(path):
        raise FileExistsError(f"{path} exists and is not an empty folder. Remove it, or export to another path.")
    write = _writer(format).prepare(model, format)
    with torch.no_grad(), atomic.creating_folder(path) as folder:
        write(folder)
        _add_tokenizer(quantized, folder)
        _add_processor_files(quantized, folder)


def check(format: str, weights: Mapping[str, QuantWeight]) -> None:
    """Raises what `export` would for linear layers of these sizes and schemes. The weights may be blanks."""
    format = _resolve_format(format)
    for name, weight in weights.items():
        check_layer(format, name, weight, "linear")


def check_architecture(format: str, model: PreTrainedModel) -> None:
    """Raises what `export` would for any model of this architecture. It may be dense, and on the meta device."""
    _writer(_resolve_format(format)).check_architecture(model)


def check_plan(format: str, model: PreTrainedModel, blanks: Mapping[str, QuantWeight], group_size: int) -> None:
    """Raises and warns as `export` would once `model` was quantized. It is dense, and may be on the meta device.

    Args:
        blanks: the weights that would be packed, by the name of their layer or stack.
        group_size: that of the `QuantConfig`.
    """
    format = _resolve_format(format)
    check_architecture(format, model)
    _writer(format).check_plan(model, format, blanks, group_size)


def _resolve_format(format: object) -> str:
    name, names = str(format).lower().replace("_", "-"), list(exporters())
    if name not in names:
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(names)}.{suggestion(name, names)}")
    return name


def _writer(format: str) -> _Writer:
    return cast(_Writer, import_module(f".{exporters()[format].writer}", __package__))


def _add_tokenizer(model: PreTrainedModel, folder: Path) -> None:
    try:
        tokenizer = load_tokenizer(None, model, **model.hf_quantizer.source_options)
    except ValueError:
        warn_once(f"{model.name_or_path!r} has no tokenizer to export. Add one with tokenizer.save_pretrained(path).")
    else:
        save_tokenizer(tokenizer, folder)


def _add_processor_files(model: PreTrainedModel, folder: Path) -> None:
    options = {key: value for key, value in model.hf_quantizer.source_options.items() if key != "trust_remote_code"}
    try:
        found = [side_files.find(model.name_or_path, name, **options) for name in _PROCESSOR_FILES]
    except (OSError, ValueError):  # the folder that the model came from is gone
        return
    for file in filter(None, found):
        shutil.copyfile(file, folder / file.name)
