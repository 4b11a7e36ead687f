"""Looks up a model's settings in a GGUF header, and checks each as it is read."""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from .header import Header, TensorInfo, Value

_Default = TypeVar("_Default")
_MAX_SIZE = 1 << 31


@dataclass(frozen=True)
class Metadata:
    """Keys are given without the architecture's name, which starts each of them in the file."""

    header: Header

    def get(self, key: str) -> Value | None:
        return self.header.metadata.get(f"{self.header.architecture}.{key}")

    def invalid(self, key: str, need: str) -> ValueError:
        found = "missing" if self.get(key) is None else f"{self.get(key)!r:.60}"
        return ValueError(
            f"{self.header.architecture}.{key} in {self.header.paths[0]} is {found}; it must be {need}. "
            "The file is damaged, or is of a model that transformers cannot run."
        )

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = _MAX_SIZE) -> int:
        """Returns a whole number, which must be there unless it has a default."""
        value = default if self.get(key) is None else self.get(key)
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"a whole number from {least} to {most:,}")
        return value

    def sizes(self, key: str, count: int) -> list[int]:
        """Returns `count` whole numbers, such as one for each block. The file may give one for all."""
        value = self.get(key)
        values = value if isinstance(value, list) else [value] * count
        sizes = [int(each) for each in values if isinstance(each, int) and 0 <= each <= _MAX_SIZE]
        if not len(sizes) == len(values) == count:
            raise self.invalid(key, f"{count} whole numbers")
        return sizes

    def number(self, key: str, default: _Default) -> float | _Default:
        """Returns a float that is not negative. It gets its shortest form, such as 1e-05 for the nearest float32."""
        value = self.get(key)
        if value is None:
            return default
        if not isinstance(value, int | float) or not 0 <= value <= np.finfo(np.float32).max.item():
            raise self.invalid(key, "a finite number that is not negative")
        return float(str(np.float32(value)))

    def has(self, ending: str) -> bool:
        """Whether there is a tensor with this name, in any block or outside them."""
        return any(f".{name}".endswith(f".{ending}") for name in self.header.tensors)

    def shape(self, name: str, axes: int) -> tuple[int, ...]:
        tensor = self._tensor(name)
        if len(tensor.shape) != axes:
            raise ValueError(f"{name} in {tensor.path} is {list(tensor.shape)}; it must have {axes} axes.")
        return tensor.shape

    def factors(self, name: str, count: int) -> list[float]:
        """Returns the values of a small tensor of positive numbers, such as those that scale rotary frequencies."""
        tensor = self._tensor(name)
        if tensor.type.name == "F32" and tensor.shape == (count,):
            values: list[float] = np.fromfile(tensor.path, "<f4", count, offset=tensor.start).tolist()
            if all(0 < value < math.inf for value in values):
                return values
        raise ValueError(f"{name} in {tensor.path} must be {count} positive F32 values. The file is damaged.")

    def _tensor(self, name: str) -> TensorInfo:
        if name not in self.header.tensors:
            raise ValueError(f"{self.header.paths[0]} has no {name}. It is damaged, or is not a whole language model.")
        return self.header.tensors[name]
