"""HQQ's layout, as transformers saves it. Each layer's settings are tensors too.

The matrix is reshaped to `[groups, size]` (axis 1) or `[size, groups]` (axis 0). That is cut into slices along its
first dimension, which are laid over each other in one word, the first in the highest bits.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..tensor.weight import QuantWeight, Scheme
from . import exchange
from .exchange import Contents, Kind, Unfit
from .foreign import Foreign, Rounding

_FLAGS = {
    **dict.fromkeys(("view_as_float", "quant_scale", "quant_zero", "offload_meta", "round_zero"), False),
    **dict.fromkeys(("encoded_state_dict", "stores_quant_config", "channel_wise", "optimize"), True),
}
_SETTINGS = ("shape", "nbits", "group_size", "axis", "packing", "compute_dtype", "unpack_view_dtype", *_FLAGS)
TENSORS = ("W_q", "scale", "zero", *_SETTINGS)


def _packing(bits: int) -> tuple[str, torch.dtype, list[int]]:
    """Its name, its word, and the shift of each slice."""
    if bits == 3:
        return "3bit_32", torch.int32, list(range(27, -1, -3))
    width = 8 if bits > 4 else bits
    return f"{width}bit_u8", torch.uint8, list(range(8 - width, -1, -width))


def _text(value: object) -> Tensor:
    return torch.tensor(list(str(value).encode()), dtype=torch.uint8)


def _setting(name: str, tensors: Mapping[str, Tensor], leaf: str, choices: tuple[float, ...]) -> float:
    value = round(exchange.needed(name, tensors, leaf, 0).item(), 2)
    if value not in choices:
        raise ValueError(f"{name}.{leaf} is {value}; hf_quant_plugin reads only {', '.join(map(str, choices))}.")
    return value


def _codes(name: str, tensors: Mapping[str, Tensor], bits: int, shape: tuple[int, int]) -> Tensor:
    """uint8, in the reshaped matrix's `shape`."""
    packing, dtype, shifts = _packing(bits)
    if (found := bytes(exchange.needed(name, tensors, "packing", 1)[:40].byte().tolist())) != packing.encode():
        raise ValueError(f"{name}.packing is {found.decode(errors='replace')!r}; {bits} bits need {packing!r}.")
    words, rows = exchange.needed(name, tensors, "W_q", 2), -(-shape[0] // len(shifts))
    is_view = words.is_floating_point() and words[0].nbytes == shape[1] * dtype.itemsize  # view_as_float
    words = words.view(dtype) if is_view else words
    if words.shape != (rows, shape[1]) or words.dtype != dtype:
        raise ValueError(
            f"{name}.W_q is {words.dtype} {list(words.shape)}; its shape and scales need {dtype} "
            f"{[rows, shape[1]]}. The checkpoint is damaged."
        )
    if len(shifts) == 1 and int(words.max()) >= 2**bits:
        raise ValueError(f"{name}.W_q holds {words.max()}, which is not a {bits}-bit code. The checkpoint is damaged.")
    codes = torch.empty((len(shifts), rows, shape[1]), dtype=torch.uint8)
    for part, shift in zip(codes, shifts, strict=True):
        part.copy_((words >> shift).bitwise_and_(2**bits - 1))
    return codes.flatten(0, 1)[: shape[0]]


def read(name: str, tensors: Mapping[str, Tensor], foreign: Foreign) -> QuantWeight:
    for flag in {"quant_scale", "quant_zero", "channel_wise"} & tensors.keys():
        _setting(name, tensors, flag, (int(_FLAGS[flag]),))
    bits = math.ceil(_setting(name, tensors, "nbits", (1, 1.58, 2, 3, 4, 5, 6, 8)))
    across = _setting(name, tensors, "axis", (0, 1)) == 0
    scale, zero = (exchange.needed(name, tensors, leaf, 2).flatten() for leaf in ("scale", "zero"))
    exchange.check_floats(name, tensors, "scale", "zero")
    shape, groups = exchange.needed(name, tensors, "shape", 1).long()[:3].tolist(), len(scale)
    if len(shape) != 2 or min(shape) < 1 or math.prod(shape) % groups or len(zero) != groups:
        raise ValueError(
            f"{name}.shape is {shape}, which {groups} scales and {len(zero)} zero points do not divide. "
            "The checkpoint is damaged."
        )
    (outputs, inputs), size = shape, math.prod(shape) // groups
    codes = _codes(name, tensors, bits, (size, groups) if across else (groups, size)).view(outputs, inputs)
    qweight = exchange.packed_rows(lambda slab: codes[slab], outputs, inputs, bits)
    # A group may run on from one row into the next. Its parts are then groups of their own, on the same grid.
    if across:
        part, repeats = 1, inputs // math.gcd(groups, inputs)
        scale, zero = (each.repeat(repeats).view(-1, inputs) for each in (scale, zero))
    else:
        part = math.gcd(size, inputs)
        scale, zero = (each.repeat_interleave(size // part).view(outputs, -1) for each in (scale, zero))
    return exchange.assembled(qweight, scale, zero, inputs, Scheme(bits, part))


def _layout(weight: QuantWeight) -> tuple[int, tuple[int, int]]:
    """The axis, and the shape of the reshaped matrix."""
    groups = weight.scale.numel()
    size = weight.out_features * weight.in_features // groups
    return (0, (size, groups)) if weight.shares_scales else (1, (groups, size))


def check(weight: QuantWeight, kind: Kind) -> None:
    exchange.check_kind(kind, "linear", "head")
    exchange.check_bits(weight, 1, 2, 3, 4, 5, 6, 8)
    exchange.check_no_order(weight)
    exchange.check_whole_groups(weight)
    (rows, _), slices = _layout(weight)[1], len(_packing(weight.bits)[2])
    if weight.bits != 3 and rows % slices:
        raise Unfit(f"has {rows} groups, and HQQ packs {slices} at a time. Name it in skip, or change group_size")


def write(weight: QuantWeight, contents: Contents) -> dict[str, Tensor]:
    (axis, shape), (packing, dtype, shifts) = _layout(weight), _packing(weight.bits)
    codes = torch.empty((weight.out_features, weight.in_features), dtype=torch.uint8)
    for slab in exchange.slabs(*codes.shape):
        codes[slab] = weight.rows(slab).codes()
    words = torch.zeros((-(-shape[0] // len(shifts)), shape[1]), dtype=dtype)
    for part, shift in zip(codes.view(shape).split(len(words)), shifts, strict=False):
        words[: len(part)] |= part.to(dtype) << shift
    scale, zero = exchange.stored_scale(weight, contents.dtype), weight.zero()
    zero = zero.to(scale.dtype) if torch.equal(zero.to(scale.dtype).float(), zero) else zero
    numbers = {"nbits": weight.bits, "group_size": shape[axis], "axis": axis}
    return {
        "W_q": words,
        "scale": scale.reshape((-1, 1) if axis else (1, -1)),
        "zero": zero.reshape((-1, 1) if axis else (1, -1)),
        "shape": torch.tensor(codes.shape),
        "packing": _text(packing),
        "compute_dtype": _text(contents.dtype),
        "unpack_view_dtype": _text(dtype),
        **{leaf: torch.tensor(value, dtype=torch.int32) for leaf, value in numbers.items()},
        **{leaf: torch.tensor(value, dtype=torch.uint8) for leaf, value in _FLAGS.items()},
    }


def _quant_config(rounding: Rounding, axis: int) -> dict[str, Any]:
    flags = {flag: _FLAGS[flag] for flag in ("channel_wise", "optimize", "round_zero", "view_as_float")}
    weights = {"nbits": rounding[0], "group_size": None if rounding[1] == -1 else rounding[1], "axis": axis, **flags}
    return {
        "weight_quant_params": weights,
        "scale_quant_params": None,
        "zero_quant_params": None,
        "offload_meta": False,
    }


def settings(contents: Contents) -> dict[str, Any]:
    """Readers take each layer's settings from its tensors, so this gives only the commonest."""
    axis = 0 if all(layer.shares_scales for layer in contents.packed.values()) else 1
    config = _quant_config(contents.main_rounding(), axis)
    return {"quant_method": "hqq", "quant_config": config, "skip_modules": sorted(contents.dense)}
