"""Decides which layers are quantized and how, and records why the others are not."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from ..compat.loader import fp32_patterns
from ..config import QuantConfig, matches, scheme_for, suggestion
from ..nn.convert import DENSE_KINDS, can_pack, matrix_shape
from ..structure.roles import in_task_head, is_router, vocabulary_layers
from ..structure.stacks import StackLayout
from ..tensor.weight import Scheme

# Below one tile of rows, scales and padding cost more than packing saves.
_NARROWEST = 8

# As the whole of `skip`, this loads a model dense, but checked and with the repairs for older code.
EVERYTHING = ("*", "**")

# The names of the layers that share one weight, embeddings first.
TiedGroup = tuple[str, ...]


def find_sites(model: nn.Module, tied: Mapping[str, list[str]]) -> list[TiedGroup]:
    sites: dict[TiedGroup, None] = {}
    for name, module in model.named_modules():
        if isinstance(module, DENSE_KINDS):
            names = [each.rpartition(".")[0] for each in tied.get(f"{name}.weight", [f"{name}.weight"])]
            sites[tuple(sorted(names, key=lambda each: not isinstance(model.get_submodule(each), nn.Embedding)))] = None
    return list(sites)


def plan(
    model: Any, config: QuantConfig, sites: list[TiedGroup], loaded: Collection[str]
) -> dict[TiedGroup, Scheme | str]:
    """Each site's scheme, or the reason that it stays dense. `loaded` names the checkpoint's tensors."""
    vocabulary, keep_fp32 = vocabulary_layers(model), fp32_patterns(model)

    def decide(site: TiedGroup) -> Scheme | str:
        modules = [model.get_submodule(name) for name in site]
        is_vocabulary = any(module in vocabulary for module in modules)
        if reason := _excluded(site, config, keep_fp32):
            return reason
        if not all(map(can_pack, modules)) or len({matrix_shape(module) for module in modules}) > 1:
            return "its weight is not a plain matrix of its own"
        if is_vocabulary and not config.embedding_bits:
            return "embedding or head; set embedding_bits"
        if not any(f"{name}.weight" in loaded for name in site):
            return "not in the checkpoint"
        out_features, in_features = matrix_shape(modules[0])
        if not is_vocabulary and isinstance(modules[0], nn.Embedding):
            return "a table other than the token embeddings"
        if not is_vocabulary and in_task_head(model, site[0]):
            return "task head"
        if is_router(model, site[0], out_features, in_features):
            return "router"
        if min(out_features, in_features) < _NARROWEST:
            return "too narrow to gain"
        return scheme_for(config, site, is_vocabulary).fitted(in_features)

    return {site: decide(site) for site in sites}


def plan_stacks(
    model: Any, config: QuantConfig, stacks: Mapping[str, StackLayout], tied: Mapping[str, list[str]]
) -> dict[TiedGroup, Scheme | str]:
    """The same for stacks of experts, each under the name of its parameter."""
    keep_fp32 = fp32_patterns(model)

    def decide(name: str, layout: StackLayout) -> Scheme | str:
        if reason := _excluded((name,), config, keep_fp32):
            return reason
        if len(tied[name]) > 1:
            return "experts that several blocks share"
        if min(layout.rows, layout.in_features) < _NARROWEST:
            return "too narrow to gain"
        return scheme_for(config, (name,), False).fitted(layout.in_features)

    return {(name,): decide(name, layout) for name, layout in stacks.items()}


def _excluded(site: TiedGroup, config: QuantConfig, keep_fp32: Collection[str]) -> str | None:
    if any(matches(name, pattern) for name in site for pattern in config.skip):
        return "named in skip"
    if any(matches(name, pattern) for name in site for pattern in keep_fp32):
        return "the model keeps it in fp32"
    return None


def other_matrices(model: nn.Module) -> dict[str, str]:
    """What each matrix that belongs to no linear layer or embedding is, by the name of its parameter."""
    reasons = {}
    for holder, module in model.named_modules():
        for name, parameter in () if isinstance(module, DENSE_KINDS) else module.named_parameters(holder, False):
            if isinstance(module, nn.modules.conv._ConvNd):
                reasons[name] = "convolution"
            elif parameter.dim() == 2 and is_router(model, holder, *parameter.shape):
                reasons[name] = "router"
    return reasons


def check_plan(model: nn.Module, config: QuantConfig, decisions: Mapping[TiedGroup, Scheme | str]) -> None:
    """Refuses options that would do nothing, as they are nearly always mistakes."""
    if config.skip == EVERYTHING:
        return
    by_name = dict(model.named_modules(remove_duplicate=False))
    modules = [*by_name, *(name for site in decisions for name in site)]
    packed = [name for site, decision in decisions.items() if isinstance(decision, Scheme) for name in site]
    for pattern in _unmatched(config.skip, modules):
        raise ValueError(f"skip has {pattern!r}, which matches no module of this model.{_nearest(pattern, modules)}")
    if not packed:
        reasons = "; ".join(sorted(set(map(str, decisions.values())))) or "it has no Linear or Conv1D layer"
        raise ValueError(f"This model has nothing to quantize ({reasons}). Change skip, or load it unquantized.")
    for pattern in _unmatched(config.overrides or (), packed):
        why = next(
            (f" It is left dense: {d}." for s, d in decisions.items() if any(matches(n, pattern) for n in s)), ""
        )
        raise ValueError(
            f"overrides has {pattern!r}, which matches no quantized layer.{why or _nearest(pattern, packed)}"
        )
    if config.embedding_bits and not vocabulary_layers(model) & set(map(by_name.get, packed)):
        raise ValueError("embedding_bits is set, but this model has no embedding or head to quantize. Leave it out.")


def _unmatched(patterns: Collection[str], names: list[str]) -> Iterator[str]:
    return (pattern for pattern in patterns if not any(matches(name, pattern) for name in names))


def _nearest(pattern: str, names: list[str]) -> str:
    return suggestion(pattern, {*names, *(part for name in names for part in name.split("."))})
