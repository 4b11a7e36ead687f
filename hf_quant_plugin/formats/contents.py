"""A description of a model that is being exported, from which a format writes its config."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from .settings import Rounding

if TYPE_CHECKING:
    import torch

LayerKind = Literal["linear", "conv1d", "head", "embedding"]


class Unfit(ValueError):
    """A format cannot hold a layer. The message follows the layer's name: what it has, and then what to change."""


@dataclass(frozen=True)
class PackedLayer:
    kind: LayerKind
    inputs: int
    rounding: Rounding
    has_order: bool  # act-order
    shares_scales: bool  # its groups run across outputs


@dataclass(frozen=True)
class Contents:
    """The layers of a model, by the names that the files will give them."""

    packed: Mapping[str, PackedLayer]
    dense: Collection[str]  # the linear layers that are not packed
    dtype: torch.dtype

    @cached_property
    def symmetric(self) -> bool:
        """Whether every packed layer is symmetric."""
        return all(layer.rounding.symmetric for layer in self.packed.values())

    @cached_property
    def main_rounding(self) -> Rounding:
        """The rounding that most layers have."""
        [(rounding, _)] = Counter(layer.rounding for layer in self.packed.values()).most_common(1)
        return rounding
