"""The layers that a calibration packs, and how one is read and replaced."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from ..kernels import ops
from ..kernels.resident import ResidentWeight
from ..nn.convert import is_transposed, quantize_layer
from ..structure.roles import weight_of
from ..structure.stacks import StackLayout
from ..tensor.scheme import Scheme
from ..tensor.weight import QuantWeight
from .experts import expert_names

# The names of the layers that share one weight. A stack of experts is a group of one: its parameter's name.
Names = tuple[str, ...]


@dataclass(frozen=True)
class LayerPlan:
    """What is to be packed. Each expert of a stack counts as a layer, under the name that it has once split."""

    tied_groups: list[Names]  # the ordinary layers
    stacks: dict[str, StackLayout]
    origins: dict[str, Names]  # for each layer, the names that the user's patterns know it by
    schemes: dict[str, Scheme]  # a tied group is listed under its first name

    @staticmethod
    def of(schemes: Mapping[Names, Scheme], stacks: Mapping[str, StackLayout]) -> "LayerPlan":
        """`schemes` lists each weight to pack. `stacks` lists the model's stacks, whether packed or not."""
        packed_stacks = {name: layout for name, layout in stacks.items() if (name,) in schemes}
        tied_groups = [names for names in schemes if names[0] not in stacks]
        origins = {names[0]: names for names in tied_groups}
        for name, layout in packed_stacks.items():
            origins |= dict.fromkeys(expert_names(name, layout), (name,))
        by_layer = {name: schemes[names] for name, names in origins.items()}
        return LayerPlan(tied_groups, packed_stacks, origins, by_layer)

    @property
    def experts(self) -> list[str]:
        return [name for name, origin in self.origins.items() if origin[0] in self.stacks]


def weight_matrix(layer: nn.Module) -> Tensor:
    """Returns a dense layer's weight as `[out, in]`."""
    weight = weight_of(layer).detach()
    return weight.T if is_transposed(layer) else weight


def install(
    layer: nn.Module, weight: QuantWeight, repack: Callable[[QuantWeight], ResidentWeight] = ops.to_resident
) -> None:
    """Replaces a layer's weight with a packed one that is ready to run."""
    packed = quantize_layer(layer, weight)
    packed.hold(repack(weight).tensors())
    packed.quant.loading = False
