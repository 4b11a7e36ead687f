"""What a kernel is compiled for, and the rules that choose a kernel and its tiles.

The numbers come from the compiled code's registers and instructions. None has been tuned on a GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ...tensor.scheme import TRELLIS, UNIFORM
from .codebooks import FORMULAS, CodebookTensors, Decoding, Pointer, decoding_of

MAX_GEMV_ROWS = 4
# Each row unpacks the weight again. From the third row on, that only pays while a launch costs as much.
MAX_GEMV_WORK = 1 << 26
# The dot kernel unpacks the weight for every 64 rows, which costs less than writing it out and reading it back.
MAX_DOT_ROWS = 256
MAX_SPLITS = 8
PROGRAMS_PER_PROCESSOR = 3


class ExtraForm(NamedTuple):
    """One of a codebook's extra tensors."""

    name: str
    dtype: torch.dtype
    columns: int


class Form(NamedTuple):
    """All that a kernel is told about a layer when it is compiled. Its height and gain come at run time."""

    in_features: int
    bits: int
    group_size: int
    scale: torch.dtype
    zero_point: torch.dtype | None
    has_input_scale: bool
    has_bias: bool
    codebook: str = UNIFORM
    extra: tuple[ExtraForm, ...] = ()

    @property
    def run(self) -> int:
        """The largest power of two such that no aligned run of that many codes crosses a group."""
        return 1 << 30 if self.group_size >= self.in_features else self.group_size & -self.group_size

    @property
    def window(self) -> int:
        """How many codes are read as one integer."""
        return min(self.run, 8 if self.bits <= 4 else 4)

    @property
    def is_regular(self) -> bool:
        """Whether windows are whole integers in memory, and several share a scale."""
        return self.window * self.bits in (8, 16, 32) and self.run >= 4 * self.window

    @property
    def per_thread(self) -> int:
        """How many codes of an output one thread loads at once."""
        return self.window * (4 if self.is_regular else 1)


class Layer(NamedTuple):
    """The rest of a layer. `qweight` stands in for a tensor that it lacks, since Triton 3.6 takes no None here."""

    qweight: Pointer
    scale: Pointer
    zero_point: Pointer
    input_scale: Pointer
    bias: Pointer
    height: int  # its outputs, or one expert's
    gain: float
    codebook: CodebookTensors | tuple[()] = ()


Launch = Callable[..., None]  # writes into the tensors that it is given
ToPointer = Callable[[Tensor], Pointer]


class Kernel(Protocol):
    """A variant that can be launched."""

    def prepare(self, heights: tuple[int, ...], rows: int, pointer: ToPointer, experts: int = 0) -> Launch:
        """Works out all that the sizes decide, so that a launch need not."""


class Card(NamedTuple):
    """What a GPU's generation means for the kernels. The defaults suit an A100, an H100 and an MI300."""

    processors: int
    has_tensor_cores: bool = True  # that Triton can use
    gemv_outputs: int = 8
    dot_inputs: int = 128

    @staticmethod
    def of(processors: int, major: int, minor: int, is_amd: bool) -> "Card":
        """On the other cards, those tiles take all of a thread's registers, or spill."""
        if is_amd:
            return Card(processors) if major == 9 else Card(processors, major > 10, gemv_outputs=4, dot_inputs=64)
        is_for_servers = major in (8, 9, 10) and minor == 0
        return Card(processors, major >= 8, gemv_outputs=8 if is_for_servers else 4)


class Tiles(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int = 1


class Variant(NamedTuple):
    """One compiled kernel. It is checked before its first use on each device."""

    kernel: str  # "gemv", "dot" or "dense"
    dtype: torch.dtype
    forms: tuple[Form, ...]  # of layers that share an input
    tiles: Tiles
    activation: str | None = None  # makes one output of two layers: activation(first) * second
    split: bool = False  # programs share out the inputs, and a second kernel adds up their sums
    indexed: bool = False  # an index names each row's expert, or the rows to look up


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def _has_dot(dtype: torch.dtype, card: Card) -> bool:
    """Tensor cores would round fp32. Without them the kernel spills its registers."""
    return card.has_tensor_cores and dtype != torch.float32


def for_products(
    dtype: torch.dtype,
    forms: tuple[Form, ...],
    heights: tuple[int, ...],
    rows: int,
    activation: str | None,
    card: Card,
) -> Variant | None:
    """Chooses a kernel for some products. Returns None where it is better to dequantize and let torch multiply."""
    has_dot = _has_dot(dtype, card)
    work = rows * sum(heights) * forms[0].in_features
    if rows <= MAX_GEMV_ROWS and (rows <= 2 or work <= MAX_GEMV_WORK or not has_dot):
        return gemv(dtype, forms, card)._replace(activation=activation)
    if rows > MAX_DOT_ROWS or not has_dot:
        return None
    variant = dot(dtype, forms, rows, card)
    split = activation is not None or splits(variant, heights, rows, card.processors) > 1
    return variant._replace(activation=activation, split=split)


def for_experts(dtype: torch.dtype, form: Form, rows: int, experts: int, card: Card) -> Variant:
    """Chooses a kernel for a stack of experts. Sorting rows by expert pays once several rows share each."""
    if rows <= 2 * experts or not _has_dot(dtype, card):
        return gemv(dtype, (form,), card)._replace(indexed=True)
    return dot(dtype, (form,), ceil_div(rows, experts), card)._replace(indexed=True)


def gemv(dtype: torch.dtype, forms: tuple[Form, ...], card: Card) -> Variant:
    """A thread takes a few windows of several outputs, so that each input it prepares is used several times."""
    size = forms[0].in_features
    per_warp = 32 * min(form.per_thread for form in forms)
    most = (4, 2) if all(form.is_regular for form in forms) else (8, 4, 2)
    # As many warps as leave little of the last step empty.
    warps = next((count for count in most if -size % (count * per_warp) <= size // 4), 1)
    has_table = any(_decoding(form).has_table for form in forms)  # decoding one takes more registers
    outputs = 4 if has_table else card.gemv_outputs
    return Variant("gemv", dtype, forms, Tiles(1, outputs, warps * per_warp, warps))


def dot(dtype: torch.dtype, forms: tuple[Form, ...], rows: int, card: Card) -> Variant:
    inputs = min(card.dot_inputs, *(128 if form.is_regular else max(16, 8 * form.window) for form in forms))
    if rows > 32:  # the sums take the registers that a longer step would
        return Variant("dot", dtype, forms, Tiles(64, 64, min(card.dot_inputs // 2, inputs), 4, 3))
    return Variant("dot", dtype, forms, Tiles(16 if rows <= 16 else 32, 64, inputs, 4, 3))


def dense(dtype: torch.dtype, form: Form, indexed: bool) -> Variant:
    return Variant("dense", dtype, (form,), Tiles(1, 8, 64 * form.window, 4), indexed=indexed)


def splits(variant: Variant, heights: tuple[int, ...], rows: int, processors: int) -> int:
    """Returns into how many parts to cut the inputs, so that one wave of programs fills the device."""
    tiles = variant.tiles
    programs = ceil_div(rows, tiles.rows) * sum(ceil_div(height, tiles.outputs) for height in heights)
    enough_steps = variant.forms[0].in_features // (4 * tiles.inputs)
    return max(1, min(MAX_SPLITS, PROGRAMS_PER_PROCESSOR * processors // programs, enough_steps))


@dataclass(frozen=True)
class Reading:
    """How a kernel reads one layer: in steps, which hold chunks, which hold windows. Each is a number of codes."""

    inputs: int
    bits: int
    group_size: int
    step: int
    chunk: int  # has one scale
    window: int
    has_zero_point: bool
    has_input_scale: bool
    has_bias: bool
    decoding: Decoding


def _decoding(form: Form) -> Decoding:
    if form.codebook == UNIFORM:
        return Decoding()
    if form.codebook == TRELLIS:
        return Decoding("trellis")
    supers = next((each.columns for each in form.extra if each.name == "super_scale"), 0)
    return decoding_of(FORMULAS[form.codebook], supers)


def readings(variant: Variant) -> tuple[Reading, ...]:
    step = variant.tiles.inputs

    def reading(form: Form) -> Reading:
        chunk = form.per_thread if variant.kernel == "gemv" else min(form.run, step)
        has = (form.zero_point is not None, form.has_input_scale, form.has_bias)
        return Reading(form.in_features, form.bits, form.group_size, step, chunk, form.window, *has, _decoding(form))

    return tuple(map(reading, variant.forms))
