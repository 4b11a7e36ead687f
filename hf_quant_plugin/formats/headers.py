"""A packed layer as a file's header describes it: dtypes and shapes, which can be checked without torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .settings import Foreign, Rounding

FLOATS = ("float16", "bfloat16", "float32")
INDICES = ("int32", "int64")  # a narrower type may have wrapped around
INTEGERS = (*INDICES, "int16", "int8", "uint8")
MAX_SETTING_BYTES = 4096  # a larger tensor holds no setting, and its values are not read

Shapes = Mapping[str, tuple[int, ...]]


class Header(NamedTuple):
    dtype: str  # torch's name for it, such as "int32"
    shape: tuple[int, ...]
    values: tuple[float, ...] = ()  # flattened; only for a layout's `setting_tensors`


class Sizes(NamedTuple):
    """The matrix that a packed layer holds."""

    outputs: int
    inputs: int
    rounding: Rounding  # its `group_size` is never -1
    stack_shape: tuple[int, ...] | None = None  # [experts, rows, inputs], if the layer is a stack of experts
    codebook: str = "uniform"
    block_rows: int = 1  # the outputs that share one row of scales in the file

    @property
    def groups(self) -> int:
        """The number of groups in a row."""
        return ceil_div(self.inputs, self.rounding.group_size)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def join_key(layer: str, leaf: str) -> str:
    """Returns a tensor's full name. The leaves of a bare parameter are endings of its name: "", or as "_scales"."""
    return layer + leaf if leaf[:1] in ("", "_") else f"{layer}.{leaf}"


@dataclass(frozen=True)
class StoredLayer:
    """The headers of one layer's tensors, by their leaf names. Its methods raise errors that name the tensor."""

    name: str
    headers: Mapping[str, Header]
    config: Foreign | None  # None in a native checkpoint, whose layers describe themselves

    def __contains__(self, leaf: str) -> bool:
        return leaf in self.headers

    @property
    def foreign(self) -> Foreign:
        assert self.config is not None
        return self.config

    def key(self, leaf: str) -> str:
        return join_key(self.name, leaf)

    def require(self, leaf: str, dims: int, dtypes: tuple[str, ...]) -> Header:
        """Returns the header of a tensor that must be there, and have `dims` dimensions and one of `dtypes`."""
        if leaf not in self.headers:
            raise missing_tensor(self.name, leaf)
        header = self.headers[leaf]
        if len(header.shape) != dims or 0 in header.shape:
            raise ValueError(f"{self.key(leaf)} is {list(header.shape)}; it needs {dims} dimensions, none empty.")
        self.check_dtype(leaf, dtypes)
        return header

    def require_shape(self, leaf: str, shape: tuple[int, ...], *dtypes: str) -> None:
        """Checks a tensor whose shape follows from the layer's other tensors and the config."""
        if leaf not in self.headers:
            raise missing_tensor(self.name, leaf)
        self.check_dtype(leaf, dtypes)
        if (found := self.headers[leaf].shape) != shape:
            raise ValueError(
                f"{self.key(leaf)} is {list(found)}; the rest of its layer needs {list(shape)}. "
                "The checkpoint is damaged, or its config has the wrong sizes."
            )

    def check_dtype(self, leaf: str, dtypes: tuple[str, ...]) -> None:
        """Raises if the tensor is there and has none of `dtypes`."""
        if leaf in self.headers and (found := self.headers[leaf].dtype) not in dtypes:
            expected = " or ".join(f"torch.{dtype}" for dtype in dtypes)
            raise ValueError(
                f"{self.key(leaf)} is torch.{found}; this layout has {expected}. "
                "The checkpoint is damaged, or its config names the wrong layout."
            )

    def match_rounding(self, outputs: int, inputs: int, shapes_for: Callable[[Sizes], Shapes]) -> Sizes:
        """Finds the first of the config's roundings for which `shapes_for` gives the shapes that the tensors have."""
        foreign = self.foreign
        candidates = [Sizes(outputs, inputs, rounding.fitted(inputs)) for rounding in foreign.roundings]
        for sizes in candidates:
            if not self._mismatches(shapes_for(sizes)):
                return sizes
        needed = shapes_for(candidates[0])
        leaf = self._mismatches(needed)[0]
        if leaf not in self.headers:
            raise missing_tensor(self.name, leaf)
        raise ValueError(
            f"{self.name}.{leaf} is {list(self.headers[leaf].shape)}; {foreign.format} ({foreign.variant}) at "
            f"{foreign.bits} bits in groups of {foreign.group_size} needs {list(needed[leaf])}. "
            "Are bits, group_size and layout in the config right?"
        )

    def _mismatches(self, shapes: Shapes) -> list[str]:
        return [leaf for leaf, shape in shapes.items() if leaf not in self or self.headers[leaf].shape != shape]


def missing_tensor(layer: str, leaf: str, evidence: str = "") -> ValueError:
    """`evidence` says how it is known that the tensor should be there."""
    though = f", though {evidence}" if evidence else ""
    return ValueError(
        f"{join_key(layer, leaf)} is missing from the checkpoint{though}. Are its files whole, and is its config right?"
    )
