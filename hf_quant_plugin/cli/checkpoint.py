"""Finds out what a checkpoint holds from its config and its files' headers alone. It imports no torch."""

import json
import mmap
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

from ..formats import FORMATS, NATIVE, foreign
from ..formats.headers import MAX_SETTING_BYTES, Header, Sizes, StoredLayer
from ..formats.interface import Layout, split_at_last_dot
from ..formats.native_layout import QUANT_METHOD
from ..formats.settings import Foreign, Settings, read_settings
from ..methods import method_traits
from ..reports.layer_table import LayerReport, Report

DENSE = "dense"  # stands in for the name of a format
_MAX_HEADER_BYTES = 100_000_000  # as in safetensors
# safetensors' name for a dtype -> torch's.
_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BF16": "bfloat16", "BOOL": "bool", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
}
_STRUCT_CODES = {"BOOL": "?", "U8": "B", "I8": "b", "I16": "h", "I32": "i", "I64": "q", "F32": "f"}

# A tensor in a file: its dtype, its shape, its size in bytes, and its content if that is a setting. This is a plain
# tuple because a mixture of experts has tens of thousands, and named ones take several times as long to make.
_Entry = tuple[str, tuple[int, ...], int, bytes]
_Module = dict[str, _Entry]  # by leaf name


def config(folder: Path) -> Settings:
    """Reads config.json, which must be there."""
    if (found := read_settings(folder / "config.json")) is None:
        hint = " It holds an adapter: merge that into its model." if (folder / "adapter_config.json").exists() else ""
        raise FileNotFoundError(f"{folder} has no config.json, so it is not a transformers model.{hint}")
    return found


def _quantization_config(folder: Path) -> Settings:
    declared = config(folder).get("quantization_config") or {}
    if not isinstance(declared, dict):
        raise ValueError(f"quantization_config in {folder / 'config.json'} must be a JSON object.")
    return declared


def stored_format(folder: Path) -> str:
    """Returns `DENSE`, or a name from the table of formats."""
    declared = _quantization_config(folder)
    for format in FORMATS.values():
        if format.container and format.container.find_files(folder) and not weight_files(folder):
            return format.name
    if declared.get("quant_method") == QUANT_METHOD:
        return NATIVE
    described = foreign.describe(folder)
    return described.format if described else DENSE


def _foreign_config(folder: Path, format: str) -> Foreign | None:
    return foreign.describe(folder) if format != DENSE and FORMATS[format].importer else None


def settings(folder: Path, format: str) -> dict[str, object]:
    """Returns the options that the config states."""
    if format == NATIVE:
        return stated(_quantization_config(folder))
    if (described := _foreign_config(folder, format)) is None:
        return {}
    return {name: getattr(described, name) for name in ("variant", "bits", "group_size", "symmetric", "act_order")}


def stated(options: Settings) -> dict[str, Any]:
    """Drops the options that are unset, or that the others leave without effect."""
    hidden = {"quant_method", "format_version"}
    if options.get("target_bits"):
        hidden.add("bits")
    if not method_traits(str(options.get("method"))).learns:
        hidden.add("tuning_steps")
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
        layers = [LayerReport(*matrix) for matrix in container.list_matrices(folder)]
        return Report(_in_natural_order(layers), format, _total_size(container.find_files(folder)))
    files = weight_files(folder)
    if not files:
        raise FileNotFoundError(f"{folder} holds no weights. Is it fully downloaded?")
    layout = None if format == DENSE else FORMATS[format].layout
    modules: dict[str, _Module] = defaultdict(dict)
    for file in files:
        if file.suffix == ".safetensors":  # a .bin file has no header to read
            _add_header(file, layout, modules)
    layers = list(_list_layers(modules, layout, _foreign_config(folder, format)))
    method = _quantization_config(folder).get("method") if format == NATIVE else format
    return Report(_in_natural_order(layers), method, _total_size(files))


def _total_size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _add_header(path: Path, layout: Layout | None, modules: dict[str, _Module]) -> None:
    """Adds a file's tensors to `modules`.

    The safetensors library takes seconds over the many tensors of a mixture of experts, so this reads its JSON.
    """
    split_key = layout.split_key if layout else split_at_last_dot
    setting_tensors = frozenset(layout.setting_tensors if layout else ())
    try:
        with open(path, "rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as file:
            data_start = 8 + int.from_bytes(file[:8], "little")
            if data_start > _MAX_HEADER_BYTES:
                raise ValueError("it is not safetensors")
            entries, data_size = json.loads(file[8:data_start]), len(file) - data_start
            entries.pop("__metadata__", None)
            for key, entry in entries.items():
                start, end = entry["data_offsets"]
                if end > data_size:
                    raise ValueError(f"it ends before {key} does")
                module, leaf = split_key(key)
                is_setting = leaf in setting_tensors and end - start <= MAX_SETTING_BYTES
                content = file[data_start + start : data_start + end] if is_setting else b""
                modules[module][leaf] = entry["dtype"], tuple(entry["shape"]), end - start, content
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is missing or damaged ({error}). Copy or download it again.") from error


def _as_header(dtype: str, shape: tuple[int, ...], size: int, content: bytes) -> Header:
    has_values = content and dtype in _STRUCT_CODES
    values = struct.unpack(f"<{prod(shape)}{_STRUCT_CODES[dtype]}", content) if has_values else ()
    return Header(_DTYPES.get(dtype, dtype), shape, values)


def _measure(name: str, module: _Module, layout: Layout, described: Foreign | None) -> tuple[Sizes, int]:
    """Returns a packed layer's sizes, and the bytes that its weight takes."""
    headers = {leaf: _as_header(*entry) for leaf, entry in module.items()}
    size = sum(size for leaf, (_, _, size, _) in module.items() if leaf not in layout.uncounted_tensors)
    return layout.measure(StoredLayer(name, headers, described)), size


def _list_layers(
    modules: Mapping[str, _Module], layout: Layout | None, described: Foreign | None
) -> Iterator[LayerReport]:
    # Most layers have the same headers as many others, and are measured only once.
    measured: dict[tuple[tuple[str, _Entry], ...], tuple[Sizes, int]] = {}
    for name, module in modules.items():
        try:
            if layout is None or not layout.is_packed(module):
                yield from _dense_matrices(name, module)
                continue
            key = tuple(module.items())
            if (found := measured.get(key)) is None:
                found = measured[key] = _measure(name, module, layout, described)
        except (TypeError, struct.error) as error:
            raise ValueError(f"The header of {name} is damaged ({error}). Copy or download it again.") from error
        sizes, size = found
        if sizes.stack_shape:  # the layer that holds a stack of experts has a prefix on the stack's name
            name = re.sub(r"packed_(?=[^.]*$)", "", name)
        shape, rounding = sizes.stack_shape or (sizes.outputs, sizes.inputs), sizes.rounding
        yield LayerReport(name, shape, size, rounding.bits, rounding.group_size, codebook=sizes.codebook)


def _dense_matrices(name: str, module: _Module) -> Iterator[LayerReport]:
    for leaf, (_, shape, size, _) in module.items():
        if sum(length > 1 for length in shape) > 1:
            yield LayerReport(name if leaf == "weight" else f"{name}.{leaf}".lstrip("."), shape, size)


@cache
def _sortable(part: str) -> str:
    return part.zfill(8) if part.isdigit() else part


def _in_natural_order(layers: Iterable[LayerReport]) -> tuple[LayerReport, ...]:
    """Sorts layers by name, with block 2 before block 10."""
    return tuple(sorted(layers, key=lambda layer: ".".join(map(_sortable, layer.name.split(".")))))
