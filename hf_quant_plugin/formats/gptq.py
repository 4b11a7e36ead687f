"""GPTQ's layout, as AutoGPTQ and GPTQModel write it: our bit stream transposed, with zero points packed along outputs.

Version 1 stores each zero point less one, so it has no room for 0. It is written only for symmetric models, as
GPTQModel refuses any other version 1 file that it did not make.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..log import warn_once
from ..tensor.packing import pack, unpack
from ..tensor.weight import QuantWeight, Scheme, in_input_order
from . import exchange, vllm
from .exchange import Contents, Kind, Shapes, Unfit
from .foreign import Foreign

TENSORS = ("qweight", "qzeros", "scales", "g_idx")
_WORDS = (torch.int32, torch.int16, torch.int8, torch.int64)


def _as_int32(words: Tensor) -> Tensor:
    stream = words.reshape(-1).view(torch.uint8).view(len(words), -1)
    return (pad(stream, (0, -stream.shape[1] % 4)) if stream.shape[1] % 4 else stream).view(torch.int32)


def _zeros(words: Tensor, scheme: Scheme, foreign: Foreign, outputs: int) -> Tensor:
    """`[groups, out]`. The writers of version 1 differ on what they store for a zero point of 0."""
    bits = scheme.bits
    if foreign.variant == "v2":
        return unpack(_as_int32(words), bits, outputs)
    if foreign.by_gptqmodel and bits != 3:  # it subtracts from whole words, so a 0 borrows from its neighbour
        ones = pack(torch.ones((1, 64), dtype=torch.uint8), bits).view(words.dtype)[0, 0]
        return unpack(_as_int32(words + ones), bits, outputs)
    zeros = (unpack(_as_int32(words), bits, outputs) + 1) & scheme.max_code
    if not foreign.by_gptqmodel and not zeros.all():
        warn_once(
            "this GPTQ v1 checkpoint has zero points of 0, which AutoGPTQ stored in a way that spoils the ones "
            "beside them. A few groups may be wrong, in any reader."
        )
    return zeros


def read(name: str, tensors: Mapping[str, Tensor], foreign: Foreign) -> QuantWeight:
    qweight, qzeros, scales = (exchange.needed(name, tensors, leaf, 2) for leaf in TENSORS[:3])
    exchange.check_dtype(name, tensors, TENSORS[:2], *_WORDS)
    exchange.check_floats(name, tensors, "scales")
    group_of = tensors["g_idx"] if "g_idx" in tensors and tensors["g_idx"].numel() else None
    outputs, word = qweight.shape[1], 8 * qweight.element_size()
    bits = max(1, qzeros.shape[1] * word // outputs)
    inputs = max(1, len(qweight) * word // bits) if group_of is None else group_of.numel()

    def shapes(scheme: Scheme) -> Shapes:
        groups = -(-inputs // scheme.group_size)
        return {
            "qweight": (-(-inputs * scheme.bits // word), outputs),
            "qzeros": (groups, -(-outputs * scheme.bits // word)),
            "scales": (groups, outputs),
        }

    scheme = exchange.matching_scheme(name, tensors, foreign, inputs, shapes)
    zeros = _zeros(qzeros, scheme, foreign, outputs)
    if scheme.symmetric and (zeros == scheme.middle + (1 if foreign.variant == "v1" else -1)).all():
        right = "gptq_v2" if foreign.variant == "v1" else "gptq"
        raise ValueError(
            f"{name}.qzeros is off by one for a symmetric GPTQ {foreign.variant} layer. "
            f'Set checkpoint_format to "{right}" in the config.'
        )
    weight = exchange.assembled(_as_int32(qweight.T), scales.T, zeros.T, inputs, scheme)
    return weight if group_of is None else exchange.sorted_by_group(f"{name}.g_idx", weight, group_of)


def check(weight: QuantWeight, kind: Kind) -> None:
    exchange.check_kind(kind, "linear", "conv1d", "head")
    exchange.check_bits(weight, 2, 3, 4, 8)
    exchange.check_whole_zeros(weight)
    if weight.in_features * weight.bits % 32 or weight.out_features * weight.bits % 32:
        raise Unfit(
            f"is {weight.out_features} x {weight.in_features}, which does not fill whole 32-bit words at "
            f"{weight.bits} bits. Name it in skip, or export to 'compressed-tensors'"
        )


def write(weight: QuantWeight, contents: Contents) -> dict[str, Tensor]:
    qweight, order, inputs = weight.qweight, weight.input_order, weight.in_features
    if order is not None:
        qweight = exchange.packed_rows(
            lambda slab: in_input_order(weight.rows(slab).codes(), order), weight.out_features, inputs, weight.bits
        )
    zeros = exchange.whole_zeros(weight).T
    return {
        "qweight": qweight.T,
        "qzeros": pack(zeros - 1 if contents.symmetric else zeros, weight.bits),
        "scales": exchange.stored_scale(weight, contents.dtype).T,
        "g_idx": in_input_order(torch.arange(inputs, dtype=torch.int32) // weight.group_size, order),
    }


def _pattern(name: str) -> str:
    """vLLM matches these against the names of the layers that it has fused."""
    path, dot, leaf = name.rpartition(".")
    return "|".join(f"^{re.escape(path + dot + each)}$" for each in vllm.names_of(leaf))


def settings(contents: Contents) -> dict[str, Any]:
    keys, main = ("bits", "group_size", "sym"), contents.main_rounding()
    dynamic: dict[str, Any] = {f"-:{_pattern(name)}": {} for name in contents.dense if "." in name}
    for name, layer in contents.packed.items():
        if layer.rounding != main:
            dynamic[f"+:{_pattern(name)}"] = dict(zip(keys, layer.rounding, strict=True))
    return {
        "quant_method": "gptq",
        **dict(zip(keys, main, strict=True)),
        "desc_act": any(layer.has_order for layer in contents.packed.values()),
        "lm_head": any(layer.kind == "head" for layer in contents.packed.values()),
        "checkpoint_format": "gptq" if contents.symmetric else "gptq_v2",
        "pack_dtype": "int32",
        **({"dynamic": dynamic} if dynamic else {}),
    }
