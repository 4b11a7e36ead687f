"""A kernel that is compiled once, at its first call.

`kernel[grid](...)` would compile again for sizes that are 1 or divide by 16, and run those binaries unchecked.
It also spends longer on looking at its arguments than a decoding kernel spends on running.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor
from triton.compiler import ASTSource
from triton.language import constexpr

_POINTERS = {
    torch.uint8: "*u8",
    torch.int8: "*i8",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
}


def _type(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(map(_type, argument))
    if isinstance(argument, Tensor):
        return _POINTERS[argument.dtype]
    return {int: "i32", float: "fp32", type(None): "constexpr"}[type(argument)]


def _leaves(arguments: tuple[Any, ...], path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    for place, argument in enumerate(arguments):
        if isinstance(argument, tuple):
            yield from _leaves(argument, (*path, place))
        else:
            yield (*path, place), argument


class Binary:
    """The first call's tensors give the pointers' types. Every tensor must be contiguous, and aligned to 16 bytes."""

    def __init__(self, kernel: Any, constants: tuple[Any, ...], warps: int, stages: int = 1) -> None:
        """`constants` are the kernel's last arguments."""
        self.kernel, self.constants, self.warps, self.stages = kernel, constants, warps, stages
        self.compiled: Any = None

    def compile(self, arguments: tuple[Any, ...], target: Any) -> Any:
        types = (*_type(arguments), *["constexpr"] * len(self.constants))
        constants: dict[tuple[int, ...], Any] = {path: None for path, leaf in _leaves(arguments) if leaf is None}
        for place, value in enumerate(self.constants, len(arguments)):
            constants[place,] = tuple(map(constexpr, value)) if isinstance(value, tuple) else value
        aligned = {path: [["tt.divisibility", 16]] for path, leaf in _leaves(arguments) if isinstance(leaf, Tensor)}
        source = ASTSource(self.kernel, dict(zip(self.kernel.arg_names, types, strict=True)), constants, aligned)
        # AMD's processors have 64 KB of shared memory, which holds two stages.
        stages = min(self.stages, 2) if target.backend == "hip" else self.stages
        options = {"num_warps": self.warps, "num_stages": stages, "enable_fp_fusion": True}
        return triton.compile(source, target=target, options=options)

    def _load(self, arguments: tuple[Any, ...]) -> None:
        driver = triton.runtime.driver.active
        compiled = self.compile(arguments, driver.get_current_target())
        self._run = compiled.run  # which loads it onto the current device
        self._stream = partial(driver.get_current_stream, driver.get_current_device())
        # The last three are for Triton's launch hooks, which take longer to serve than the launch itself.
        self._handles = (compiled.function, compiled.packed_metadata, None, None, None)
        self.compiled = compiled

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        """Launches on the current stream. The current device must be that of the first call."""
        if self.compiled is None:
            self._load(arguments)
        self._run(*grid, self._stream(), *self._handles, *arguments, *self.constants)
