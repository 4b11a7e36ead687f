"""Loads a checkpoint whose layers are already packed."""

from typing import NamedTuple

from ...compat.loader import ignore_unexpected
from ...config import format_version, possible_schemes
from ...formats import native
from ...methods import method_traits
from ...nn.convert import can_pack, matrix_shape, quantize_layer
from ...nn.experts import pack_stack
from ...structure.stacks import StackLayout, packed_name, possible_stacks
from ...tensor.weight import QuantWeight
from .. import checks
from ..plan import TiedGroup, make_plan, tied_groups
from .base import Loading


class _StoredStack(NamedTuple):
    layout: StackLayout
    blank: QuantWeight


class PackedLoading(Loading):
    """Gives the layers blank packed tensors, for transformers to fill.

    The tensors in the files decide which layers are packed, so a later release's defaults cannot change that.
    """

    def _prepare_model(self) -> None:
        model = self.model
        stacks = self._find_stored_stacks()
        declared = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if name not in stacks}
        checks.check_nothing_missing(model, declared, self.found, self.tied)
        groups = tied_groups(model, self.tied)
        layers = self._find_stored_layers(groups)
        if not layers and not stacks:
            raise ValueError(
                "config.json says that this model is quantized, but its files hold no packed layer. "
                "If they are dense, remove quantization_config from config.json."
            )
        self._expect_dense(declared, packed_layers=layers)
        packed = {*stacks, *(name for group in groups if not layers.keys().isdisjoint(group) for name in group)}
        reasons = make_plan(model, self.config, self.found).reasons
        self.reasons = {name: reason for name, reason in reasons.items() if name not in packed}
        self._install_layers(groups, layers)
        self._install_stacks(stacks)

    def _find_stored_layers(self, groups: list[TiedGroup]) -> dict[str, QuantWeight]:
        """A blank for each layer that the checkpoint holds packed."""
        blanks = {}
        for group in groups:
            for name in group:
                module = self.model.get_submodule(name)
                weight = self.found.get(f"{name}.weight")
                has_descriptor = weight is not None and not weight.is_floating_point()
                if can_pack(module) and (has_descriptor or f"{name}.qweight" in self.found):
                    blanks[name] = self._read_blank(name, matrix_shape(module))
        return blanks

    def _find_stored_stacks(self) -> dict[str, _StoredStack]:
        """The same for stacks of experts, by the names of their parameters."""
        stacks = {}
        for name, stack in possible_stacks(self.model).items():
            layer = packed_name(name)
            if f"{layer}.weight" in self.found or f"{layer}.qweight" in self.found:
                layout = native.stored_layout(layer, self.found, stack)
                stacks[name] = _StoredStack(layout, self._read_blank(layer, layout.packed_shape, layout.experts))
        return stacks

    def _read_blank(self, layer: str, shape: tuple[int, int], experts: int | None = None) -> QuantWeight:
        is_format_1 = format_version(self.config) == 1  # in format 2, each layer lists its own tensors
        blank = native.stored_weight(
            layer, self.found, shape, possible_schemes(self.config) if is_format_1 else (), experts
        )
        if is_format_1 and method_traits(self.config.method).has_input_scale and blank.input_scale is None:
            raise ValueError(f"{layer}.input_scale is missing from the checkpoint. Is the file whole?")
        return blank

    def _install_layers(self, groups: list[TiedGroup], blanks: dict[str, QuantWeight]) -> None:
        for name, blank in blanks.items():
            quantize_layer(self.model.get_submodule(name), blank)
        for group in groups:
            if owner := next((name for name in group if name in blanks), None):
                self._expect_packed(group, owner, blanks[owner])
        ignore_unexpected(self.model, (f"{name}.weight" for name in blanks))

    def _install_stacks(self, stacks: dict[str, _StoredStack]) -> None:
        for name, stack in stacks.items():
            pack_stack(self.model, name, stack.layout, stack.blank)
            self.packed_groups.append((packed_name(name),))
        descriptors = (f"{packed_name(name)}.{leaf}" for name in stacks for leaf in ("weight", "layout"))
        ignore_unexpected(self.model, descriptors)
