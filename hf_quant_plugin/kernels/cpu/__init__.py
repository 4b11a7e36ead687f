"""The CPU back end. This file loads its C extension, whose source is in csrc/."""

import ctypes
import importlib
from pathlib import Path
from typing import Any

import torch

from ...tensor.codebooks import trellis
from ...tensor.scheme import TRELLIS, UNIFORM
from .codebooks import describe_codebooks

_CODEBOOK_ARGUMENTS = dict(describe_codebooks())
CODEBOOKS = (UNIFORM, TRELLIS, *_CODEBOOK_ARGUMENTS)
DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # as `hq_dtype` in csrc/kernel.h


def _load_extension() -> Any:
    extension = importlib.import_module("._cpu", __package__)
    # Running on torch's own pool, through its stable C interface, adds no threads to the process.
    folder = Path(torch.__file__).parent / "lib"
    names = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")
    library = ctypes.CDLL(next((str(folder / name) for name in names if (folder / name).exists()), names[0]))
    extension.use_pool(ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value)
    extension.use_dtypes(tuple(DTYPE_CODES))
    for name, arguments in _CODEBOOK_ARGUMENTS.items():
        extension.add_codebook(name, *arguments)
    for bits, levels in trellis.LEVELS.items():
        extension.add_trellis(bits, torch.tensor(levels, dtype=torch.int8, device="cpu"))
    return extension


try:
    _C, UNAVAILABLE = _load_extension(), None
except (ImportError, OSError, AttributeError) as error:
    _C, UNAVAILABLE = None, str(error)

ISAS: tuple[str, ...] = tuple(_C.ISAS) if _C else ()  # the instruction sets that this CPU runs, best first
FAILED_ISAS: tuple[str, ...] = tuple(_C.FAILED_ISAS) if _C else ()  # those that disagree with the portable kernel
isa = 0  # the index of the one in use
