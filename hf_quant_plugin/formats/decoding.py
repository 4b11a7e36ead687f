"""The steps that the formats share to turn a file's tensors into a weight."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..tensor.codebooks.uniform import symmetric_zero_point, zero_point_unit
from ..tensor.weight import QuantWeight, Scheme, all_finite
from .headers import MAX_SETTING_BYTES, Header, Sizes, StoredLayer
from .interface import Layout
from .rows import pack_in_slabs
from .settings import Foreign


def describe_layer(name: str, tensors: Mapping[str, Tensor], layout: Layout, foreign: Foreign) -> StoredLayer:
    """Returns the headers that a file has for these tensors."""
    headers = {}
    for leaf, tensor in tensors.items():
        holds_setting = leaf in layout.setting_tensors and tensor.nbytes <= MAX_SETTING_BYTES
        values = tuple(tensor.flatten().tolist()) if holds_setting else ()
        headers[leaf] = Header(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), values)
    return StoredLayer(name, headers, foreign)


def check_finite(layer: str, tensors: Mapping[str, Tensor], *leaves: str) -> None:
    if leaf := next((leaf for leaf in leaves if not all_finite(tensors[leaf])), None):
        raise ValueError(f"{layer}.{leaf} holds NaN or infinite values. The checkpoint is damaged.")


def _narrowest_float(values: Tensor) -> Tensor:
    """Returns the values in fp16 if that is exact, and otherwise in fp32."""
    values = values.float()
    return (values.half() if torch.equal(values.half().float(), values) else values).contiguous()


def _narrowest_zero_points(zeros: Tensor, scheme: Scheme) -> Tensor | None:
    if scheme.symmetric and (zeros == symmetric_zero_point(scheme.bits)).all():
        return None
    units = zeros.float() / zero_point_unit(scheme.bits)
    fit_in_bytes = torch.equal(units, units.round().clamp_(0, 255))
    return units.to(torch.uint8).contiguous() if fit_in_bytes else _narrowest_float(zeros)


def uniform_weight(qweight: Tensor, scale: Tensor, zeros: Tensor | None, sizes: Sizes) -> QuantWeight:
    """Builds a weight that holds `scale` and `zeros` in the smallest form that is exact.

    Both are `[out, groups]`, and `zeros` counts steps of the scale.
    """
    scheme = Scheme(*sizes.rounding)
    return QuantWeight(
        qweight=qweight.contiguous(),
        scale=_narrowest_float(scale),
        zero_point=None if zeros is None else _narrowest_zero_points(zeros, scheme),
        input_scale=None,
        in_features=sizes.inputs,
        bits=scheme.bits,
        group_size=scheme.group_size,
    )


def sort_by_group(name: str, weight: QuantWeight, group_of: Tensor) -> QuantWeight:
    """Reorders the columns so that each group's inputs lie together. `group_of` is the `g_idx` called `name`."""
    inputs, groups = weight.in_features, weight.scale.shape[1]
    if group_of.shape != (inputs,):
        raise ValueError(f"{name} is {group_of.dtype} {list(group_of.shape)}; it must be {inputs} whole numbers.")
    group_of = group_of.long()
    out_of_range = group_of[(group_of < 0) | (group_of >= groups)]
    if len(out_of_range):
        raise ValueError(
            f"{name} holds {out_of_range[0]}; the groups are 0 to {groups - 1}. The checkpoint is damaged."
        )
    consecutive = torch.arange(inputs) // weight.group_size
    if torch.equal(group_of, consecutive):
        return weight
    ascending, order = group_of.sort(stable=True)
    if not torch.equal(ascending, consecutive):
        raise ValueError(
            f"{name} does not put {weight.group_size} inputs in each group. The checkpoint is damaged, or "
            "group_size in its config is wrong."
        )
    qweight = pack_in_slabs(lambda slab: weight.rows(slab).codes()[:, order], weight.out_features, inputs, weight.bits)
    return replace(weight, qweight=qweight, input_order=order.int())
