"""The one quantized weight: codes in groups along the inputs, and the name of the codebook that decodes them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from .codebooks import CODEBOOKS, require_codebook, uniform
from .codebooks.interface import FLOATS, TensorSpec
from .groups import per_input
from .packing import pack, packed_words, unpack
from .rotation import BLOCK
from .scheme import TRELLIS, UNIFORM, Scheme

_EXTRA_SPECS = {name: spec for codebook in CODEBOOKS.values() for name, spec in codebook.extra_tensors.items()}
EXTRA_TENSORS = tuple(_EXTRA_SPECS)
# The first have a value for each input, and the second a row for each output.
INPUT_TENSORS = ("input_scale", *(name for name, spec in _EXTRA_SPECS.items() if spec.covers == "input"))
ROW_TENSORS = ("qweight", "scale", "zero_point", *(name for name in EXTRA_TENSORS if name not in INPUT_TENSORS))
KERNEL_TENSORS = (*ROW_TENSORS, *INPUT_TENSORS)
TENSOR_NAMES = (*KERNEL_TENSORS, "input_order")

_ZERO_POINT = TensorSpec((torch.uint8, *FLOATS))


@dataclass(frozen=True)
class QuantWeight:
    """A quantized `[out, in]` matrix, with its tensors as a checkpoint stores them.

    Three forms come only from other libraries' checkpoints: float zero points, an `input_order`, and
    scales that rows share (see `shares_scales`).
    """

    qweight: Tensor  # int32 [out, ceil(in * bits / 32)]
    scale: Tensor  # [out, groups]: fp16, fp32 where fp16 cannot hold it, or codes if the codebook says so
    zero_point: Tensor | None  # [out, groups]: uint8 in `zero_point_unit`s, or floats; None when symmetric
    input_scale: Tensor | None  # fp32 [in]: multiplies the decoded columns
    in_features: int
    bits: int
    group_size: int
    input_order: Tensor | None = None  # int32 [in]: column `j` of the other tensors is for input `input_order[j]`
    codebook: str = UNIFORM
    extra: Mapping[str, Tensor] = field(default_factory=dict)  # the codebook's `extra_tensors`

    def __post_init__(self) -> None:
        require_codebook(self.codebook, CODEBOOKS, "This release")
        if self.zero_point is not None and not CODEBOOKS[self.codebook].has_zero_points:
            raise ValueError(f"A {self.codebook} weight has no zero points.")
        needed = CODEBOOKS[self.codebook].extra_tensors
        if self.extra.keys() != needed.keys():
            raise ValueError(f"A {self.codebook} weight has the extra tensors {list(needed)}, not {list(self.extra)}.")

    @property
    def out_features(self) -> int:
        return self.qweight.shape[0]

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, self.group_size, self.zero_point is None, self.codebook)

    @property
    def shares_scales(self) -> bool:
        """Whether groups run across outputs.

        `scale` and `zero_point` are then `[period, in]`, `group_size` is 1, and output `o` uses row `o % period`.
        """
        return len(self.scale) != self.out_features

    def tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that are present, by the names that a layer and a checkpoint give them."""
        found = {**vars(self), **self.extra}
        return {name: found[name] for name in TENSOR_NAMES if found.get(name) is not None}

    def row_tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that have a row for each output."""
        return {name: tensor for name, tensor in self.tensors().items() if name in ROW_TENSORS}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "QuantWeight":
        """Returns a copy in which `tensors` replace those of the same names."""
        found = {**self.tensors(), **tensors}
        return replace(
            self,
            qweight=found["qweight"],
            scale=found["scale"],
            zero_point=found.get("zero_point"),
            input_scale=found.get("input_scale"),
            input_order=found.get("input_order"),
            extra={name: tensor for name, tensor in found.items() if name in EXTRA_TENSORS},
        )

    def to(self, device: str | torch.device) -> "QuantWeight":
        return self.with_tensors({name: tensor.to(device) for name, tensor in self.tensors().items()})

    def equals(self, other: "QuantWeight") -> bool:
        """Whether both hold the same values. A weight on the meta device equals nothing."""
        mine, theirs = self.tensors(), other.tensors()
        if self.scheme != other.scheme or mine.keys() != theirs.keys() or self.qweight.is_meta or other.qweight.is_meta:
            return False
        return all(torch.equal(tensor, theirs[name].to(tensor.device)) for name, tensor in mine.items())

    def codes(self) -> Tensor:
        """Unpacks the codes to uint8 `[out, in]`, with the columns in their stored order."""
        return unpack(self.qweight, self.bits, self.in_features)

    def rows(self, index: slice | Tensor) -> "QuantWeight":
        """Returns the weight of some of the outputs. It shares no scales between them.

        Trellis codes depend on the rows before them, so they can only lose their last rows.
        """
        if self.codebook == TRELLIS and not (isinstance(index, slice) and not index.start and index.step is None):
            raise ValueError("The rows of a weight with trellis codes cannot be moved or cut apart.")
        return self._take_rows(index)

    def _take_rows(self, index: slice | Tensor) -> "QuantWeight":
        scale_rows = index
        if self.shares_scales:
            scale_rows = torch.arange(self.out_features, device=self.scale.device)[index] % len(self.scale)
        tensors = self.row_tensors().items()
        return self.with_tensors({name: tensor[index if name == "qweight" else scale_rows] for name, tensor in tensors})

    def columns(self, start: int, stop: int) -> "QuantWeight":
        """Returns the weight of some of the stored columns, without changing any value.

        If `start` is inside a group, the result has smaller groups that repeat their scales.
        """
        if self.codebook == TRELLIS and (start % BLOCK or (stop % BLOCK and stop != self.in_features)):
            raise ValueError(f"The inputs of a weight with trellis codes can only be cut at multiples of {BLOCK}.")
        weight = self.rows(slice(None))  # gives each row its own scales, if they are shared
        size, groups = self.group_size, weight.scale.shape[1]
        is_one_group = start // size == (stop - 1) // size
        new_size = stop - start if is_one_group else min(math.gcd(size, start), stop - start)
        old_groups = torch.arange(start, stop, new_size) // size
        specs = CODEBOOKS[self.codebook].extra_tensors
        tensors = {"qweight": pack(weight.codes()[:, start:stop].contiguous(), self.bits)}
        for name, tensor in weight.row_tensors().items():
            if name in tensors:
                continue
            old_columns = old_groups // (groups // tensor.shape[1])
            if name in specs and specs[name].covers != "group":  # runs of groups stay as long as the cut allows
                old_columns = old_columns[:: math.gcd(*old_columns.unique(return_counts=True)[1].tolist())]
            tensors[name] = tensor[:, old_columns]
        tensors |= {name: tensor[start:stop] for name, tensor in self.tensors().items() if name in INPUT_TENSORS}
        return replace(weight.with_tensors(tensors), in_features=stop - start, group_size=new_size)

    def per_input(self, values: Tensor) -> Tensor:
        """Repeats each group's value for its inputs: `[out, groups]` -> `[out, in]`."""
        return per_input(values, self.group_size, self.in_features)

    def zero(self) -> Tensor:
        """Returns the zero points of a uniform weight in steps of its scale, as fp32 `[out, groups]`."""
        require_codebook(self.codebook, [UNIFORM], "Code that works with zero points")
        return uniform.zero_points(self.tensors(), self.bits)

    def dequantize(self, rows: Tensor | None = None) -> Tensor:
        """Returns fp32 `[out, in]`, or the given `rows` of it, with the columns in the order of the inputs."""
        codebook, part = CODEBOOKS[self.codebook], self._take_rows(slice(None) if rows is None else rows)
        if codebook.read_indices is None:
            codes = part.codes()
        else:
            rows = torch.arange(self.out_features, device=self.qweight.device) if rows is None else rows
            codes = codebook.read_indices(self.qweight, rows, self.bits, self.in_features)
        dense = codebook.decode(codes, part.tensors(), self.scheme)
        if self.input_scale is not None:
            dense.mul_(self.input_scale)
        return in_input_order(dense, self.input_order)

    def shaped_like(self, tensors: Mapping[str, Tensor], prefix: str) -> "QuantWeight":
        """Returns this blank in the forms and dtypes that a checkpoint's `tensors` have. Raises unless they fit."""
        blank, scale = self, tensors.get("scale")
        if "input_order" in tensors:
            blank = replace(blank, input_order=self.qweight.new_empty(self.in_features))
        period = len(scale) if scale is not None and scale.dim() and self.group_size == 1 else 0
        if period and self.out_features % period == 0:
            blank = replace(blank.rows(slice(period)), qweight=self.qweight)
        blank.check_replacement(tensors, prefix)
        return blank.with_tensors({name: tensor.to(tensors[name].dtype) for name, tensor in blank.tensors().items()})

    def check_replacement(self, tensors: Mapping[str, Tensor], prefix: str) -> None:
        """Raises unless `tensors` are a full set that can stand in for this weight's. `prefix` names the layer."""
        needed, codebook = self.tensors(), CODEBOOKS[self.codebook]
        specs = {"scale": codebook.scale, "zero_point": _ZERO_POINT, **codebook.extra_tensors}
        for name in TENSOR_NAMES:
            if (name in needed) != (name in tensors):
                fault = "missing from the checkpoint" if name in needed else "in the checkpoint, but not in this scheme"
                raise ValueError(f"{prefix}{name} is {fault}. Is the file whole, and is its config.json the right one?")
            if name not in needed:
                continue
            found, dtypes = tensors[name], specs[name].dtypes if name in specs else (needed[name].dtype,)
            if found.shape != needed[name].shape or found.dtype not in dtypes:
                raise ValueError(
                    f"{prefix}{name} is {found.dtype} {list(found.shape)}; {self.bits} bits in groups of "
                    f"{self.group_size} need {dtypes[0]} {list(needed[name].shape)}. The checkpoint is damaged, "
                    "or was made with other options."
                )
        check_order(tensors.get("input_order"), prefix)


def blank_weight(out_features: int, in_features: int, scheme: Scheme, has_input_scale: bool) -> QuantWeight:
    """Returns a weight on the meta device, which has its tensors' shapes and dtypes and takes no memory."""
    codebook = CODEBOOKS[scheme.codebook]
    inputs_covered = {"group": scheme.group_size, "super-group": codebook.super_group_size, "row": None}
    has_input_scale |= codebook.needs_input_scale

    def blank(spec: TensorSpec) -> Tensor:
        if spec.covers == "input":
            return torch.empty(in_features, dtype=spec.dtypes[0], device="meta")
        columns = -(-in_features // (inputs_covered[spec.covers] or in_features))
        return torch.empty((out_features, columns), dtype=spec.dtypes[0], device="meta")

    return QuantWeight(
        qweight=torch.empty((out_features, packed_words(in_features, scheme.bits)), dtype=torch.int32, device="meta"),
        scale=blank(codebook.scale),
        zero_point=blank(_ZERO_POINT) if codebook.has_zero_points and not scheme.symmetric else None,
        input_scale=torch.empty(in_features, dtype=torch.float32, device="meta") if has_input_scale else None,
        in_features=in_features,
        bits=scheme.bits,
        group_size=scheme.group_size,
        codebook=scheme.codebook,
        extra={name: blank(spec) for name, spec in codebook.extra_tensors.items()},
    )


def check_order(order: Tensor | None, prefix: str) -> None:
    """Raises unless an `input_order` is a permutation."""
    if order is not None and not order.is_meta:
        inputs = torch.arange(order.shape[-1], device=order.device)
        if (order.sort().values != inputs).any():
            raise ValueError(f"{prefix}input_order does not name each input once. The checkpoint is damaged.")


def in_stored_order(values: Tensor, order: Tensor | None) -> Tensor:
    """Reorders `[..., in]` from the inputs' order to that of the stored columns, which is what a kernel takes."""
    if order is None:
        return values
    if values.shape[-1] != len(order):
        raise ValueError(f"The input is {list(values.shape)}; this layer takes [..., {len(order)}].")
    return values.index_select(-1, order)


def in_input_order(values: Tensor, order: Tensor | None) -> Tensor:
    """The inverse of `in_stored_order`."""
    return values if order is None else values.index_select(-1, order.argsort())


def all_finite(values: Tensor) -> bool:
    """Whether no value is NaN or infinite. Unlike `isfinite().all()`, it takes one pass and no temporary."""
    return not values.numel() or all(math.isfinite(bound) for bound in values.detach().aminmax())
