"""GPTQ's layout, as AutoGPTQ and GPTQModel write it: our bit stream transposed, with zero points packed along outputs.

Version 1 stores each zero point less one, so it has no room for 0. It is written only for symmetric models, as
GPTQModel refuses any other version 1 file that it did not make.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, NamedTuple, cast

from ..log import warn_once
from . import stock_transformers, vllm
from .contents import Contents, LayerKind, Unfit, expert_set_of
from .deferred import decoding, encoding, packing, torch
from .headers import FLOATS, INDICES, Shapes, Sizes, StoredLayer, ceil_div, missing_tensor
from .interface import DecodedLayer, Encoder, Exporter, Format, Importer, Layout
from .settings import (
    Foreign,
    Rounding,
    Settings,
    as_word,
    parse_rounding,
    require_choice,
    require_mapping,
    require_unset,
)

if TYPE_CHECKING:
    from torch import Tensor

    from ..tensor.weight import QuantWeight

_NAME = "gptq"
_WIDTHS = (2, 3, 4, 8)
_VERSIONS = {"gptq": "v1", "gptq_v2": "v2"}  # by `checkpoint_format`
_WORD_BITS = {"int32": 32, "int16": 16, "int8": 8, "int64": 64}  # GPTQModel lets its user choose the word


class _Details(NamedTuple):
    by_gptqmodel: bool
    word_dtypes: tuple[str, ...]  # those that the config allows
    states_act_order: bool  # the oldest configs have no `desc_act`, and their layers may have no `g_idx`


def _recognizes(settings: Settings) -> bool:
    """AutoAWQ's settings have `bits` too, but also one of these two keys."""
    return "bits" in settings and settings.keys().isdisjoint({"version", "zero_point"})


def _parse_config(settings: Settings) -> Foreign:
    layout = as_word(settings.get("checkpoint_format", "gptq"))
    version = _VERSIONS[require_choice(_NAME, "checkpoint_format", layout, _VERSIONS)]
    require_unset(_NAME, settings, "is_marlin_format", "rotation", "adapter")
    base = {"bits": 4, "group_size": -1, "sym": True, **settings}
    # `dynamic` maps patterns to changes. A pattern that starts with "-:" leaves layers dense.
    overridden = [
        {**base, **require_mapping("dynamic", changes)}
        for pattern, changes in require_mapping("dynamic", settings.get("dynamic", {})).items()
        if changes and not pattern.startswith("-:")
    ]
    roundings = [
        parse_rounding(_NAME, _WIDTHS, each["bits"], each["group_size"], each["sym"]) for each in (base, *overridden)
    ]
    meta, weights_name = settings.get("meta"), settings.get("model_file_base_name")
    by_gptqmodel = isinstance(meta, Mapping) and "gptqmodel" in str(meta.get("quantizer")).lower()
    word = as_word(settings.get("pack_dtype")).removeprefix("torch.")
    details = _Details(
        by_gptqmodel=by_gptqmodel,
        word_dtypes=(word,) if word in _WORD_BITS else tuple(_WORD_BITS),
        states_act_order=any(each.get("desc_act") and not each.get("static_groups") for each in (base, *overridden)),
    )
    return Foreign(
        _NAME,
        version,
        tuple(dict.fromkeys(roundings)),
        act_order=bool(settings.get("desc_act", True)) and not settings.get("static_groups"),
        weights_name=weights_name if isinstance(weights_name, str) else None,
        details=details,
    )


def _details(foreign: Foreign) -> _Details:
    return cast(_Details, foreign.details)


def _has_g_idx(layer: StoredLayer) -> bool:
    return "g_idx" in layer and 0 not in layer.headers["g_idx"].shape


def _measure(layer: StoredLayer) -> Sizes:
    qweight = layer.require("qweight", 2, _details(layer.foreign).word_dtypes)
    qzeros = layer.require("qzeros", 2, _details(layer.foreign).word_dtypes)
    layer.require("scales", 2, FLOATS)
    if qweight.dtype != qzeros.dtype:
        raise ValueError(
            f"{layer.name}.qweight is torch.{qweight.dtype}, and {layer.name}.qzeros is torch.{qzeros.dtype}; they "
            "must be the same. The checkpoint is damaged."
        )
    word_bits = _WORD_BITS[qweight.dtype]
    words, outputs = qweight.shape
    if _has_g_idx(layer):
        layer.check_dtype("g_idx", INDICES)
        inputs = prod(layer.headers["g_idx"].shape)
    else:
        bits = max(1, qzeros.shape[1] * word_bits // outputs)
        inputs = max(1, words * word_bits // bits)

    def shapes_for(sizes: Sizes) -> Shapes:
        bits = sizes.rounding.bits
        return {
            "qweight": (ceil_div(inputs * bits, word_bits), outputs),
            "qzeros": (sizes.groups, ceil_div(outputs * bits, word_bits)),
            "scales": (sizes.groups, outputs),
        }

    return layer.match_rounding(outputs, inputs, shapes_for)


def _unpack_zeros(words: Tensor, sizes: Sizes, foreign: Foreign) -> Tensor:
    """Returns uint8 `[groups, out]`. The writers of version 1 differ on what they store for a zero point of 0."""
    bits, by_gptqmodel = sizes.rounding.bits, _details(foreign).by_gptqmodel
    if foreign.variant == "v2":
        return packing.unpack(decoding.as_words(words), bits, sizes.outputs)
    if by_gptqmodel and bits != 3:  # it subtracts from whole words, so a 0 borrows from its neighbour
        word_of_ones = packing.pack(torch.ones((1, 64), dtype=torch.uint8), bits).view(words.dtype)[0, 0]
        return packing.unpack(decoding.as_words(words + word_of_ones), bits, sizes.outputs)
    zeros = (packing.unpack(decoding.as_words(words), bits, sizes.outputs) + 1) & (2**bits - 1)
    if not by_gptqmodel and not zeros.all():
        warn_once(
            "this GPTQ v1 checkpoint has zero points of 0, which AutoGPTQ stored in a way that spoils the ones "
            "beside them. A few groups may be wrong, in any reader."
        )
    return zeros


def _check_version(layer: StoredLayer, rounding: Rounding, zeros: Tensor) -> None:
    """A symmetric layer's zero points are known, so they show if the config names the wrong version."""
    version = layer.foreign.variant
    error, right_format = (1, "gptq_v2") if version == "v1" else (-1, "gptq")
    if rounding.symmetric and (zeros == 2 ** (rounding.bits - 1) + error).all():
        raise ValueError(
            f"{layer.name}.qzeros is off by one for a symmetric GPTQ {version} layer. "
            f'Set checkpoint_format to "{right_format}" in the config.'
        )


def _decode(layer: StoredLayer, sizes: Sizes, tensors: Mapping[str, Tensor]) -> QuantWeight:
    decoding.check_finite(layer.name, tensors, "scales")
    zeros = _unpack_zeros(tensors["qzeros"], sizes, layer.foreign)
    _check_version(layer, sizes.rounding, zeros)
    weight = decoding.uniform_weight(decoding.as_words(tensors["qweight"].T), tensors["scales"].T, zeros.T, sizes)
    if not _has_g_idx(layer):
        return weight
    return decoding.sort_by_group(f"{layer.name}.g_idx", weight, tensors["g_idx"])


def _check_complete(layers: Sequence[DecodedLayer], foreign: Foreign) -> None:
    """`g_idx` is optional, since it says nothing new without act-order, or with one group for each row."""
    lacking = next((layer for layer in layers if layer.sizes.groups > 1 and not _has_g_idx(layer.stored)), None)
    if lacking and _details(foreign).states_act_order:
        raise missing_tensor(lacking.stored.name, "g_idx", "the config has desc_act=true")
    if lacking and any(layer.has_order for layer in layers):
        raise missing_tensor(lacking.stored.name, "g_idx", "other layers have act-order groups")


def _check_layer(weight: QuantWeight, kind: LayerKind) -> None:
    encoding.check_kind(kind, ("linear", "conv1d", "head"))
    encoding.check_bits(weight, _WIDTHS)
    encoding.check_whole_zeros(weight)
    if weight.in_features * weight.bits % 32 or weight.out_features * weight.bits % 32:
        raise Unfit(
            f"is {weight.out_features} x {weight.in_features}, which does not fill whole 32-bit words at "
            f"{weight.bits} bits. Name it in skip, or export to 'compressed-tensors'"
        )


def _encode(weight: QuantWeight, contents: Contents) -> dict[str, Tensor]:
    qweight, group_of = encoding.undo_order(weight)
    zeros = encoding.whole_zeros(weight).T
    return {
        "qweight": qweight.T,
        "qzeros": packing.pack(zeros - 1 if contents.symmetric else zeros, weight.bits),
        "scales": encoding.scale_to_store(weight, contents.dtype).T,
        "g_idx": group_of,
    }


def _pattern(names: Iterable[str]) -> str:
    """Returns a regular expression for one layer or set of experts, and all within it, under any of its names.

    vLLM matches it against its own names, as it renames no pattern.
    """
    aliases = sorted({alias for name in names for alias in vllm.names_of(name)})
    return rf"^(?:{'|'.join(map(re.escape, aliases))})(?:\.|$)"


def _rounding_settings(rounding: Rounding) -> dict[str, object]:
    return {"bits": rounding.bits, "group_size": rounding.group_size, "sym": rounding.symmetric}


def _make_dynamic(contents: Contents) -> dict[str, object]:
    """Lists the layers that are dense or have their own rounding. vLLM asks about each set of experts as a whole."""
    dense = sorted(contents.dense_outside_experts | contents.dense_experts)
    dynamic: dict[str, object] = {f"-:{_pattern([name])}": {} for name in dense if "." in name}
    for name, layer in contents.packed.items():
        if layer.rounding == contents.main_rounding:
            continue
        if (expert_set := expert_set_of(name)) is None:
            names = contents.names_of(name)
        elif expert_set in contents.uneven_experts:
            names = [name]
        else:
            names = [expert_set, *(each for each in layer.module_names if each != name)]
        dynamic[f"+:{_pattern(names)}"] = _rounding_settings(layer.rounding)
    return dynamic


def _make_config(contents: Contents) -> dict[str, object]:
    dynamic = _make_dynamic(contents)
    return {
        "quant_method": _NAME,
        **_rounding_settings(contents.main_rounding),
        "desc_act": any(layer.has_order for layer in contents.packed.values()),
        "lm_head": any(layer.kind == "head" for layer in contents.packed.values()),
        "checkpoint_format": "gptq" if contents.symmetric else "gptq_v2",
        "pack_dtype": "int32",
        **({"dynamic": dynamic} if dynamic else {}),
    }


def _reader_warnings(contents: Contents) -> Iterator[str]:
    objections = list(vllm.objections(contents))
    if not contents.symmetric:
        objections.append("it reads only symmetric GPTQ; set symmetric=True, or export to 'compressed-tensors'")
    yield from vllm.warnings(_NAME, objections)
    yield from stock_transformers.warnings(_NAME, _transformers_objections(contents))


def _transformers_objections(contents: Contents) -> Iterator[str]:
    """It reads no `dynamic`, and packs every linear layer of the blocks, and nothing else, in the same way."""
    yield from stock_transformers.objections_to_experts(contents)
    block_lists = {_block_list_of(name) for name in contents.packed}
    is_even = len({layer.rounding for layer in contents.packed.values()}) == 1
    is_one_list = len(block_lists) == 1 and None not in block_lists
    if not (is_even and is_one_list and block_lists.isdisjoint(map(_block_list_of, contents.dense))):
        yield (
            "it takes all the linear layers of one list of blocks, and no others, to have one scheme; "
            "open it with GPTQModel.load"
        )


def _block_list_of(name: str) -> str | None:
    return match[1] if (match := re.match(r"(.*?)\.\d+\.", name)) else None


FORMAT = Format(
    _NAME,
    layout=Layout(markers=("qweight", "qzeros"), measure=_measure),
    importer=Importer(
        tensors=("qweight", "qzeros", "scales", "g_idx"),
        parse_config=_parse_config,
        decode=_decode,
        check_complete=_check_complete,
        recognizes=_recognizes,
        side_files=("quantize_config.json", "quant_config.json"),
        packs_conv1d=True,
    ),
    exporter=Exporter(
        codebooks=("uniform",),
        check_layer=_check_layer,
        encoder=Encoder(
            encode=_encode,
            make_config=_make_config,
            reader_warnings=_reader_warnings,
            side_file="quantize_config.json",  # where AutoGPTQ and GPTQModel look first
        ),
    ),
)
