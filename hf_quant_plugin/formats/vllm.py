"""What vLLM serves, as read from its source."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from .contents import Contents
from .settings import Rounding

# It runs each of these as one matrix.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_GROUP_SIZES = (32, 64, 128, -1)


def names_of(leaf: str) -> list[str]:
    """Returns a layer's own name, and that of the matrix that vLLM makes it part of."""
    return [leaf, *(fused for fused, parts in _FUSED.items() if leaf in parts)]


def warnings(format: str, objections: Iterable[str]) -> Iterator[str]:
    """Joins the objections into one warning, if there are any."""
    if distinct := sorted(set(objections)):
        yield f"vLLM may not serve this {format} export: {'. Also, '.join(distinct)}."


def objections(contents: Contents) -> Iterator[str]:
    """Gives each reason that vLLM would not serve a model in any format, with what to change."""
    layers = contents.packed.values()
    for bits, group_size, symmetric in {layer.rounding for layer in layers}:
        if bits != 4 and not (bits == 8 and symmetric):
            yield "its fast kernels take bits=4, or bits=8 with symmetric=True"
        if group_size not in _GROUP_SIZES:
            yield "its kernels take a group_size of 32, 64, 128 or -1"
    if any(layer.inputs % layer.rounding.group_size for layer in layers):
        yield "its kernels need a group_size that divides every layer's inputs"
    if any(layer.has_order for layer in layers):
        yield "it does not run act-order groups (desc_act); quantize the original with method='gptq'"
    fused: dict[tuple[str, str], set[Rounding | None]] = defaultdict(set)
    for name in (*contents.packed, *contents.dense):
        path, _, leaf = name.rpartition(".")
        fused[path, names_of(leaf)[-1]].add(layer.rounding if (layer := contents.packed.get(name)) else None)
    for (_, leaf), roundings in fused.items():
        if len(roundings) > 1:
            parts = ", ".join(_FUSED.get(leaf, [leaf]))
            yield f"it needs one scheme for {parts}; change overrides, skip or target_bits"
