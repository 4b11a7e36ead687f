"""ggml's types of tensor, and the scheme that holds each without loss."""

from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from ...tensor.scheme import Scheme

FLOAT_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
EXACT_SCHEMES = {
    "Q4_0": Scheme(4, 32, True),
    "Q4_1": Scheme(4, 32, True, "affine"),
    "Q5_0": Scheme(5, 32, True),
    "Q5_1": Scheme(5, 32, True, "affine"),
    "Q8_0": Scheme(8, 32, True),
    "Q2_K": Scheme(2, 16, True, "q2_k"),
    "Q3_K": Scheme(3, 16, True, "q3_k"),
    "Q4_K": Scheme(4, 32, True, "q4_k"),
    "Q5_K": Scheme(5, 32, True, "q5_k"),
    "Q6_K": Scheme(6, 16, True, "q6_k"),
    "IQ4_NL": Scheme(4, 32, True, "iq4_nl"),
    "IQ4_XS": Scheme(4, 32, True, "iq4_xs"),
    "MXFP4": Scheme(4, 32, True, "mxfp4"),
    "NVFP4": Scheme(4, 16, True, "nvfp4"),
    "TQ1_0": Scheme(2, 256),
    "TQ2_0": Scheme(2, 256),
    "Q1_0": Scheme(1, 128, True),
}
FALLBACK_SCHEME = Scheme(8, 32, True)  # what any other type is rounded to


class BlockType(NamedTuple):
    name: str  # such as "Q4_K"
    values: int  # in a block
    bytes: int  # in a block

    @property
    def is_float(self) -> bool:
        return self.name in FLOAT_DTYPES

    @property
    def scheme(self) -> Scheme:
        """How a quantized type is held in memory."""
        return EXACT_SCHEMES.get(self.name, FALLBACK_SCHEME)

    def size_of(self, values: int) -> int:
        """Returns the bytes that a whole number of blocks take."""
        return values // self.values * self.bytes


def import_gguf() -> ModuleType:
    try:
        return import_module("gguf")
    except ImportError as error:
        raise ImportError("GGUF needs the gguf package: pip install 'hf_quant_plugin[gguf]'") from error


def known_types() -> dict[int, BlockType]:
    """Returns the types that the gguf package knows, by their numbers in a file."""
    return {kind.value: BlockType(kind.name, *sizes) for kind, sizes in import_gguf().GGML_QUANT_SIZES.items()}


def type_named(name: str) -> BlockType:
    gguf = import_gguf()
    return BlockType(name, *gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]])
