"""What vLLM 0.35 serves, and what it calls a model's layers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..tensor.scheme import UNIFORM
from .contents import Contents, PackedLayer

# It runs each of these sets of layers as one matrix, under one of these names.
_FUSED = {
    ("q_proj", "k_proj", "v_proj"): ("qkv_proj",),
    ("query", "key", "value"): ("qkv_proj",),
    ("gate_proj", "up_proj"): ("gate_up_proj",),
    ("w1", "w3"): ("gate_up_proj", "w13"),
    ("q_a_proj", "kv_a_proj_with_mqa"): ("fused_qkv_a_proj",),
    ("in_proj_qkv", "in_proj_z"): ("in_proj_qkvz",),
    ("in_proj_b", "in_proj_a"): ("in_proj_ba",),
}
_FUSED_WITH = {part: parts for parts in _FUSED for part in parts}
_GROUP_SIZES = (32, 64, 128, -1)


def fused_set_of(name: str) -> tuple[str, tuple[str, ...]]:
    """Returns a layer's parent, and the names in it of all the layers that it is joined with, its own included."""
    parent, _, leaf = name.rpartition(".")
    return parent, _FUSED_WITH.get(leaf, (leaf,))


def names_of(name: str) -> set[str]:
    """Returns the names that it may have for a layer: as it is, joined to others, or in a multimodal model."""
    parent, parts = fused_set_of(name)
    names = {name, *(f"{parent}.{fused}" for fused in _FUSED.get(parts, ()))}
    return names | set(map(_name_in_multimodal_model, names))


def _name_in_multimodal_model(name: str) -> str:
    """It keeps a whole language model, with its head, beside the other towers. transformers has them in `model`."""
    if name.startswith("model.language_model."):
        return name.replace("model.language_model.", "language_model.model.", 1)
    return name if name.startswith("model.layers.") else name.removeprefix("model.")


def warnings(format: str, objections: Iterable[str]) -> Iterator[str]:
    """Joins the objections into one warning, if there are any."""
    if distinct := sorted(set(objections)):
        yield f"vLLM may not serve this {format} export: {'. Also, '.join(distinct)}."


def objections(contents: Contents) -> Iterator[str]:
    """Gives each reason that it would not serve a model in any format, with what to change."""
    for layer in contents.packed.values():
        yield from _objections_to_embedding(layer) if layer.kind == "embedding" else _objections_to_linear(layer)
    yield from _objections_to_fused_layers(contents)
    if contents.uneven_experts:
        yield "it needs one scheme for all the layers of a block's experts; change overrides, skip or target_bits"
    if towers := ", ".join(sorted(contents.packed_towers)):
        yield f"in many architectures it unpacks only the language model; name {towers} in skip"


def _objections_to_linear(layer: PackedLayer) -> Iterator[str]:
    bits, group_size, symmetric = layer.rounding
    if layer.codebook == "fp8" and group_size != -1:
        yield "its FP8 kernels take one scale for each output; quantize with group_size=-1"
    if layer.codebook != UNIFORM:
        return
    if bits != 4 and not (bits == 8 and symmetric):
        yield "its fast kernels take bits=4, or bits=8 with symmetric=True"
    if group_size not in _GROUP_SIZES:
        yield "its kernels take a group_size of 32, 64, 128 or -1"
    if layer.inputs % group_size:
        yield "its kernels need a group_size that divides every layer's inputs"
    if layer.has_order:
        yield "it does not run act-order groups (desc_act); quantize the original with method='gptq'"


def _objections_to_embedding(layer: PackedLayer) -> Iterator[str]:
    if layer.codebook == UNIFORM and layer.rounding.symmetric and layer.rounding.bits in (2, 4, 8):
        yield "it unpacks embeddings only in some architectures, such as Llama; for others, leave embedding_bits out"
    else:
        yield "its embeddings take uniform codes of 2, 4 or 8 bits with symmetric=True; or leave embedding_bits out"


def _objections_to_fused_layers(contents: Contents) -> Iterator[str]:
    fused: dict[tuple[str, tuple[str, ...]], list[PackedLayer | None]] = defaultdict(list)
    for name in (*contents.packed, *contents.dense):
        fused[fused_set_of(name)].append(contents.packed.get(name))
    for (parent, parts), layers in fused.items():
        if len({layer and layer.scheme for layer in layers}) > 1:
            yield f"it needs one scheme for {', '.join(parts)}; change overrides, skip or target_bits"
        elif len({layer and layer.global_scale for layer in layers}) > 1:
            yield (
                f"it takes one NVFP4 global scale for {', '.join(parts)} in {parent}, and would give wrong numbers, "
                "as none holds them all exactly; give those layers codebook='fp8' in overrides"
            )
