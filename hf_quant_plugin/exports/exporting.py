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
from ..compat.call import Request
from ..compat.portable import save_tokenizer
from ..config import QuantConfig, scheme_for
from ..formats import exporters, resolve_format
from ..integration import side_files
from ..integration.gguf.quantizers import GGUF_SOURCE
from ..integration.plan import Plan
from ..log import warn_once
from ..methods import METHODS
from ..methods.widths import list_choices
from ..nn.layer import QuantLayer
from ..structure.roles import quantized_part
from ..tensor.weight import QuantWeight, blank_weight
from .checks import check_layer
from .sources import Sources

_PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


class _Writer(Protocol):
    """The module in this folder that a format names as its `writer`."""

    def check_architecture(self, model: PreTrainedModel, sources: Sources) -> None:
        """Makes the refusals that need no weights, so `model` may be on the meta device."""

    def check_plan(
        self, model: PreTrainedModel, format: str, blanks: Mapping[str, QuantWeight], group_size: int, sources: Sources
    ) -> None:
        """Makes the refusals that need only the sizes and schemes of the layers."""

    def prepare(self, model: nn.Module, format: str, sources: Sources) -> Callable[[Path], None]:
        """Checks that the format holds the model, and returns a function that writes it into an empty folder."""


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    format: str,
    *,
    tokenizer: object = None,
    template: str | os.PathLike[str] | None = None,
) -> None:
    """Writes a quantized model, with its config and tokenizer, into a new or empty folder.

    Args:
        format: `"compressed-tensors"`, `"gptq"`, `"awq"`, `"hqq"`, `"onnx"`, `"gguf"` or `"mlx"`.
        tokenizer: A tokenizer or its name. Defaults to that of the checkpoint that the model came from.
        template: For `"gguf"`, an F16 GGUF file of the dense model, whose metadata is kept. Architectures that are
            not in the table need one. Defaults to the `export_template` that the model was quantized with.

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
    quantizer = quantized.hf_quantizer
    if template is not None and format != "gguf":
        raise ValueError("template (--template) goes with the gguf format. Leave it out.")
    template = template or quantizer.gguf_template
    sources = Sources(tokenizer, Path(template).expanduser() if template else None, None, quantizer.source_options)
    if (gguf_file := getattr(quantized, GGUF_SOURCE, None)) and gguf_file.is_file():
        sources.gguf_file = gguf_file
    write = _writer(format).prepare(model, format, sources)
    with torch.no_grad(), atomic.creating_folder(path) as folder:
        write(folder)
        if not exporters()[format].holds_tokenizer:
            _add_tokenizer(quantized, sources, folder)
            _add_processor_files(quantized, folder)


def check(format: str, weights: Mapping[str, QuantWeight]) -> None:
    """Raises what `export` would for linear layers of these sizes and schemes. The weights may be blanks."""
    format = _resolve_format(format)
    for name, weight in weights.items():
        check_layer(format, name, weight, "linear")


def check_architecture(format: str, model: PreTrainedModel, sources: Sources) -> None:
    """Raises what `export` would for any model of this architecture. It may be dense, and on the meta device."""
    _writer(_resolve_format(format)).check_architecture(model, sources)


def check_plan(model: PreTrainedModel, config: QuantConfig, plan: Plan, sources: Sources) -> None:
    """Raises and warns as `export` to `config.export_format` would, once the dense `model` was quantized.

    It may be on the meta device.
    """
    format = _resolve_format(config.export_format)
    blanks, traits = {group[0]: blank for group, blank in plan.blanks.items()}, METHODS[config.method]
    if sources.template and traits.folds_scales:
        raise ValueError(f"method={config.method!r} changes norms, which a template would keep. Use method='gptq'.")
    check_architecture(format, model, sources)
    _writer(format).check_plan(model, format, blanks, config.group_size, sources)
    if config.target_bits:
        for scheme in list_choices(scheme_for(config, (), is_embedding=False), 256):
            blank = blank_weight(256, 256, scheme.fitted(256), has_input_scale=False)
            check(format, {"with target_bits, a layer": blank})
    # A blank has no values, so it cannot show this.
    is_fractional = traits.has_fractional_zero_points and not exporters()[format].holds_fractional_zero_points
    if is_fractional and any(blank.zero_point is not None for blank in blanks.values()):
        raise ValueError(
            f"method={config.method!r} gives fractional zero points, which {format} cannot hold. Leave it out."
        )


def check_load(model: PreTrainedModel, config: QuantConfig, plan: Plan, request: Request) -> None:
    """`check_plan` for a call of `from_pretrained`."""
    template = Path(config.export_template) if config.export_template else None
    gguf_file = getattr(model, GGUF_SOURCE, None)
    with torch.device("cpu"):  # transformers 5 builds a model with the meta device as the default
        check_plan(model, config, plan, Sources(config.tokenizer, template, gguf_file, request.hub_options))


def _resolve_format(format: object) -> str:
    return resolve_format("format", format, list(exporters()))


def _writer(format: str) -> _Writer:
    return cast(_Writer, import_module(f".{exporters()[format].writer}", __package__))


def _add_tokenizer(model: PreTrainedModel, sources: Sources, folder: Path) -> None:
    try:
        tokenizer = sources.load_tokenizer(model)
    except ValueError:
        if sources.tokenizer is not None:
            raise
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
