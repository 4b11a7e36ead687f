"""What the readers and writers of other libraries' formats share.

Each format is a module with `TENSORS` (its codes first), `read`, `check`, `write` and `settings`.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from ..tensor.packing import pack, packed_words
from ..tensor.weight import KERNEL_TENSORS, QuantWeight, Scheme, all_finite, row_slabs
from .foreign import Foreign, Rounding

_SLAB_ELEMENTS = 1 << 22

Shapes = Mapping[str, tuple[int, ...]]
Kind = Literal["linear", "conv1d", "head", "embedding"]


@dataclass(frozen=True)
class Layer:
    """What a format's config needs to know of a packed layer."""

    kind: Kind
    inputs: int
    rounding: Rounding
    has_order: bool
    shares_scales: bool


@dataclass(frozen=True)
class Contents:
    """A model on its way out, by the names that the files will use."""

    packed: Mapping[str, Layer]
    dense: Collection[str]  # the linear layers that are not packed
    dtype: torch.dtype
    symmetric: bool  # whether every layer is

    def main_rounding(self) -> Rounding:
        return Counter(layer.rounding for layer in self.packed.values()).most_common(1)[0][0]


def layer_of(weight: QuantWeight, kind: Kind, usual_group_size: int) -> Layer:
    """A layer with one group to a row has `usual_group_size` if that is its width, and otherwise -1."""
    size = weight.out_features // len(weight.scale) if weight.shares_scales else weight.group_size
    size = -1 if size == weight.in_features != usual_group_size and not weight.shares_scales else size
    rounding = (weight.bits, size, weight.zero_point is None)
    return Layer(kind, weight.in_features, rounding, weight.input_order is not None, weight.shares_scales)


def slabs(rows: int, columns: int) -> list[slice]:
    return list(row_slabs(rows, columns, _SLAB_ELEMENTS))


def packed_rows(codes: Callable[[slice], Tensor], rows: int, columns: int, bits: int) -> Tensor:
    """`pack`, asking for a few rows of codes at a time."""
    packed = torch.empty((rows, packed_words(columns, bits)), dtype=torch.int32)
    for slab in slabs(rows, columns):
        packed[slab] = pack(codes(slab), bits)
    return packed


# Reading.


def needed(name: str, tensors: Mapping[str, Tensor], leaf: str, dims: int) -> Tensor:
    if leaf not in tensors:
        raise ValueError(f"{name}.{leaf} is missing from the checkpoint. Are its files whole, and is its config right?")
    if tensors[leaf].dim() != dims or not tensors[leaf].numel():
        raise ValueError(f"{name}.{leaf} is {list(tensors[leaf].shape)}; it needs {dims} dimensions, none empty.")
    return tensors[leaf]


def check_dtype(name: str, tensors: Mapping[str, Tensor], leaves: Collection[str], *dtypes: torch.dtype) -> None:
    for leaf in leaves:
        if leaf in tensors and tensors[leaf].dtype not in dtypes:
            raise ValueError(
                f"{name}.{leaf} is {tensors[leaf].dtype}; this layout has {' or '.join(map(str, dtypes))}. "
                "The checkpoint is damaged, or its config names the wrong layout."
            )


def matching_scheme(
    name: str, tensors: Mapping[str, Tensor], foreign: Foreign, in_features: int, shapes: Callable[[Scheme], Shapes]
) -> Scheme:
    """The first of the config's roundings that gives `tensors` the shapes that they have."""
    schemes = [Scheme(*rounding).fitted(in_features) for rounding in foreign.roundings]
    for scheme in schemes:
        if all(leaf in tensors and tensors[leaf].shape == shape for leaf, shape in shapes(scheme).items()):
            return scheme
    leaf, shape = next(
        (leaf, shape) for leaf, shape in shapes(schemes[0]).items() if needed(name, tensors, leaf, 2).shape != shape
    )
    raise ValueError(
        f"{name}.{leaf} is {list(tensors[leaf].shape)}; {foreign.format} ({foreign.variant}) at {foreign.bits} bits "
        f"in groups of {foreign.group_size} needs {list(shape)}. Are bits, group_size and layout in the config right?"
    )


def _narrowest(values: Tensor) -> Tensor:
    values = values.float()
    return (values.half() if torch.equal(values.half().float(), values) else values).contiguous()


def assembled(qweight: Tensor, scale: Tensor, zero: Tensor | None, in_features: int, scheme: Scheme) -> QuantWeight:
    """Holds `scale` and `zero`, which is in steps of the scale, in the smallest form that is exact."""
    zero_point = None
    if zero is not None and not (scheme.symmetric and bool((zero == scheme.middle).all())):
        units = zero.float() / scheme.zero_point_unit
        is_fixed_point = torch.equal(units, units.round().clamp_(0, 255))
        zero_point = units.to(torch.uint8).contiguous() if is_fixed_point else _narrowest(zero)
    sizes = (in_features, scheme.bits, scheme.group_size)
    return QuantWeight(qweight.contiguous(), _narrowest(scale), zero_point, None, *sizes)


def check_floats(name: str, tensors: Mapping[str, Tensor], *leaves: str) -> None:
    check_dtype(name, tensors, leaves, torch.float16, torch.bfloat16, torch.float32)
    for leaf in leaves:
        if not all_finite(tensors[leaf]):
            raise ValueError(f"{name}.{leaf} holds NaN or infinite values. The checkpoint is damaged.")


def sorted_by_group(name: str, weight: QuantWeight, group_of: Tensor) -> QuantWeight:
    """Brings the inputs of each group together. `group_of` is the `g_idx` called `name`."""
    inputs, groups = weight.in_features, weight.scale.shape[1]
    if group_of.shape != (inputs,) or group_of.is_floating_point():
        raise ValueError(f"{name} is {group_of.dtype} {list(group_of.shape)}; it must be {inputs} whole numbers.")
    group_of, in_runs = group_of.long(), torch.arange(inputs) // weight.group_size
    if len(outside := group_of[(group_of < 0) | (group_of >= groups)]):
        raise ValueError(f"{name} holds {outside[0]}; the groups are 0 to {groups - 1}. The checkpoint is damaged.")
    if torch.equal(group_of, in_runs):
        return weight
    ascending, order = group_of.sort(stable=True)
    if not torch.equal(ascending, in_runs):
        raise ValueError(
            f"{name} does not put {weight.group_size} inputs in each group. The checkpoint is damaged, or "
            "group_size in its config is wrong."
        )
    qweight = packed_rows(lambda slab: weight.rows(slab).codes()[:, order], weight.out_features, inputs, weight.bits)
    return replace(weight, qweight=qweight, input_order=order.int())


# Writing.


class Unfit(ValueError):
    """A format cannot hold a layer. The message goes on from the layer's name: what it has, then what to change."""


def check_bits(weight: QuantWeight, *widths: int) -> None:
    if weight.bits not in widths:
        raise Unfit(f"has {weight.bits} bits. Quantize with bits={' or '.join(map(str, widths))}")


def check_whole_groups(weight: QuantWeight) -> None:
    if weight.in_features % weight.group_size:
        sizes = [size for size in (128, 64, 32, 16) if weight.in_features % size == 0]
        raise Unfit(
            f"has {weight.in_features} inputs, which groups of {weight.group_size} do not divide. "
            f"Quantize with group_size={sizes[0] if sizes else -1}"
        )


def check_no_order(weight: QuantWeight) -> None:
    if weight.input_order is not None:
        raise Unfit("has act-order groups (desc_act). Export to 'gptq' or 'onnx'")


def check_whole_zeros(weight: QuantWeight) -> None:
    if weight.shares_scales:
        raise Unfit("has groups across its outputs (HQQ's axis=0). Export to 'hqq'")
    if not weight.qweight.is_meta and not torch.equal(zero := weight.zero(), zero.round().clamp(0, 2**weight.bits - 1)):
        raise Unfit(
            "has zero points that are not whole codes, as method='hqq' gives. Export to 'hqq' or 'onnx', or "
            "quantize with method='rtn', 'awq', 'gptq' or 'tuned'"
        )


def check_kind(kind: Kind, *held: Kind) -> None:
    if kind == "conv1d" and kind not in held:
        raise Unfit("is a Conv1D, which that format's readers do not pack. Export to 'gptq' or 'onnx'")
    if kind not in held:
        raise Unfit("is a quantized embedding or head. Leave embedding_bits out, or export to 'compressed-tensors'")


def whole_zeros(weight: QuantWeight) -> Tensor:
    """uint8 `[out, groups]`."""
    return weight.zero().to(torch.uint8)


def stored_scale(weight: QuantWeight, dtype: torch.dtype) -> Tensor:
    """In the model's `dtype` where that is exact, and as held where it is not."""
    cast = weight.scale.to(dtype)
    return cast if dtype.itemsize == 2 and torch.equal(cast.float(), weight.scale.float()) else weight.scale


# Moving rows between weights.


def with_like_zeros(weights: Sequence[QuantWeight]) -> list[QuantWeight]:
    """The same weights, with zero points that can be joined."""
    if len({None if w.zero_point is None else w.zero_point.dtype for w in weights}) == 1:
        return list(weights)
    return [replace(w, zero_point=w.zero()) for w in weights]


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


def gathered(name: str, part: Callable[[int], QuantWeight], heights: Sequence[int], rows: Tensor) -> QuantWeight:
    """The weight called `name`, made of `rows` of several parts. Rows are numbered through the parts in order."""
    ends = torch.tensor(heights).cumsum(0)
    used, owner = torch.bucketize(rows, ends, right=True).unique(return_inverse=True)
    parts = with_like_zeros([part(number) for number in used.tolist()])
    first = parts[0]
    # Counted from the end of its part, a row has the same place with the unused parts left out.
    rows = rows - ends[used][owner] + torch.tensor([w.out_features for w in parts]).cumsum(0)[owner]
    if len(parts) == 1 and torch.equal(rows, torch.arange(first.out_features)):
        return first
    if any(
        w.shares_scales
        or (w.scheme, w.in_features) != (first.scheme, first.in_features)
        or not (_same(w.input_order, first.input_order) and _same(w.input_scale, first.input_scale))
        for w in parts
    ):
        raise ValueError(
            f"{name} is made from layers that differ in bits, group size or act-order, or that are grouped across "
            "their outputs, so they cannot be joined or cut. transformers 4 keeps such layers apart."
        )
    joined: dict[str, Any] = {
        leaf: torch.cat([getattr(w, leaf) for w in parts]) for leaf in KERNEL_TENSORS[:3] if leaf in first.tensors()
    }
    return replace(first, **joined).rows(rows)
