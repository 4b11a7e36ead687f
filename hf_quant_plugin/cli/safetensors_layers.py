"""Lists the matrices in safetensors files, from their headers alone. It imports no torch."""

import json
import mmap
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from pathlib import Path

from ..formats.headers import MAX_SETTING_BYTES, Header, Sizes, StoredLayer, join_key
from ..formats.interface import Layout, split_at_last_dot
from ..formats.settings import Foreign
from ..reports.layer_table import LayerReport

_MAX_HEADER_BYTES = 100_000_000  # as in safetensors
# safetensors' name for a dtype -> torch's.
_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BF16": "bfloat16", "BOOL": "bool", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
    "F8_E8M0": "float8_e8m0fnu",
}
_STRUCT_CODES = {"BOOL": "?", "U8": "B", "I8": "b", "I16": "h", "I32": "i", "I64": "q", "F32": "f"}

# A tensor in a file: its dtype, its shape, its size in bytes, and its content if that is a setting. This is a plain
# tuple because a mixture of experts has tens of thousands, and named ones take several times as long to make.
_Entry = tuple[str, tuple[int, ...], int, bytes]
_Module = dict[str, _Entry]  # by leaf name


def list_layers(files: Sequence[Path], layout: Layout | None, described: Foreign | None) -> list[LayerReport]:
    """Returns each packed or dense matrix in these files. `layout` is None for a dense checkpoint."""
    modules: dict[str, _Module] = defaultdict(dict)
    for file in files:
        if file.suffix == ".safetensors":  # a .bin file has no header to read
            _add_header(file, layout, modules)
    return list(_describe_modules(modules, layout, described))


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


def _dtype_of(entry: _Entry) -> str:
    return _DTYPES.get(entry[0], entry[0])


def _as_header(dtype: str, shape: tuple[int, ...], size: int, content: bytes) -> Header:
    has_values = content and dtype in _STRUCT_CODES
    values = struct.unpack(f"<{prod(shape)}{_STRUCT_CODES[dtype]}", content) if has_values else ()
    return Header(_DTYPES.get(dtype, dtype), shape, values)


def _measure(name: str, module: _Module, layout: Layout, described: Foreign | None) -> tuple[Sizes, int]:
    """Returns a packed layer's sizes, and the bytes that its weight takes."""
    headers = {leaf: _as_header(*entry) for leaf, entry in module.items()}
    size = sum(size for leaf, (_, _, size, _) in module.items() if leaf not in layout.uncounted_tensors)
    return layout.measure(StoredLayer(name, headers, described)), size


def _describe_modules(
    modules: Mapping[str, _Module], layout: Layout | None, described: Foreign | None
) -> Iterator[LayerReport]:
    # Most layers have the same headers as many others, and are measured only once.
    measured: dict[tuple[tuple[str, _Entry], ...], tuple[Sizes, int]] = {}
    for name, module in modules.items():
        try:
            if layout is None or not layout.is_packed(module, _dtype_of):
                yield from _list_dense_matrices(name, module)
                continue
            key = tuple(module.items())
            if (found := measured.get(key)) is None or layout.measures_by_name:
                found = measured[key] = _measure(name, module, layout, described)
        except (TypeError, struct.error) as error:
            raise ValueError(f"The header of {name} is damaged ({error}). Copy or download it again.") from error
        sizes, size = found
        if sizes.stack_shape:  # the layer that holds a stack of experts has a prefix on the stack's name
            name = re.sub(r"packed_(?=[^.]*$)", "", name)
        shape, rounding = sizes.stack_shape or (sizes.outputs, sizes.inputs), sizes.rounding
        yield LayerReport(name, shape, size, rounding.bits, rounding.group_size, codebook=sizes.codebook)


def _list_dense_matrices(name: str, module: _Module) -> Iterator[LayerReport]:
    for leaf, (_, shape, size, _) in module.items():
        if sum(length > 1 for length in shape) > 1:
            yield LayerReport(name if leaf == "weight" else join_key(name, leaf).lstrip("."), shape, size)
