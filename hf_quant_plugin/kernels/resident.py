"""A weight as a layer holds it in memory."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tensor.codebooks import CODEBOOKS
from ..tensor.weight import EXTRA_TENSORS, KERNEL_TENSORS, QuantWeight

# How a torch op declares a weight. `op_arguments` and `from_op_arguments` convert to and from this order.
OP_SCHEMA = ", ".join(
    [f"Tensor? {name}" for name in KERNEL_TENSORS]
    + ["int out_features", "int in_features", "int bits", "int group_size", "float gain", "str codebook"]
)


class Layout(Enum):
    """How a weight's tensors are arranged."""

    STREAM = "stream"  # a checkpoint's: `qweight` is [out, words], with one bit stream for each row
    TILES = "tiles"  # the CPU kernel's: `qweight` is [tiles, blocks, bits, 8], as cpu/csrc/kernel.h describes
    # Those of torch's own products, which aten/layouts.py describes. Only `qweight` differs from a checkpoint's.
    FRAGMENTS = "fragments"  # it has five axes, and the first is tiles of eight rows
    SIGNED = "signed"  # it is int8 [out, in]


_BY_AXES = {4: Layout.TILES, 5: Layout.FRAGMENTS}


def layout_of(qweight: Tensor) -> Layout:
    """Reads the layout from the codes themselves.

    A layer cannot remember it, as accelerate, FSDP2 and `functional_call` swap tensors without telling the layer.
    """
    if qweight.dtype is torch.int8:
        return Layout.SIGNED
    return _BY_AXES.get(qweight.ndim, Layout.STREAM)


class ResidentWeight(NamedTuple):
    """The tensors of a `QuantWeight` in a back end's layout, with the sizes that their shapes do not tell.

    Floats are held as bytes (see `as_bytes`), unless they come straight from a file.
    An `input_order` is not here, since the layer applies it.
    """

    qweight: Tensor
    scale: Tensor
    zero_point: Tensor | None
    input_scale: Tensor | None
    extra: Mapping[str, Tensor]
    out_features: int
    in_features: int
    bits: int
    group_size: int
    gain: float  # multiplies the whole weight, and is not saved
    codebook: str
    layout: Layout

    @property
    def is_tiled(self) -> bool:
        return self.layout is Layout.TILES

    @property
    def shares_scales(self) -> bool:
        """See `QuantWeight.shares_scales`."""
        return self.layout is Layout.STREAM and self.scale.shape[0] != self.out_features

    def tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that are present, by name."""
        found = {"qweight": self.qweight, "scale": self.scale, "zero_point": self.zero_point, **self.extra}
        found["input_scale"] = self.input_scale
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "ResidentWeight":
        """Returns a copy in which `tensors`, in the same layout, replace those of the same names."""
        found = {**self.tensors(), **tensors}
        return self._replace(
            qweight=found["qweight"],
            scale=found["scale"],
            zero_point=found.get("zero_point"),
            input_scale=found.get("input_scale"),
            extra={name: found[name] for name in self.extra},
        )

    def typed_tensors(self) -> dict[str, Tensor]:
        """Returns `tensors()`, with the floats that are held as bytes viewed as floats again."""
        codebook = CODEBOOKS[self.codebook]
        specs = {"scale": codebook.scale, **codebook.extra_tensors}
        floats = {"input_scale", *(name for name, spec in specs.items() if spec.dtypes[0].is_floating_point)}
        # A zero point may be either. As bytes, a float has one axis more than the groups have.
        if self.zero_point is not None and self.zero_point.ndim > (3 if self.is_tiled else 2):
            floats.add("zero_point")
        return {name: as_floats(tensor) if name in floats else tensor for name, tensor in self.tensors().items()}

    def op_tensors(self) -> list[Tensor | None]:
        tensors = self.tensors()
        return [tensors.get(name) for name in KERNEL_TENSORS]

    def op_arguments(self) -> tuple[Tensor | int | float | str | None, ...]:
        sizes = (self.out_features, self.in_features, self.bits, self.group_size)
        return (*self.op_tensors(), *sizes, self.gain, self.codebook)


def from_op_arguments(arguments: Sequence[Any]) -> ResidentWeight:
    """The inverse of `ResidentWeight.op_arguments`."""
    *values, out_features, in_features, bits, group_size, gain, codebook = arguments
    tensors = dict(zip(KERNEL_TENSORS, values, strict=True))
    return ResidentWeight(
        qweight=tensors["qweight"],
        scale=tensors["scale"],
        zero_point=tensors["zero_point"],
        input_scale=tensors["input_scale"],
        extra=extra_tensors(tensors),
        out_features=out_features,
        in_features=in_features,
        bits=bits,
        group_size=group_size,
        gain=gain,
        codebook=codebook,
        layout=layout_of(tensors["qweight"]),
    )


def extra_tensors(tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """Picks out those that belong to a codebook."""
    return {name: tensor for name in EXTRA_TENSORS if (tensor := tensors.get(name)) is not None}


def to_stream(weight: QuantWeight) -> ResidentWeight:
    """Holds a weight in the checkpoint's own layout, with no copy."""
    held = {name: as_bytes(t) if t.is_floating_point() else t for name, t in weight.tensors().items()}
    return ResidentWeight(
        qweight=held["qweight"],
        scale=held["scale"],
        zero_point=held.get("zero_point"),
        input_scale=held.get("input_scale"),
        extra=extra_tensors(held),
        out_features=weight.out_features,
        in_features=weight.in_features,
        bits=weight.bits,
        group_size=weight.group_size,
        gain=1.0,
        codebook=weight.codebook,
        layout=Layout.STREAM,
    )


def from_stream(w: ResidentWeight) -> QuantWeight:
    """The inverse of `to_stream`. The gain is left out."""
    typed = w.typed_tensors()
    return QuantWeight(
        qweight=w.qweight,
        scale=typed["scale"],
        zero_point=typed.get("zero_point"),
        input_scale=typed.get("input_scale"),
        in_features=w.in_features,
        bits=w.bits,
        group_size=w.group_size,
        codebook=w.codebook,
        extra=extra_tensors(typed),
    )


def as_bytes(values: Tensor) -> Tensor:
    """Views floats `[...]` as uint8 `[..., itemsize]`.

    A cast of the model then leaves them alone, and `model.dtype` passes over them.
    """
    return values.contiguous().view(-1).view(torch.uint8).view(*values.shape, values.element_size())


def as_floats(values: Tensor) -> Tensor:
    """The inverse of `as_bytes`, for fp16 and fp32. Floats pass through."""
    if values.is_floating_point():
        return values
    return values.view(torch.float16 if values.shape[-1] == 2 else torch.float32).squeeze(-1)


def aligned(tensor: Tensor) -> Tensor:
    """Returns the tensor, or else a copy, that is contiguous and starts at a multiple of 16 bytes."""
    if tensor.is_contiguous() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
