"""The one quantized weight: `(code - zero_point) * scale * input_scale`, grouped along the inputs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .packing import packed_words, unpack

KERNEL_TENSORS = ("qweight", "scale", "zero_point", "input_scale")
TENSOR_NAMES = (*KERNEL_TENSORS, "input_order")
_FLOATS = (torch.float16, torch.float32)
_DTYPES = {"scale": _FLOATS, "zero_point": (torch.uint8, *_FLOATS)}


@dataclass(frozen=True)
class Scheme:
    """How a weight is rounded. A `group_size` of -1 is one group for each row."""

    bits: int
    group_size: int
    symmetric: bool = False

    def fitted(self, in_features: int) -> "Scheme":
        """The same scheme with `group_size` between 1 and `in_features`."""
        return self if 0 < self.group_size <= in_features else replace(self, group_size=in_features)

    @property
    def max_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def middle(self) -> float:
        """The zero point of a symmetric weight. At one bit it lies between the two codes."""
        return 0.5 if self.bits == 1 else float(1 << (self.bits - 1))

    @property
    def zero_point_unit(self) -> float:
        """A stored zero point is one byte: `bits` whole bits, and the rest a binary fraction."""
        return 2.0 ** (self.bits - 8)


@dataclass(frozen=True)
class QuantWeight:
    """A quantized `[out, in]` matrix, with its tensors as a checkpoint stores them.

    Three forms come only from other libraries' checkpoints: float zero points, an `input_order`, and
    scales that rows share (see `shares_scales`).
    """

    qweight: Tensor  # int32 [out, ceil(in * bits / 32)]
    scale: Tensor  # fp16, or fp32 where fp16 cannot hold it, [out, groups]
    zero_point: Tensor | None  # [out, groups]: uint8 in `zero_point_unit`s, or floats; None when symmetric
    input_scale: Tensor | None  # fp32 [in]
    in_features: int
    bits: int
    group_size: int
    input_order: Tensor | None = None  # int32 [in]: column `j` of the other tensors is for input `input_order[j]`

    @property
    def out_features(self) -> int:
        return self.qweight.shape[0]

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, self.group_size, self.zero_point is None)

    @property
    def shares_scales(self) -> bool:
        """Whether groups run across outputs: `scale` and `zero_point` are then `[period, in]`, `group_size`
        is 1, and output `o` uses their row `o % period`."""
        return len(self.scale) != self.out_features

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that are present, by the names that a layer and a checkpoint give them."""
        return {name: tensor for name in TENSOR_NAMES if (tensor := getattr(self, name)) is not None}

    def to(self, device: str | torch.device) -> "QuantWeight":
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in self.tensors().items()}
        return replace(self, **moved)

    def equals(self, other: "QuantWeight") -> bool:
        mine, theirs = self.tensors(), other.tensors()
        if self.scheme != other.scheme or mine.keys() != theirs.keys() or self.qweight.is_meta or other.qweight.is_meta:
            return False
        return all(torch.equal(tensor, theirs[name].to(tensor.device)) for name, tensor in mine.items())

    def codes(self) -> Tensor:
        """uint8 `[out, in]`, with its columns as stored."""
        return unpack(self.qweight, self.bits, self.in_features)

    def rows(self, index: slice | Tensor) -> "QuantWeight":
        at = index
        if self.shares_scales:
            at = torch.arange(self.out_features, device=self.scale.device)[index] % len(self.scale)
        zero_point = None if self.zero_point is None else self.zero_point[at]
        return replace(self, qweight=self.qweight[index], scale=self.scale[at], zero_point=zero_point)

    def per_input(self, values: Tensor) -> Tensor:
        return per_input(values, self.group_size, self.in_features)

    def zero(self) -> Tensor:
        """The zero points in steps of the scale: fp32 `[out, groups]`."""
        if self.zero_point is None:
            return torch.full_like(self.scale, self.scheme.middle, dtype=torch.float32)
        return self.zero_point.float() * (1.0 if self.zero_point.is_floating_point() else self.scheme.zero_point_unit)

    def dequantize(self) -> Tensor:
        """fp32 `[out, in]`, with its columns in the order of the inputs."""
        if self.shares_scales:
            return self.rows(slice(None)).dequantize()
        dense = (self.codes() - self.per_input(self.zero())).mul_(self.per_input(self.scale.float()))
        return in_input_order(dense if self.input_scale is None else dense.mul_(self.input_scale), self.input_order)

    def shaped_like(self, tensors: Mapping[str, Tensor], prefix: str) -> "QuantWeight":
        """This blank, in the forms and dtypes that a checkpoint's `tensors` have. Raises unless they fit it."""
        blank, scale = self, tensors.get("scale")
        if "input_order" in tensors:
            blank = replace(blank, input_order=self.qweight.new_empty(self.in_features))
        period = len(scale) if scale is not None and scale.dim() and self.group_size == 1 else 0
        if period and self.out_features % period == 0:
            blank = replace(blank.rows(slice(period)), qweight=self.qweight)
        blank.check_replacement(tensors, prefix)
        cast: dict[str, Any] = {name: tensor.to(tensors[name].dtype) for name, tensor in blank.tensors().items()}
        return replace(blank, **cast)

    def check_replacement(self, tensors: Mapping[str, Tensor], prefix: str) -> None:
        """Raises unless `tensors` are a full set that can stand in for this weight's."""
        needed = self.tensors()
        for name in TENSOR_NAMES:
            if (name in needed) != (name in tensors):
                fault = "missing from the checkpoint" if name in needed else "in the checkpoint, but not in this scheme"
                raise ValueError(f"{prefix}{name} is {fault}. Is the file whole, and is its config.json the right one?")
            if name not in needed:
                continue
            found, dtypes = tensors[name], _DTYPES.get(name, (needed[name].dtype,))
            if found.shape != needed[name].shape or found.dtype not in dtypes:
                raise ValueError(
                    f"{prefix}{name} is {found.dtype} {list(found.shape)}; {self.bits} bits in groups of "
                    f"{self.group_size} need {dtypes[0]} {list(needed[name].shape)}. The checkpoint is damaged, "
                    "or was made with other options."
                )
        check_order(tensors.get("input_order"), prefix)


def check_order(order: Tensor | None, prefix: str) -> None:
    if order is not None and not order.is_meta:
        inputs = torch.arange(order.shape[-1], device=order.device)
        if (order.sort().values != inputs).any():
            raise ValueError(f"{prefix}input_order does not name each input once. The checkpoint is damaged.")


def in_stored_order(values: Tensor, order: Tensor | None) -> Tensor:
    """`[..., in]` by input -> by stored column. This is what a kernel must be given."""
    if order is None:
        return values
    if values.shape[-1] != len(order):
        raise ValueError(f"The input is {list(values.shape)}; this layer takes [..., {len(order)}].")
    return values.index_select(-1, order)


def in_input_order(values: Tensor, order: Tensor | None) -> Tensor:
    """The inverse of `in_stored_order`."""
    return values if order is None else values.index_select(-1, order.argsort())


def per_input(values: Tensor, group_size: int, in_features: int) -> Tensor:
    """`[out, groups]` -> `[out, in]`."""
    return values[..., None].expand(-1, -1, group_size).flatten(1)[:, :in_features]


def sum_groups(values: Tensor, group_size: int) -> Tensor:
    """`[out, in]` -> `[out, groups]`."""
    return in_groups(values, group_size).sum(-1)


def in_groups(values: Tensor, group_size: int) -> Tensor:
    """`[out, in]` -> `[out, groups, group_size]`, with zeros filling a short last group."""
    short = -values.shape[1] % group_size
    return (pad(values, (0, short)) if short else values).unflatten(1, (-1, group_size))


def blank_weight(out_features: int, in_features: int, scheme: Scheme, has_input_scale: bool) -> QuantWeight:
    """A weight on the meta device: its tensors' shapes and dtypes, and no memory."""
    groups = (out_features, -(-in_features // scheme.group_size))
    return QuantWeight(
        torch.empty((out_features, packed_words(in_features, scheme.bits)), dtype=torch.int32, device="meta"),
        torch.empty(groups, dtype=torch.float16, device="meta"),
        None if scheme.symmetric else torch.empty(groups, dtype=torch.uint8, device="meta"),
        torch.empty(in_features, dtype=torch.float32, device="meta") if has_input_scale else None,
        in_features,
        scheme.bits,
        scheme.group_size,
    )


def all_finite(values: Tensor) -> bool:
    """One pass and no temporary, unlike `isfinite().all()`."""
    return not values.numel() or all(math.isfinite(bound) for bound in values.detach().aminmax())


def row_slabs(rows: int, columns: int, elements: int) -> Iterator[slice]:
    """Runs of rows of about `elements` values each, which bound the size of temporaries."""
    step = max(8, elements // columns // 8 * 8)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
