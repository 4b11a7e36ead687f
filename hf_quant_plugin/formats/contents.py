"""A description of a model that is being exported, from which a format writes its config."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from ..tensor.scheme import UNIFORM
from .settings import Rounding

if TYPE_CHECKING:
    import torch

LayerKind = Literal["linear", "conv1d", "head", "embedding"]
_EXPERT_LAYER = re.compile(r"(.*experts)\.\d+\.[^.]+")


def expert_set_of(name: str) -> str | None:
    """Returns "mlp.experts" for "mlp.experts.3.up_proj", and None for a layer that is no expert's."""
    return match[1] if (match := _EXPERT_LAYER.fullmatch(name)) else None


class Unfit(ValueError):
    """A format cannot hold a layer. The message follows the layer's name: what it has, and then what to change."""


@dataclass(frozen=True)
class PackedLayer:
    kind: LayerKind
    inputs: int
    rounding: Rounding
    has_order: bool  # act-order
    shares_scales: bool  # its groups run across outputs
    codebook: str = UNIFORM
    # What the model calls the layers that it is made from, or the set of experts that it is cut from.
    module_names: tuple[str, ...] = ()
    published_stacked: bool = False  # an expert's layer, where the architecture's checkpoints have 3-D parameters
    global_scale: float | None = None  # NVFP4's factor for the whole matrix

    @property
    def scheme(self) -> tuple[str, Rounding]:
        return self.codebook, self.rounding


@dataclass(frozen=True)
class Contents:
    """The layers of a model. Readers differ in whether they match the files' names or the model's, so it has both."""

    packed: Mapping[str, PackedLayer]  # by their names in the files
    dense: Collection[str]  # the linear layers that are not packed
    dtype: torch.dtype
    dense_stacks: Collection[str] = ()  # the sets of experts that have a dense 3-D parameter
    dense_embeddings: Collection[str] = ()

    @cached_property
    def symmetric(self) -> bool:
        """Whether every packed layer is symmetric."""
        return all(layer.rounding.symmetric for layer in self.packed.values())

    @cached_property
    def main_rounding(self) -> Rounding:
        """The rounding that most layers have."""
        [(rounding, _)] = Counter(layer.rounding for layer in self.packed.values()).most_common(1)
        return rounding

    def names_of(self, name: str) -> list[str]:
        """Returns a packed layer's name in the files, and those in the model."""
        return list(dict.fromkeys((name, *self.packed[name].module_names)))

    @cached_property
    def packed_names(self) -> set[str]:
        """Every name of a packed layer, or of a set of experts that has one."""
        return {each for name in self.packed for each in self.names_of(name)} | self.packed_experts.keys()

    @cached_property
    def packed_experts(self) -> dict[str, dict[str, PackedLayer]]:
        """The packed layers of each set of experts."""
        sets: dict[str, dict[str, PackedLayer]] = defaultdict(dict)
        for name, layer in self.packed.items():
            if expert_set := expert_set_of(name):
                sets[expert_set][name] = layer
        return dict(sets)

    @cached_property
    def uneven_experts(self) -> set[str]:
        """The sets of experts whose layers have several schemes, or are only partly packed."""
        partly_dense = {*self.dense_stacks, *map(expert_set_of, self.dense)}
        return {
            name
            for name, layers in self.packed_experts.items()
            if name in partly_dense or len({layer.scheme for layer in layers.values()}) > 1
        }

    @cached_property
    def dense_experts(self) -> set[str]:
        """The sets of experts with no packed layer."""
        return {*self.dense_stacks, *filter(None, map(expert_set_of, self.dense))} - self.packed_names

    @cached_property
    def dense_outside_experts(self) -> set[str]:
        """The dense layers that `dense_experts` does not cover."""
        return {name for name in self.dense if expert_set_of(name) not in self.dense_experts}

    @cached_property
    def dense_towers(self) -> set[str]:
        """The largest parts outside any list of blocks that have no packed layer, such as a vision encoder.

        Readers name the layers inside such a part in many ways, but agree on the part's own name.
        """
        has_packed = {parent for name in self.packed_names for parent in _parents(name)}
        largest = {next((each for each in _parents(name) if each not in has_packed), None) for name in self.dense}
        return {name for name in largest if name and not any(map(str.isdigit, name.split(".")))}

    @cached_property
    def packed_towers(self) -> set[str]:
        """The parts of a multimodal model that have packed layers, other than its language model and head."""
        names = (name for layer in self.packed.values() if layer.kind != "head" for name in layer.module_names)
        parts = {name.removeprefix("model.").partition(".")[0] for name in names}
        return parts - {"language_model"} if "language_model" in parts else set()


def _parents(name: str) -> list[str]:
    """Returns ["a", "a.b"] for "a.b.c"."""
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]
