"""AutoAWQ's two layouts, which have 4 bits. GEMM packs along outputs, even ones first. GEMV is our bit stream."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from . import stock_transformers, vllm
from .contents import Contents, LayerKind, Unfit
from .deferred import decoding, encoding, packing, rows, torch
from .headers import FLOATS, Shapes, Sizes, StoredLayer, ceil_div
from .interface import Encoder, Exporter, Format, Importer, Layout
from .settings import Foreign, Settings, as_word, parse_rounding, require_choice, unsupported

if TYPE_CHECKING:
    from torch import Tensor

    from ..tensor.weight import QuantWeight

_NAME = "awq"
_BITS = 4
_CODES_PER_WORD = 8
_GEMM_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # where each of eight neighbouring outputs lies in its word


def _recognizes(settings: Settings) -> bool:
    return "version" in settings or "zero_point" in settings


def _parse_config(settings: Settings) -> Foreign:
    if as_word(settings.get("backend")) == "llm-awq":
        raise unsupported(_NAME, "backend", "llm-awq", "AutoAWQ's layouts")
    symmetric = not settings.get("zero_point", True)
    rounding = parse_rounding(_NAME, [_BITS], settings.get("bits", _BITS), settings.get("group_size", 128), symmetric)
    version = as_word(settings.get("version", settings.get("checkpoint_format", "gemm")))
    return Foreign(_NAME, require_choice(_NAME, "version", version, ("gemm", "gemv")), (rounding,))


def _gemm_shapes(sizes: Sizes) -> Shapes:
    return {"qzeros": (sizes.groups, sizes.outputs // _CODES_PER_WORD), "scales": (sizes.groups, sizes.outputs)}


def _gemv_shapes(sizes: Sizes) -> Shapes:
    """Rows are padded, because its kernel reads the zero points of 1,024 inputs at once."""
    words_at_once = max(1, 128 // sizes.rounding.group_size)
    words = ceil_div(sizes.groups, _CODES_PER_WORD * words_at_once) * words_at_once
    return {"qzeros": (sizes.outputs, words), "scales": (sizes.outputs, _CODES_PER_WORD * words)}


def _measure(layer: StoredLayer) -> Sizes:
    height, words = layer.require("qweight", 2, ("int32",)).shape
    layer.require("qzeros", 2, ("int32",))
    layer.require("scales", 2, FLOATS)
    if layer.foreign.variant == "gemm":
        return layer.match_rounding(outputs=_CODES_PER_WORD * words, inputs=height, shapes_for=_gemm_shapes)
    return layer.match_rounding(outputs=height, inputs=_CODES_PER_WORD * words, shapes_for=_gemv_shapes)


def _words_of(outputs: slice) -> slice:
    """Returns the columns of a GEMM tensor that hold these outputs."""
    return slice(outputs.start // _CODES_PER_WORD, outputs.stop // _CODES_PER_WORD)


def _unpack_gemm(words: Tensor) -> Tensor:
    """int32 `[n, out / 8]` -> uint8 `[out, n]`. Transposing words is several times faster than transposing codes."""
    words = words.T.contiguous()
    return torch.stack([(words >> shift).to(torch.uint8) & 15 for shift in _GEMM_SHIFTS], 1).flatten(0, 1)


def _pack_gemm(codes: Tensor) -> Tensor:
    """uint8 `[out, n]` -> int32 `[n, out / 8]`."""
    words = codes.new_zeros((len(codes) // _CODES_PER_WORD, codes.shape[1]), dtype=torch.int32)
    for output, shift in enumerate(_GEMM_SHIFTS):
        words |= codes[output::_CODES_PER_WORD].int() << shift
    return words.T


def _decode(layer: StoredLayer, sizes: Sizes, tensors: Mapping[str, Tensor]) -> QuantWeight:
    decoding.check_finite(layer.name, tensors, "scales")
    qweight, qzeros, scales = tensors["qweight"], tensors["qzeros"], tensors["scales"]
    if layer.foreign.variant == "gemm":
        stream = rows.pack_in_slabs(
            lambda slab: _unpack_gemm(qweight[:, _words_of(slab)]), sizes.outputs, sizes.inputs, _BITS
        )
        return decoding.uniform_weight(stream, scales.T, _unpack_gemm(qzeros), sizes)

    # GEMV's padding hides a wrong group size from the shapes, but the padding itself is zero.
    groups = sizes.groups
    has_more = scales[:, groups:].any()
    if has_more or not scales[:, groups - 1].any():
        raise ValueError(
            f"{layer.name}.scales has {'more' if has_more else 'fewer'} than {groups} groups in a row. "
            "Is group_size in the config right?"
        )
    zeros = packing.unpack(qzeros, _BITS, _CODES_PER_WORD * qzeros.shape[1])
    return decoding.uniform_weight(qweight, scales[:, :groups], zeros[:, :groups], sizes)


def _check_layer(weight: QuantWeight, kind: LayerKind) -> None:
    encoding.check_kind(kind, ["linear"])
    encoding.check_bits(weight, [_BITS])
    encoding.check_whole_zeros(weight)
    encoding.check_no_order(weight)
    encoding.check_whole_groups(weight)
    if weight.out_features % _CODES_PER_WORD:
        raise Unfit(
            f"has {weight.out_features} outputs, which is not a multiple of 8. Name it in skip, or export to "
            "'compressed-tensors'"
        )


def _encode(weight: QuantWeight, contents: Contents) -> dict[str, Tensor]:
    qweight = torch.empty((weight.in_features, weight.out_features // _CODES_PER_WORD), dtype=torch.int32)
    for slab in rows.slabs(weight.out_features, weight.in_features):
        qweight[:, _words_of(slab)] = _pack_gemm(weight.rows(slab).codes())
    return {
        "qweight": qweight,
        "qzeros": _pack_gemm(encoding.whole_zeros(weight)),
        "scales": encoding.scale_to_store(weight, torch.float16).T,
    }


def _modules_to_not_convert(contents: Contents) -> list[str]:
    """AutoAWQ looks for these in names within a block, so they are also cut to that, if it catches no packed layer."""
    names = contents.dense_outside_experts | contents.dense_experts
    shortened = {re.sub(r"^.*?\.\d+\.", "", name) for name in names} | {f"{name}." for name in contents.dense_towers}
    return sorted(names | (shortened - _find_in_packed_names(shortened, contents)))


def _find_in_packed_names(texts: set[str], contents: Contents) -> set[str]:
    """Readers leave a layer dense if an entry of `modules_to_not_convert` is any part of its name."""
    packed = "\n".join({each for name in contents.packed_names for each in vllm.names_of(name)})
    return {text for text in texts if text in packed}


def _make_config(contents: Contents) -> dict[str, object]:
    group_size = contents.main_rounding.group_size
    for name, layer in contents.packed.items():
        if layer.rounding.group_size != group_size:
            raise ValueError(
                f"Cannot export to 'awq': it has one group size, {group_size}, and {name} has "
                f"{layer.rounding.group_size}. Take group_size out of overrides, or export to 'compressed-tensors' "
                "or 'gptq'."
            )
    return {
        "quant_method": _NAME,
        "version": "gemm",
        "bits": _BITS,
        "group_size": group_size,
        "zero_point": True,
        "modules_to_not_convert": _modules_to_not_convert(contents),
    }


def _reader_warnings(contents: Contents) -> Iterator[str]:
    objections = list(vllm.objections(contents))
    if ambiguous := _find_in_packed_names(contents.dense_outside_experts | contents.dense_experts, contents):
        objections.append(
            f"the name of the dense layer {min(ambiguous)} is part of a packed layer's, so it takes both for dense; "
            "export to 'compressed-tensors'"
        )
    yield from vllm.warnings(_NAME, objections)
    yield from stock_transformers.warnings(_NAME, stock_transformers.objections_to_experts(contents))


FORMAT = Format(
    _NAME,
    layout=Layout(markers=("qweight", "qzeros"), measure=_measure),
    importer=Importer(
        tensors=("qweight", "qzeros", "scales"),
        parse_config=_parse_config,
        decode=_decode,
        recognizes=_recognizes,
        side_files=("quant_config.json",),
        packs_conv1d=True,
        activation_scale="scales",
    ),
    exporter=Exporter(
        codebooks=("uniform",),
        check_layer=_check_layer,
        encoder=Encoder(encode=_encode, make_config=_make_config, reader_warnings=_reader_warnings),
    ),
)
