"""Finds out what a checkpoint holds from its config and its files' headers alone. It imports no torch."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ..formats import FORMATS, NATIVE, foreign
from ..formats.interface import StoredMatrix
from ..formats.native_layout import QUANT_METHOD
from ..formats.settings import Foreign, Settings, read_settings
from ..methods import BLOCK_CODEBOOKS, LEVEL_CODEBOOKS, method_traits
from ..methods.ggml_types import MIXES, is_ggml
from ..reports.layer_table import LayerReport, Report
from .safetensors_layers import list_layers

DENSE = "dense"  # stands in for the name of a format


def read_config(folder: Path) -> Settings:
    """Reads config.json, which must be there."""
    if (found := read_settings(folder / "config.json")) is None:
        raise FileNotFoundError(f"{folder} has no config.json, so it is not a transformers model.{_advise(folder)}")
    return found


def _advise(folder: Path) -> str:
    if (folder / "adapter_config.json").exists():
        return " It holds an adapter: merge that into its model."
    example = min(folder.glob("*.gguf"), default="owner/repository/file.gguf")
    return f" For a GGUF model, name the file, as in {example}."


def _quantization_config(folder: Path) -> Settings:
    declared = read_config(folder).get("quantization_config") or {}
    if not isinstance(declared, dict):
        raise ValueError(f"quantization_config in {folder / 'config.json'} must be a JSON object.")
    return declared


def stored_format(folder: Path) -> str:
    """Returns `DENSE`, or a name from the table of formats."""
    declared = _quantization_config(folder)
    for format in FORMATS.values():
        is_own_file = format.name != "gguf" and format.container and format.container.find_files(folder)
        if is_own_file and not weight_files(folder):  # a GGUF file has its own config, and is named by itself
            return format.name
    if declared.get("quant_method") == QUANT_METHOD:
        return NATIVE
    described = foreign.describe(folder)
    return described.format if described else DENSE


def _foreign_config(folder: Path, format: str) -> Foreign | None:
    return foreign.describe(folder) if format != DENSE and FORMATS[format].importer else None


def read_options(folder: Path, format: str) -> dict[str, object]:
    """Returns the options that the config states."""
    if format == NATIVE:
        return select_effective(_quantization_config(folder))
    if (described := _foreign_config(folder, format)) is None:
        return {}
    return {name: getattr(described, name) for name in ("variant", "bits", "group_size", "symmetric", "act_order")}


def select_effective(options: Settings) -> dict[str, object]:
    """Returns the options but for those that are unset, or that the others leave without effect."""
    hidden = {"quant_method", "format_version"}
    if options.get("target_bits"):
        hidden |= {"bits", "codebook", "group_size"} if is_ggml(str(options.get("codebook"))) else {"bits"}
    if not method_traits(str(options.get("method"))).learns:
        hidden.add("tuning_steps")
    has_other_schemes = options.get("embedding_bits") or options.get("overrides")
    if options.get("codebook") in (*LEVEL_CODEBOOKS, *BLOCK_CODEBOOKS, *MIXES) and not has_other_schemes:
        hidden.add("symmetric")  # no layer can have zero points
    if options.get("codebook") == "trellis" and not has_other_schemes:
        hidden |= {"symmetric", "group_size"}
    return {key: value for key, value in options.items() if key not in hidden and value not in (None, [], (), "")}


def weight_files(folder: Path) -> list[Path]:
    """Returns the files that transformers would load. A folder may hold the same weights in several forms."""
    for single in ("model.safetensors", "pytorch_model.bin"):
        if (folder / single).is_file():
            return [folder / single]
        if (index := read_settings(folder / f"{single}.index.json")) is not None:
            return [folder / name for name in sorted(set(index.get("weight_map", {}).values()))]
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*model*.bin"))


def read(folder: Path, format: str) -> Report:
    """Lists a checkpoint's matrices. The report's `bytes` counts the files, and each layer's its stored tensors."""
    if format != DENSE and (container := FORMATS[format].container):
        layers = list(map(describe_matrix, container.list_matrices(folder)))
        return Report(in_natural_order(layers), format, _total_size(container.find_files(folder)))
    files = weight_files(folder)
    if not files:
        raise FileNotFoundError(f"{folder} holds no weights. Is it fully downloaded?")
    layout = None if format == DENSE else FORMATS[format].layout
    layers = list_layers(files, layout, _foreign_config(folder, format))
    method = _quantization_config(folder).get("method") if format == NATIVE else format
    return Report(in_natural_order(layers), method, _total_size(files))


def describe_matrix(matrix: StoredMatrix) -> LayerReport:
    return LayerReport(**matrix._asdict())


def _total_size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


@cache
def _sortable(part: str) -> str:
    return part.zfill(8) if part.isdigit() else part


def in_natural_order(layers: Iterable[LayerReport]) -> tuple[LayerReport, ...]:
    """Sorts layers by name, with block 2 before block 10."""
    return tuple(sorted(layers, key=lambda layer: ".".join(map(_sortable, layer.name.split(".")))))
