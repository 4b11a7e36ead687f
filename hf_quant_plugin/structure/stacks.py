"""Finds stacks: 3-D parameters that hold one matrix for each expert."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from .roles import in_block

_PREFIX = "packed_"


class StackLayout(NamedTuple):
    """A stack is `[experts, rows, in]`, or `[experts, in, rows]` if `transposed`."""

    experts: int
    rows: int
    in_features: int
    transposed: bool

    @staticmethod
    def of(stack: Tensor, transposed: bool) -> "StackLayout":
        experts, rows, columns = stack.shape
        return StackLayout(experts, columns, rows, True) if transposed else StackLayout(experts, rows, columns, False)

    @property
    def height(self) -> int:
        """The rows that an expert takes when packed: whole tiles, so that none is shared with the next."""
        return -(-self.rows // 8) * 8

    @property
    def packed_shape(self) -> tuple[int, int]:
        return self.experts * self.height, self.in_features


def packed_name(stack: str) -> str:
    """Returns the name of the layer that holds a stack once it is packed. The stack's own name stays with a view."""
    holder, dot, leaf = stack.rpartition(".")
    return holder + dot + _PREFIX + leaf


def stack_name(layer: str) -> str:
    """The inverse of `packed_name`."""
    holder, dot, leaf = layer.rpartition(".")
    return holder + dot + leaf.removeprefix(_PREFIX)


def possible_stacks(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns every plain 3-D float parameter that is not a convolution's, by name."""
    found = {}
    for holder, module in model.named_modules():
        if not isinstance(module, nn.modules.conv._ConvNd):
            for name, parameter in module.named_parameters(holder, recurse=False):
                if type(parameter) is nn.Parameter and parameter.dim() == 3 and parameter.is_floating_point():
                    found[name] = parameter
    return found


def find_stacks(model: PreTrainedModel) -> dict[str, StackLayout]:
    """Returns the 3-D parameters in blocks whose length is one of the config's numbers of experts.

    Which axis takes the inputs is a guess, unless the holder declares it. A wrong one costs only speed.
    """
    settings = list(_integer_settings(model.config))
    counts = {value for key, value in settings if "expert" in key}
    widths = {value for key, value in settings if key == "hidden_size"}
    by_holder: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, stack in possible_stacks(model).items():
        holder = name.rpartition(".")[0]
        is_declared = hasattr(model.get_submodule(holder), "is_transposed")
        if in_block(model, name) and min(stack.shape[1:]) > 1 and (is_declared or len(stack) in counts):
            by_holder[holder][name] = stack
    # A family is the stacks of one set of experts. They share a holder, or else sit in holders side by side.
    families: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for holder, stacks in by_holder.items():
        families[holder if len(stacks) > 1 else holder.rpartition(".")[0]] |= stacks
    found = {}
    for family in families.values():
        guess = _looks_transposed(list(family.values()), widths)
        for name, member in family.items():
            holder = model.get_submodule(name.rpartition(".")[0])
            found[name] = StackLayout.of(member, getattr(holder, "is_transposed", guess))
    return found


def _looks_transposed(family: list[Tensor], widths: set[int]) -> bool:
    """Guesses the layout: the first of an expert's matrices reads the hidden state, and the last writes it."""
    for stack, axis in ((family[0], 1), (family[-1], 2)):
        if (stack.shape[1] in widths) != (stack.shape[2] in widths):
            return stack.shape[axis] in widths
    return False


def _integer_settings(config: PretrainedConfig) -> Iterator[tuple[str, int]]:
    """Yields the name and value of each whole number in a config, and in the configs within it."""
    for key in (*vars(config), *config.attribute_map):
        value = vars(config).get(config.attribute_map.get(key, key))
        if hasattr(value, "sub_configs"):
            yield from _integer_settings(value)
        else:
            yield from ((key, each) for each in (value if isinstance(value, list) else [value]) if type(each) is int)
