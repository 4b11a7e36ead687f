"""The table of formats. Each is a file in this folder that defines `FORMAT`; interface.py says what that holds.

Importing the table imports neither torch nor transformers, so that `hf-quant --help` and `inspect` answer at once.
"""

from collections.abc import Sequence
from difflib import get_close_matches
from importlib import import_module

from .interface import Exporter, Format, Importer

_FILES = [
    "native_layout",
    "compressed_tensors",
    "gptq",
    "awq",
    "hqq",
    "bitsandbytes",
    "fp8",
    "modelopt",
    "mxfp4",
    "mlx",
    "auto_round",
    "onnx",
    "gguf",
]
FORMATS: dict[str, Format] = {
    format.name: format for format in (import_module(f"{__name__}.{file}").FORMAT for file in _FILES)
}
NATIVE = "native"  # the format that `save_pretrained` writes


def importers() -> dict[str, Importer]:
    """Returns the formats of other libraries that `from_pretrained` opens."""
    return {name: format.importer for name, format in FORMATS.items() if format.importer}


def exporters() -> dict[str, Exporter]:
    """Returns the formats that `export` writes."""
    return {name: format.exporter for name, format in FORMATS.items() if format.exporter}


def writable_formats() -> list[str]:
    """Returns the names that `--format` takes."""
    return [NATIVE, *exporters()]


def resolve_format(option: str, value: object, names: Sequence[str]) -> str:
    """Returns the one of `names` that the user wrote, in any letter case."""
    name = str(value).lower().replace("_", "-")
    if name not in names:
        hint = "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, names, n=1))
        raise ValueError(f"{option} is {value!r}; it must be one of {', '.join(names)}.{hint}")
    return name
