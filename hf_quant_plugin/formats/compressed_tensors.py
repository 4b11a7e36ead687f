"""compressed-tensors' `pack-quantized` layout: our bit stream, with zero points packed along outputs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..tensor.packing import pack, packed_words, unpack
from ..tensor.weight import QuantWeight, Scheme
from . import exchange
from .exchange import Contents, Kind, Shapes
from .foreign import Foreign, Rounding

TENSORS = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")


def read(name: str, tensors: Mapping[str, Tensor], foreign: Foreign) -> QuantWeight:
    packed, scale = (exchange.needed(name, tensors, leaf, 2) for leaf in TENSORS[:2])
    exchange.check_dtype(name, tensors, ["weight_packed"], torch.int32)
    exchange.check_dtype(name, tensors, ["weight_zero_point"], torch.int32, torch.int8)
    exchange.check_floats(name, tensors, "weight_scale")
    shape = exchange.needed(name, tensors, "weight_shape", 1)
    if len(shape) != 2 or not (shape > 0).all():
        raise ValueError(f"{name}.weight_shape is {shape[:8].tolist()}; it must be [outputs, inputs].")
    outputs, inputs = shape.long().tolist()
    zero = tensors.get("weight_zero_point")
    is_signed = zero is not None and zero.dtype == torch.int8  # older releases did not pack them

    def shapes(scheme: Scheme) -> Shapes:
        groups = -(-inputs // scheme.group_size)
        needed = {"weight_packed": (outputs, packed_words(inputs, scheme.bits)), "weight_scale": (outputs, groups)}
        if zero is not None or not scheme.symmetric:
            needed["weight_zero_point"] = (outputs if is_signed else packed_words(outputs, scheme.bits), groups)
        return needed

    scheme = exchange.matching_scheme(name, tensors, foreign, inputs, shapes)
    if zero is not None:
        zero = zero.int() + (1 << (scheme.bits - 1)) if is_signed else unpack(zero.T, scheme.bits, outputs).T
    elif scheme.bits == 1:  # its middle is a code, and ours is not
        zero, scheme = torch.ones_like(scale), replace(scheme, symmetric=False)
    weight = exchange.assembled(packed, scale, zero, inputs, scheme)
    group_of = tensors.get("weight_g_idx")
    if group_of is None or (group_of == -1).all():  # never filled in
        return weight
    return exchange.sorted_by_group(f"{name}.weight_g_idx", weight, group_of)


def check(weight: QuantWeight, kind: Kind) -> None:
    exchange.check_kind(kind, "linear", "head", "embedding")
    exchange.check_bits(weight, *range(2, 9))
    exchange.check_whole_zeros(weight)
    exchange.check_no_order(weight)
    exchange.check_whole_groups(weight)


def write(weight: QuantWeight, contents: Contents) -> dict[str, Tensor]:
    tensors = {
        "weight_packed": weight.qweight,
        "weight_scale": exchange.stored_scale(weight, contents.dtype),
        "weight_shape": torch.tensor([weight.out_features, weight.in_features]),
    }
    if weight.zero_point is not None:
        tensors["weight_zero_point"] = pack(exchange.whole_zeros(weight).T, weight.bits).T
    return tensors


def _group(targets: list[str], rounding: Rounding) -> dict[str, Any]:
    bits, group_size, symmetric = rounding
    strategy = {"strategy": "channel"} if group_size == -1 else {"strategy": "group", "group_size": group_size}
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, **strategy}
    return {"format": "pack-quantized", "targets": targets, "weights": weights}


def settings(contents: Contents) -> dict[str, Any]:
    """A layer's name outranks its class, so "Linear" stands for those that no other group names."""
    main = contents.main_rounding()
    targets: dict[Rounding, list[str]] = defaultdict(list, {main: ["Linear"]})
    for name, layer in contents.packed.items():
        if layer.rounding != main or layer.kind != "linear":
            targets[layer.rounding].append(name)
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "ignore": sorted(contents.dense),
        "config_groups": {f"group_{n}": _group(names, rounding) for n, (rounding, names) in enumerate(targets.items())},
    }
