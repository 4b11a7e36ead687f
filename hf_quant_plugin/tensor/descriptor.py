"""What a checkpoint stores as `<layer>.weight`: all that the shapes of the packed tensors leave open.

In format 1 it is four int32. In format 2 it is the bytes of a JSON object. This file imports no torch.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from .scheme import UNIFORM

MAX_BYTES = 1024


class Descriptor(NamedTuple):
    out_features: int
    in_features: int
    bits: int
    group_size: int
    codebook: str = UNIFORM
    tensors: tuple[str, ...] | None = None  # the names of the layer's packed tensors; format 1 does not list them

    @property
    def sizes(self) -> list[int]:
        """The whole of format 1's descriptor."""
        return [self.out_features, self.in_features, self.bits, self.group_size]

    def to_json(self) -> bytes:
        return json.dumps(self._asdict(), separators=(",", ":")).encode()


def is_descriptor(dtype: str, shape: Sequence[int]) -> bool:
    """Whether a tensor has the form of one. `dtype` is torch's name, such as "int32"."""
    return len(shape) == 1 and ((dtype, shape[0]) == ("int32", 4) or (dtype == "uint8" and shape[0] <= MAX_BYTES))


def not_a_descriptor(name: str) -> ValueError:
    return ValueError(f"{name} is missing or is not the descriptor of a packed layer. Is the file whole?")


def parse_descriptor(name: str, dtype: str, values: Sequence[int]) -> Descriptor:
    """Reads the values of the tensor called `name`, in either format."""
    if not is_descriptor(dtype, [len(values)]):
        raise not_a_descriptor(name)
    if dtype == "int32":
        out_features, in_features, bits, group_size = values
        return Descriptor(out_features, in_features, bits, group_size)
    try:
        fields = json.loads(bytes(values))
        found = Descriptor(**{**fields, "tensors": tuple(map(str, fields["tensors"]))})
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise not_a_descriptor(name) from error
    are_sizes = all(type(size) is int and size > 0 for size in found.sizes)
    if not are_sizes or found.bits > 8 or found.group_size > found.in_features or not isinstance(found.codebook, str):
        raise not_a_descriptor(name)
    return found
