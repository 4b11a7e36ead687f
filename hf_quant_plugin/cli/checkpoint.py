"""What a checkpoint holds, from its config and its files' headers alone. It imports no torch."""

import json
import mmap
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from ..formats import foreign
from ..methods import method_traits
from ..reports.layer_table import LayerReport, Report

_ONNX_FILE = "model.onnx"
_MAX_HEADER_BYTES = 100_000_000  # as in safetensors
_NUMBERS = {"U8": "B", "I8": "b", "I16": "h", "I32": "i", "I64": "q", "F32": "f"}


class _Stored(NamedTuple):
    """A tensor in a file."""

    shape: list[int]
    dtype: str
    bits: int
    file: mmap.mmap
    start: int

    def read(self) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{prod(self.shape)}{_NUMBERS[self.dtype]}", self.file, self.start)


def _header(path: Path) -> Iterator[tuple[str, _Stored]]:
    """The safetensors library takes seconds over the many tensors of a mixture of experts, so this reads its JSON."""
    try:
        with open(path, "rb") as opened:
            file = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        if (data := 8 + int.from_bytes(file[:8], "little")) > _MAX_HEADER_BYTES:
            raise ValueError("it is not safetensors")
        for key, entry in json.loads(file[8:data]).items():
            if key != "__metadata__":
                start, end = entry["data_offsets"]
                if data + end > len(file):
                    raise ValueError(f"it ends before {key} does")
                yield key, _Stored(entry["shape"], entry["dtype"], 8 * (end - start), file, data + start)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is missing or damaged ({error}). Copy or download it again.") from error


_Tensors = Mapping[str, _Stored]
_Sizes = tuple[int, int, int, int]  # out, in, bits, group_size


def _native(tensors: _Tensors, _: Any) -> _Sizes:
    return tensors["weight"].read()


def _gptq(tensors: _Tensors, described: Any) -> _Sizes:
    groups, out = tensors["scales"].shape
    bits = tensors["qzeros"].bits // (groups * out)
    inputs = tensors["g_idx"].shape[0] if "g_idx" in tensors else tensors["qweight"].bits // (out * bits)
    return out, inputs, bits, _group_size(inputs, groups, described)


def _awq(tensors: _Tensors, described: Any) -> _Sizes:
    rows, words = tensors["qweight"].shape
    out, inputs = (rows, 8 * words) if described.variant == "gemv" else (8 * words, rows)
    return out, inputs, 4, described.group_size if described.group_size > 0 else inputs


def _hqq(tensors: _Tensors, _: Any) -> _Sizes:
    out, inputs = tensors["shape"].read()
    return out, inputs, round(tensors["nbits"].read()[0]), out * inputs // prod(tensors["scale"].shape)


def _compressed_tensors(tensors: _Tensors, described: Any) -> _Sizes:
    out, inputs = tensors["weight_shape"].read()
    bits = tensors["weight_packed"].bits // (out * inputs)
    return out, inputs, bits, _group_size(inputs, tensors["weight_scale"].shape[-1], described)


def _group_size(inputs: int, groups: int, described: Any) -> int:
    """The last group may be short, so the shapes leave a range, and the config says where in it."""
    listed = (size for _, size, _ in described.roundings if 0 < size < inputs)
    return next((size for size in listed if -(-inputs // size) == groups), -(-inputs // groups))


# For each format: the tensor that marks a packed layer, and how to get its sizes.
_LAYOUTS: dict[str, tuple[str, Callable[[_Tensors, Any], _Sizes]]] = {
    "native": ("qweight", _native),
    "gptq": ("qweight", _gptq),
    "awq": ("qweight", _awq),
    "hqq": ("W_q", _hqq),
    "compressed-tensors": ("weight_packed", _compressed_tensors),
}


def config(folder: Path) -> Mapping[str, Any]:
    if (found := foreign.read_settings(folder / "config.json")) is None:
        hint = " It holds an adapter: merge that into its model." if (folder / "adapter_config.json").exists() else ""
        raise FileNotFoundError(f"{folder} has no config.json, so it is not a transformers model.{hint}")
    return found


def stored_format(folder: Path) -> str:
    """`"dense"`, or one of the names that `--format` takes."""
    declared = _declared(folder)
    if (folder / _ONNX_FILE).is_file() and not weight_files(folder):
        return "onnx"
    if declared.get("quant_method") == foreign.NATIVE:
        return "native"
    described = foreign.describe(folder)
    return described.format if described else "dense"


def _declared(folder: Path) -> dict[str, Any]:
    declared = config(folder).get("quantization_config") or {}
    if not isinstance(declared, dict):
        raise ValueError(f"quantization_config in {folder / 'config.json'} must be a JSON object.")
    return declared


def settings(folder: Path, format: str) -> dict[str, Any]:
    """The options that the config states."""
    if format in ("dense", "onnx"):
        return {}
    if format == "native":
        return stated(_declared(folder))
    described = foreign.describe(folder)
    return {name: getattr(described, name) for name in ("variant", "bits", "group_size", "symmetric", "act_order")}


def stated(options: Mapping[str, Any]) -> dict[str, Any]:
    """Without the ones that are unset, or that mean nothing beside the others."""
    idle = {"quant_method", "format_version"}
    idle |= {"bits"} if options.get("target_bits") else set()
    idle |= set() if method_traits(str(options.get("method"))).learns else {"tuning_steps"}
    return {key: value for key, value in options.items() if key not in idle and value not in (None, [], (), "")}


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load. A folder may hold the same weights in several forms."""
    for single in ("model.safetensors", "pytorch_model.bin"):
        if (folder / single).is_file():
            return [folder / single]
        if (index := folder / f"{single}.index.json").is_file():
            return [
                folder / name
                for name in sorted(set((foreign.read_settings(index) or {}).get("weight_map", {}).values()))
            ]
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*model*.bin"))


def read(folder: Path, format: str) -> Report:
    """`bytes` counts the files, and each layer's counts its tensors as they are stored."""
    if format == "onnx":
        size = sum(path.stat().st_size for path in folder.glob(f"{_ONNX_FILE}*"))
        return Report(_in_order(_onnx_layers(folder / _ONNX_FILE)), format, size)
    files = weight_files(folder)
    if not files:
        raise FileNotFoundError(f"{folder} holds no weights. Is it fully downloaded?")
    modules: dict[str, dict[str, _Stored]] = defaultdict(dict)
    for file in (file for file in files if file.suffix == ".safetensors"):  # a .bin file has no header to read
        for key, tensor in _header(file):
            module, _, leaf = key.rpartition(".")
            modules[module][leaf] = tensor
    described = None if format in ("dense", "native") else foreign.describe(folder)
    layers = [layer for name, tensors in modules.items() for layer in _layers(name, tensors, format, described)]
    method = _declared(folder).get("method") if format == "native" else format
    return Report(_in_order(layers), method, sum(file.stat().st_size for file in files))


@cache
def _sortable(part: str) -> str:
    return part.zfill(8) if part.isdigit() else part


def _in_order(layers: Iterable[LayerReport]) -> tuple[LayerReport, ...]:
    return tuple(sorted(layers, key=lambda layer: ".".join(map(_sortable, layer.name.split(".")))))


def _layers(name: str, tensors: _Tensors, format: str, described: Any) -> Iterator[LayerReport]:
    marker, sizes = _LAYOUTS.get(format, ("", _native))
    if marker in tensors:
        try:
            *shape, bits, group_size = sizes(tensors, described)
            if "layout" in tensors:  # a stack of experts
                name, shape = re.sub(r"packed_(?=[^.]*$)", "", name), list(tensors["layout"].read()[:3])
        except (KeyError, ValueError, TypeError, ZeroDivisionError, struct.error) as error:
            raise ValueError(f"{name} is not stored as the {format} format requires ({error!r}).") from error
        size = sum(tensor.bits for leaf, tensor in tensors.items() if leaf not in ("bias", "weight", "layout")) // 8
        yield LayerReport(name, tuple(shape), size, bits, group_size)
        return
    for leaf, tensor in tensors.items():
        if sum(size > 1 for size in tensor.shape) > 1:
            yield LayerReport(
                name if leaf == "weight" else f"{name}.{leaf}".lstrip("."), tuple(tensor.shape), tensor.bits // 8
            )


def _onnx_layers(file: Path) -> Iterator[LayerReport]:
    try:
        import onnx
    except ImportError as error:
        raise ImportError("Reading an ONNX graph needs onnx: pip install onnx") from error
    graph = onnx.load(file, load_external_data=False).graph
    packed = {node.name.partition("/")[0]: given for node in graph.node if "bits" in (given := _attributes(node))}
    modules: dict[str, list[Any]] = defaultdict(list)
    for tensor in graph.initializer:
        modules[tensor.name.rpartition(".")[0] or tensor.name].append(tensor)
    for name, tensors in modules.items():
        sizes = [prod(each.dims) * onnx.helper.tensor_dtype_to_np_dtype(each.data_type).itemsize for each in tensors]
        largest = tensors[sizes.index(max(sizes))]
        if name in packed:
            given, codes = packed[name], next(each for each in tensors if each.name.endswith(".qweight"))
            shape = codes.dims[0], given.get("K", prod(codes.dims[1:]) * 8 // given["bits"])
            yield LayerReport(name, shape, sum(sizes), given["bits"], given["block_size"])
        elif sum(size > 1 for size in largest.dims) > 1:
            yield LayerReport(name, tuple(largest.dims), max(sizes))


def _attributes(node: Any) -> dict[str, int]:
    return {each.name: each.i for each in node.attribute}
