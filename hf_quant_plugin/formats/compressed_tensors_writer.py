"""Writes compressed-tensors: uniform codes, FP8, MXFP4 and NVFP4. compressed_tensors.py reads it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from ..tensor.scheme import UNIFORM
from . import stock_transformers, vllm
from .contents import Contents, LayerKind, PackedLayer, Unfit, expert_set_of
from .deferred import encoding, packing, torch
from .interface import Encoder, Exporter
from .settings import Rounding

if TYPE_CHECKING:
    from torch import Tensor

    from ..tensor.weight import QuantWeight

_NAME = "compressed-tensors"
_EVERY_EXPERT = r"re:.*experts\.\d+\."
# vLLM has no kernel for FP8 experts with 16-bit activations, unless the config lets it round them.
_FP8_ACTIVATIONS = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "token", "dynamic": True}

_Scheme = tuple[str, Rounding]  # with the codebook first


# Tensors.


def _encode_uniform(weight: QuantWeight, contents: Contents) -> dict[str, Tensor]:
    tensors = {
        "weight_packed": weight.qweight,
        "weight_scale": encoding.scale_to_store(weight, contents.dtype),
        "weight_shape": torch.tensor([weight.out_features, weight.in_features]),
    }
    if weight.zero_point is not None:
        tensors["weight_zero_point"] = packing.pack(encoding.whole_zeros(weight).T, weight.bits).T
    return tensors


def _as_bytes(weight: QuantWeight) -> Tensor:
    """Our bit stream has the first code in the lowest bits, as these layouts do, but pads each row to a word."""
    return weight.qweight.contiguous().view(torch.uint8)[:, : weight.in_features * weight.bits // 8]


def _encode_fp8(weight: QuantWeight, contents: Contents) -> dict[str, Tensor]:
    # The library multiplies in the dtype of the scales, and fp16 would round the products.
    return {"weight": _as_bytes(weight).view(torch.float8_e4m3fn), "weight_scale": weight.scale.float()}


def _encode_mxfp4(weight: QuantWeight, contents: Contents) -> dict[str, Tensor]:
    return {"weight_packed": _as_bytes(weight), "weight_scale": weight.scale}


def _encode_nvfp4(weight: QuantWeight, contents: Contents) -> dict[str, Tensor]:
    """Every row must have the same `super_scale` by now. Readers divide by the global scale."""
    return {
        "weight_packed": _as_bytes(weight),
        "weight_scale": weight.scale.view(torch.float8_e4m3fn),
        "weight_global_scale": 1 / weight.extra["super_scale"][0, :1],
    }


class _Variant(NamedTuple):
    """How one codebook is stored."""

    format: str
    encode: Callable[[QuantWeight, Contents], dict[str, Tensor]]
    settings: Mapping[str, str]  # of `weights` in a config group, beside the sizes


_VARIANTS = {
    UNIFORM: _Variant("pack-quantized", _encode_uniform, {"type": "int"}),
    "fp8": _Variant("float-quantized", _encode_fp8, {"type": "float"}),
    "mxfp4": _Variant("mxfp4-pack-quantized", _encode_mxfp4, {"type": "float", "scale_dtype": "torch.uint8"}),
    "nvfp4": _Variant(
        "nvfp4-pack-quantized",
        _encode_nvfp4,
        {"type": "float", "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
    ),
}
_FP4_GROUP_SIZES = {"mxfp4": 32, "nvfp4": 16}


def _check_layer(weight: QuantWeight, kind: LayerKind) -> None:
    encoding.check_kind(kind, ("linear", "head", "embedding"))
    encoding.check_no_order(weight)
    if weight.codebook == UNIFORM:
        encoding.check_bits(weight, range(2, 9))
        encoding.check_whole_zeros(weight)
    if (size := _FP4_GROUP_SIZES.get(weight.codebook)) and (weight.in_features % size or weight.group_size != size):
        raise Unfit(
            f"has {weight.in_features} inputs, which are not whole {weight.codebook} groups of {size}. "
            "Name it in skip, or give it codebook='fp8' in overrides"
        )
    encoding.check_whole_groups(weight)


def _encode(weight: QuantWeight, contents: Contents) -> dict[str, Tensor]:
    return _VARIANTS[weight.codebook].encode(weight, contents)


# The config.


def _make_group(scheme: _Scheme, targets: list[str], is_for_experts: bool) -> dict[str, object]:
    codebook, (bits, group_size, symmetric) = scheme
    grouping = {"strategy": "channel"} if group_size == -1 else {"strategy": "group", "group_size": group_size}
    variant = _VARIANTS[codebook]
    weights = {"num_bits": bits, "symmetric": symmetric, **grouping, **variant.settings}
    activations = {"input_activations": _FP8_ACTIVATIONS} if is_for_experts and codebook == "fp8" else {}
    return {"format": variant.format, "targets": list(dict.fromkeys(targets)), "weights": weights, **activations}


def _layers_outside_experts(contents: Contents) -> dict[str, PackedLayer]:
    return {name: layer for name, layer in contents.packed.items() if not expert_set_of(name)}


def _find_layer_targets(contents: Contents) -> dict[_Scheme, list[str]]:
    """A layer's name outranks its class, so a class stands for the layers that no other group names."""
    layers = _layers_outside_experts(contents)
    targets: dict[_Scheme, list[str]] = defaultdict(list)
    named_by_class = set()
    # vLLM often gives an embedding no name, so only its class can match.
    for kind, class_name in (("linear", "Linear"), ("embedding", "Embedding")):
        for scheme, _ in Counter(layer.scheme for layer in layers.values() if layer.kind == kind).most_common(1):
            targets[scheme].append(class_name)
            named_by_class.add((kind, scheme))
    for name, layer in layers.items():
        if (layer.kind, layer.scheme) not in named_by_class:
            targets[layer.scheme] += contents.names_of(name)
        if layer.kind == "head":  # vLLM renames no target without a dot, and may nest the head in a language model
            targets[layer.scheme].append(f"language_model.{name.rpartition('.')[2]}")
    return targets


def _find_expert_targets(contents: Contents) -> dict[_Scheme, list[str]]:
    """transformers 5 gives all experts the first group with a regular expression that has the word "experts"."""
    targets: dict[_Scheme, list[str]] = defaultdict(list)
    for layers in contents.packed_experts.values():
        for name, layer in layers.items():
            targets[layer.scheme].append(name)
    return {scheme: [_EVERY_EXPERT] for scheme in targets} if len(targets) == 1 else targets


def _make_ignore(contents: Contents) -> list[str]:
    """Readers make up names for stacked experts and for the inside of a tower, so those go in as prefixes."""
    prefixes = (contents.dense_experts & set(contents.dense_stacks)) | contents.dense_towers
    names = {*contents.dense, *(rf"re:^{re.escape(prefix)}\." for prefix in prefixes)}
    if any(layer.kind == "embedding" for layer in contents.packed.values()):
        names.update(contents.dense_embeddings)
    return sorted(names)


def _make_config(contents: Contents) -> dict[str, object]:
    groups = [
        *(_make_group(*group, is_for_experts=False) for group in _find_layer_targets(contents).items()),
        *(_make_group(*group, is_for_experts=True) for group in _find_expert_targets(contents).items()),
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": _NAME,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": _make_ignore(contents),
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
    }


# Warnings.


def _transformers_objections_to_experts(contents: Contents) -> Iterator[str]:
    if reasons := list(stock_transformers.objections_to_stacks(contents)):
        yield from reasons
        return
    experts = {layer.scheme for layers in contents.packed_experts.values() for layer in layers.values()}
    if len(experts) > 1:
        yield "version 5 needs one scheme for all experts; change overrides or target_bits"
    if not all(rounding.symmetric for _, rounding in experts):
        yield "version 5 drops the zero points of experts; quantize with symmetric=True"
    if any(codebook == "nvfp4" for codebook, _ in experts):
        yield "version 5 drops the global scales of NVFP4 experts; quantize with codebook='mxfp4'"
    if any(map(expert_set_of, contents.dense)):
        yield "version 5 does not load dense experts beside packed layers; take the experts out of skip"


def _transformers_objections(contents: Contents) -> Iterator[str]:
    yield from _transformers_objections_to_experts(contents)
    if towers := ", ".join(sorted(contents.packed_towers)):
        yield f"it cannot pack some encoders, such as SigLIP; name {towers} in skip"
    layers = _layers_outside_experts(contents).values()
    if contents.dtype != torch.bfloat16 and any(layer.codebook in _FP4_GROUP_SIZES for layer in layers):
        yield "it runs FP4 layers only in bf16; open it with dtype=torch.bfloat16"
    if any(layer.kind == "embedding" for layer in layers):
        if len({layer.scheme for layer in layers}) > 1:
            yield "it opens packed embeddings only if all layers have their scheme; leave embedding_bits out"
        else:
            yield "it opens packed embeddings only with quantization_config=CompressedTensorsConfig(dequantize=True)"


def _reader_warnings(contents: Contents) -> Iterator[str]:
    yield from vllm.warnings(_NAME, vllm.objections(contents))
    yield from stock_transformers.warnings(_NAME, _transformers_objections(contents))
    if any(layer.codebook == "fp8" for layers in contents.packed_experts.values() for layer in layers.values()):
        yield "this export lets readers round the inputs of its FP8 experts to FP8, as vLLM serves them no other way."


EXPORTER = Exporter(
    codebooks=tuple(_VARIANTS),
    check_layer=_check_layer,
    encoder=Encoder(encode=_encode, make_config=_make_config, reader_warnings=_reader_warnings),
)
