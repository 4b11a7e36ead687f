"""Gives NVFP4 layers that a reader joins the same global scale, with no value changed.

A group's scale is an E4M3 code times the matrix's global scale. Doubling the one and halving the other is exact for
as long as the codes stay within E4M3.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from ..formats import vllm
from ..tensor.codebooks.levels import E4M3
from ..tensor.weight import QuantWeight

CODEBOOK = "nvfp4"
_CODE_VALUES = frozenset(E4M3)


class Scales(NamedTuple):
    """The scales that one layer uses."""

    inputs: int
    # The values of the codes under each `super_scale`. A layer that was joined from several may have several.
    codes: Mapping[float, Collection[float]]

    def fit(self, global_scale: float) -> bool:
        return all(own * code / global_scale in _CODE_VALUES for own, codes in self.codes.items() for code in codes)


def list_scales(weight: QuantWeight) -> Scales:
    super_scale, codes = weight.extra["super_scale"].expand_as(weight.scale), {}
    for own in weight.extra["super_scale"].unique().tolist():
        used = weight.scale[super_scale == own].bincount().nonzero().flatten()
        codes[own] = [E4M3[code] for code in used.tolist()]
    return Scales(weight.in_features, codes)


def choose(layers: Mapping[str, Scales]) -> dict[str, float]:
    """Returns each layer's global scale.

    Any layers that have the same parent and width may be joined, so they share one if they can. Failing that, those
    that vLLM is known to join share one, and failing that each has its own.
    """
    chosen: dict[str, float] = {}
    ways_to_group: list[Callable[[str], Hashable]] = [
        lambda name: (name.rpartition(".")[0], layers[name].inputs),
        vllm.fused_set_of,
        lambda name: name,
    ]
    for group_of in ways_to_group:
        groups = defaultdict(list)
        for name in layers.keys() - chosen.keys():
            groups[group_of(name)].append(name)
        for names in groups.values():
            if common := _find_common([layers[name] for name in names]):
                chosen |= dict.fromkeys(names, common)
    if unfit := layers.keys() - chosen.keys():
        raise ValueError(
            f"Cannot export {min(unfit)} without loss: its rows have NVFP4 global scales that no single one can "
            "replace. Name it in skip, or give it codebook='fp8' in overrides."
        )
    return chosen


def _find_common(layers: Sequence[Scales]) -> float | None:
    """Tries the largest global scale of these layers, and its halves down to the smallest."""
    owned = [own for layer in layers for own in layer.codes]
    if min(owned) <= 0:
        return None
    halvings = math.ceil(math.log2(max(owned) / min(owned)))
    candidates = (max(owned) / 2**count for count in range(halvings + 1))
    return next((each for each in candidates if all(layer.fit(each) for layer in layers)), None)


def with_global_scale(weight: QuantWeight, global_scale: float) -> QuantWeight:
    """Returns the same values under the global scale that `choose` gave for this weight."""
    own = weight.extra["super_scale"]
    scale = (weight.scale.view(torch.float8_e4m3fn).float() * (own / global_scale)).to(torch.float8_e4m3fn)
    return weight.with_tensors({"scale": scale.view(torch.uint8), "super_scale": torch.full_like(own, global_scale)})
