"""AutoAWQ's layouts, which have 4 bits. GEMM packs along outputs, even ones first; GEMV is our bit stream."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..tensor.packing import unpack
from ..tensor.weight import QuantWeight, Scheme
from . import exchange
from .exchange import Contents, Kind, Shapes, Unfit
from .foreign import Foreign

TENSORS = ("qweight", "qzeros", "scales")
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of the eight outputs in a GEMM word


def _unpack_gemm(words: Tensor) -> Tensor:
    """int32 `[n, out / 8]` -> uint8 `[out, n]`. Transposing words is several times faster than transposing codes."""
    words = words.T.contiguous()
    return torch.stack([(words >> shift).to(torch.uint8) & 15 for shift in _SHIFTS], 1).flatten(0, 1)


def _pack_gemm(codes: Tensor) -> Tensor:
    words = codes.new_zeros((len(codes) // 8, codes.shape[1]), dtype=torch.int32)
    for output, shift in enumerate(_SHIFTS):
        words |= codes[output::8].int() << shift
    return words.T


def read(name: str, tensors: Mapping[str, Tensor], foreign: Foreign) -> QuantWeight:
    qweight, qzeros, scales = (exchange.needed(name, tensors, leaf, 2) for leaf in TENSORS)
    exchange.check_dtype(name, tensors, TENSORS[:2], torch.int32)
    exchange.check_floats(name, tensors, "scales")
    is_gemm = foreign.variant == "gemm"
    rows, columns = len(qweight), 8 * qweight.shape[1]
    outputs, inputs = (columns, rows) if is_gemm else (rows, columns)

    def shapes(scheme: Scheme) -> Shapes:
        groups = -(-inputs // scheme.group_size)
        if is_gemm:
            return {"qzeros": (groups, outputs // 8), "scales": (groups, outputs)}
        step = max(1, 128 // scheme.group_size)  # its kernel reads the zero points of 1,024 inputs at once
        words = -(-groups // (8 * step)) * step
        return {"qzeros": (outputs, words), "scales": (outputs, 8 * words)}

    scheme = exchange.matching_scheme(name, tensors, foreign, inputs, shapes)
    if is_gemm:
        stream = exchange.packed_rows(
            lambda s: _unpack_gemm(qweight[:, s.start // 8 : s.stop // 8]), outputs, inputs, 4
        )
        return exchange.assembled(stream, scales.T, _unpack_gemm(qzeros), inputs, scheme)
    groups = -(-inputs // scheme.group_size)
    if scales[:, groups:].any():  # padding hides a wrong group size from the shapes
        raise ValueError(f"{name}.scales has more than {groups} groups in a row. Is group_size in the config right?")
    if not scales[:, groups - 1].any():
        raise ValueError(f"{name}.scales has fewer than {groups} groups in a row. Is group_size in the config right?")
    return exchange.assembled(
        qweight, scales[:, :groups], unpack(qzeros, 4, 8 * qzeros.shape[1])[:, :groups], inputs, scheme
    )


def check(weight: QuantWeight, kind: Kind) -> None:
    exchange.check_kind(kind, "linear")
    exchange.check_bits(weight, 4)
    exchange.check_whole_zeros(weight)
    exchange.check_no_order(weight)
    exchange.check_whole_groups(weight)
    if weight.out_features % 8:
        raise Unfit(
            f"has {weight.out_features} outputs, which is not a multiple of 8. Name it in skip, or export to "
            "'compressed-tensors'"
        )


def write(weight: QuantWeight, contents: Contents) -> dict[str, Tensor]:
    qweight = torch.empty((weight.in_features, weight.out_features // 8), dtype=torch.int32)
    for slab in exchange.slabs(weight.out_features, weight.in_features):
        qweight[:, slab.start // 8 : slab.stop // 8] = _pack_gemm(weight.rows(slab).codes())
    return {
        "qweight": qweight,
        "qzeros": _pack_gemm(exchange.whole_zeros(weight)),
        "scales": exchange.stored_scale(weight, torch.float16).T,
    }


def _not_converted(contents: Contents) -> list[str]:
    """AutoAWQ looks for these in names within a block, so they are cut to that unless it catches a packed layer."""
    packed = "\n".join(contents.packed)
    in_block = {name: re.sub(r"^.*?\.\d+\.", "", name) for name in contents.dense}
    safe = {short for short in set(in_block.values()) if short not in packed}
    return sorted({short if short in safe else name for name, short in in_block.items()})


def settings(contents: Contents) -> dict[str, Any]:
    _, group_size, _ = contents.main_rounding()
    for name, layer in contents.packed.items():
        if layer.rounding[1] != group_size:
            raise ValueError(
                f"Cannot export to 'awq': it has one group size, {group_size}, and {name} has {layer.rounding[1]}. "
                "Take group_size out of overrides, or export to 'compressed-tensors' or 'gptq'."
            )
    return {
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "group_size": group_size,
        "zero_point": True,
        "modules_to_not_convert": _not_converted(contents),
    }
