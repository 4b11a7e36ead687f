"""Decides which layers are quantized and how, and records why the others are not.

A plan reads only shapes and names, and changes nothing. A load and the command's dry run make the same one.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from ..compat.declarations import fp32_patterns
from ..compat.ties import check_ties_are_known, tied_names
from ..config import QuantConfig, matches, packs_vocabulary, suggestion
from ..methods import method_traits
from ..nn.convert import DENSE_KINDS, can_pack, matrix_shape
from ..structure.roles import in_task_head, is_router, vocabulary_layers
from ..structure.stacks import StackLayout, find_stacks
from ..tensor.scheme import Scheme
from ..tensor.weight import QuantWeight, blank_weight
from .schemes import Role, choose_scheme

# Below one tile of rows, scales and padding cost more than packing saves.
_NARROWEST = 8

# As the whole of `skip`, this loads a model dense, but checked and with the repairs for older code.
EVERYTHING = ("*", "**")

# The names of the layers that share one weight, embeddings first. A stack of experts is a group by itself, under
# the name of its parameter.
TiedGroup = tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    """What quantizing a model with one config does to each of its matrices."""

    schemes: dict[TiedGroup, Scheme]  # of the weights to pack
    blanks: dict[TiedGroup, QuantWeight]  # the same weights once packed, on the meta device
    left_dense: dict[TiedGroup, str]  # why each of the other layers and stacks is not packed
    other_matrices: dict[str, str]  # what each matrix that is neither of those is, by the name of its parameter
    stacks: dict[str, StackLayout]

    @property
    def reasons(self) -> dict[str, str]:
        """Why each dense matrix is dense, by the name of its layer or parameter."""
        return self.other_matrices | {name: reason for group, reason in self.left_dense.items() for name in group}


def make_plan(model: PreTrainedModel, config: QuantConfig, available: Collection[str] | None = None) -> Plan:
    """Plans for a dense model, which needs no weights. `available` names the tensors that the checkpoint holds, and
    defaults to all of the model's."""
    check_ties_are_known(model, packs_embeddings=packs_vocabulary(config))
    available = model.state_dict() if available is None else available
    tied = tied_names(model)
    stacks = {name: layout for name, layout in find_stacks(model).items() if name in available}
    vocabulary = vocabulary_layers(model)
    decisions = {
        group: _decide_for_layers(model, config, group, available, vocabulary) for group in tied_groups(model, tied)
    }
    for name, layout in stacks.items():
        decisions[(name,)] = _decide_for_stack(model, config, name, layout, is_shared=len(tied[name]) > 1)

    schemes = {group: decision for group, decision in decisions.items() if isinstance(decision, Scheme)}
    left_dense = {group: decision for group, decision in decisions.items() if isinstance(decision, str)}
    has_input_scale = method_traits(config.method).has_input_scale
    blanks = {}
    for group, scheme in schemes.items():
        name = group[0]
        shape = stacks[name].packed_shape if name in stacks else matrix_shape(model.get_submodule(name))
        blanks[group] = blank_weight(*shape, scheme, has_input_scale)
    return Plan(schemes, blanks, left_dense, _other_matrices(model), stacks)


def tied_groups(model: nn.Module, tied: Mapping[str, list[str]]) -> list[TiedGroup]:
    """All linear layers and embeddings, grouped by the weight that they share. `tied` is from `tied_names`."""
    groups: dict[TiedGroup, None] = {}
    for name, module in model.named_modules():
        if isinstance(module, DENSE_KINDS):
            layers = [weight.rpartition(".")[0] for weight in tied.get(f"{name}.weight", [f"{name}.weight"])]
            layers.sort(key=lambda layer: not isinstance(model.get_submodule(layer), nn.Embedding))
            groups[tuple(layers)] = None
    return list(groups)


def _decide_for_layers(
    model: PreTrainedModel,
    config: QuantConfig,
    group: TiedGroup,
    available: Collection[str],
    vocabulary: set[nn.Module],
) -> Scheme | str:
    """The group's scheme, or the reason that it stays dense."""
    modules = [model.get_submodule(name) for name in group]
    is_vocabulary = any(module in vocabulary for module in modules)
    if reason := _reason_to_exclude(model, config, group):
        return reason
    if not all(map(can_pack, modules)) or len({matrix_shape(module) for module in modules}) > 1:
        return "its weight is not a plain matrix of its own"
    if is_vocabulary and not packs_vocabulary(config):
        return "embedding or head; set embedding_bits"
    if not any(f"{name}.weight" in available for name in group):
        return "not in the checkpoint"
    out_features, in_features = matrix_shape(modules[0])
    if not is_vocabulary and isinstance(modules[0], nn.Embedding):
        return "a table other than the token embeddings"
    if not is_vocabulary and in_task_head(model, group[0]):
        return "task head"
    if is_router(model, group[0], out_features, in_features):
        return "router"
    if min(out_features, in_features) < _NARROWEST:
        return "too narrow to gain"
    role: Role = "other"
    if is_vocabulary:
        role = "embedding" if all(isinstance(module, nn.Embedding) for module in modules) else "head"
    return choose_scheme(config, model.config, group, role, in_features)


def _decide_for_stack(
    model: PreTrainedModel, config: QuantConfig, name: str, layout: StackLayout, is_shared: bool
) -> Scheme | str:
    """The scheme of a stack of experts, or the reason that it stays dense."""
    if reason := _reason_to_exclude(model, config, (name,)):
        return reason
    if is_shared:
        return "experts that several blocks share"
    if min(layout.rows, layout.in_features) < _NARROWEST:
        return "too narrow to gain"
    return choose_scheme(config, model.config, (name,), "other", layout.in_features)


def _reason_to_exclude(model: PreTrainedModel, config: QuantConfig, group: TiedGroup) -> str | None:
    if any(matches(name, pattern) for name in group for pattern in config.skip):
        return "named in skip"
    if any(matches(name, pattern) for name in group for pattern in fp32_patterns(model)):
        return "the model keeps it in fp32"
    return None


def _other_matrices(model: nn.Module) -> dict[str, str]:
    kinds = {}
    for holder, module in model.named_modules():
        if isinstance(module, DENSE_KINDS):
            continue
        for name, parameter in module.named_parameters(holder, recurse=False):
            if isinstance(module, nn.modules.conv._ConvNd):
                kinds[name] = "convolution"
            elif parameter.dim() == 2 and is_router(model, holder, *parameter.shape):
                kinds[name] = "router"
    return kinds


def check_plan(model: PreTrainedModel, config: QuantConfig, plan: Plan) -> None:
    """Refuses options that would do nothing, as they are nearly always mistakes."""
    if config.skip == EVERYTHING:
        return
    modules = dict(model.named_modules(remove_duplicate=False))
    known = [*modules, *plan.stacks]
    packed = [name for group in plan.schemes for name in group]
    if pattern := _first_unmatched(config.skip, known):
        raise ValueError(f"skip has {pattern!r}, which matches no module of this model.{_suggest(pattern, known)}")
    if not packed:
        reasons = "; ".join(sorted(set(plan.left_dense.values()))) or "it has no Linear or Conv1D layer"
        raise ValueError(f"This model has nothing to quantize ({reasons}). Change skip, or load it unquantized.")
    if pattern := _first_unmatched(config.overrides or (), packed):
        dense = [reason for group, reason in plan.left_dense.items() if any(matches(name, pattern) for name in group)]
        hint = f" It is left dense: {dense[0]}." if dense else _suggest(pattern, packed)
        raise ValueError(f"overrides has {pattern!r}, which matches no quantized layer.{hint}")
    if config.embedding_bits and not vocabulary_layers(model) & set(map(modules.get, packed)):
        raise ValueError("embedding_bits is set, but this model has no embedding or head to quantize. Leave it out.")


def _first_unmatched(patterns: Collection[str], names: list[str]) -> str | None:
    return next((pattern for pattern in patterns if not any(matches(name, pattern) for name in names)), None)


def _suggest(pattern: str, names: list[str]) -> str:
    """Suggests the whole name, or the part of one, that is nearest to a pattern."""
    return suggestion(pattern, {*names, *(part for name in names for part in name.split("."))})
