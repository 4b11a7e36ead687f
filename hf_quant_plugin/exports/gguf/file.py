"""Writes a GGUF file with the gguf package, a few rows at a time."""

from collections import Counter
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ...formats.gguf.block_types import import_gguf
from .contents import FileContents, FileTensor, size_of

# These describe the file that the metadata came from, and not this one.
_OUTDATED_KEYS = ("general.architecture", "general.alignment", "general.file_type", "split.", "quantize.")
# llama.cpp's name for a file that is mostly of one type, or that has one of our mixes, where the two differ.
_FILE_TYPES = {"Q2_K_M": "Q2_K", "Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S", "MXFP4": "MXFP4_MOE"}


class _Stream:
    """Has what `GGUFWriter.write_tensor_data` uses of an array, so that no whole tensor is ever in memory."""

    def __init__(self, tensor: FileTensor) -> None:
        self.tensor, self.nbytes = tensor, size_of(tensor)

    def tofile(self, file: BinaryIO) -> None:
        written = sum(file.write(part.numpy().data) for part in self.tensor.encode())
        assert written == self.nbytes, self.tensor.name


def name_file_type(contents: FileContents, mix: str | None) -> str:
    """Returns a name such as "Q4_K_M": that of the mix, or else of the type that takes most of the blocks' bytes."""
    sizes: Counter[str] = Counter()
    for tensor in contents.tensors:
        if not tensor.type.is_float:
            sizes[tensor.type.name] += size_of(tensor) if "blk." in tensor.name else 1
    name = mix.upper() if mix else max(sizes, key=sizes.__getitem__, default="F16")
    return _FILE_TYPES.get(name, name)


def write_file(contents: FileContents, path: Path, file_type: str) -> None:
    gguf = import_gguf()
    writer = gguf.GGUFWriter(path, contents.metadata["general.architecture"])
    for key, value in {**contents.metadata, "general.quantization_version": gguf.GGML_QUANT_VERSION}.items():
        if key.startswith(_OUTDATED_KEYS) or value == []:  # the writer refuses an empty array
            continue
        usual = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, *map(gguf.GGUFValueType, contents.value_types.get(key, [usual])))
    if (known := gguf.LlamaFileType.__members__.get(f"MOSTLY_{file_type}")) is not None:
        writer.add_file_type(known)
    for tensor in contents.tensors:
        kind = gguf.GGMLQuantizationType[tensor.type.name]
        # Any dtype but uint8 tells the writer that the shape counts values, and not bytes.
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size_of(tensor), raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in contents.tensors:
            writer.write_tensor_data(_Stream(tensor))
    finally:
        writer.close()
