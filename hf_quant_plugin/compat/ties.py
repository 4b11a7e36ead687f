"""Finds a model's tied weights, and tells transformers how packed layers are tied."""

import re
from collections.abc import Collection, Mapping

from transformers import PreTrainedModel

from ..tensor.weight import TENSOR_NAMES
from . import patches


def tied_names(model: PreTrainedModel) -> dict[str, list[str]]:
    """Maps each parameter's name to all the names of that parameter.

    In a model that is about to be loaded, version 4 has already tied them, and version 5 has only listed them.
    """
    by_identity: dict[int, list[str]] = {}
    groups = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups[name] = by_identity.setdefault(id(parameter), [])
        groups[name].append(name)
    for target, source in getattr(model, "all_tied_weights_keys", {}).items():
        if target in groups and source in groups and groups[target] is not groups[source]:
            groups[source].extend(groups[target])
            groups.update(dict.fromkeys(groups[target], groups[source]))
    return groups


def check_ties_are_known(model: PreTrainedModel, packs_embeddings: bool) -> None:
    """Raises if the embeddings are to be packed, and `tied_names` cannot tell whether a head shares them."""
    if packs_embeddings and getattr(model.config.get_text_config(), "tie_word_embeddings", False):
        patches.require("tied_weights")


def declare_ties(model: PreTrainedModel, packed_layers: Collection[str], ties: Mapping[str, str]) -> None:
    """Replaces the ties of the packed layers' dense weights with `ties`, which maps tensors to their owners.

    Version 5 ties by name, and a packed layer has no tensor called `weight`.
    """
    if hasattr(model, "all_tied_weights_keys"):
        gone = {f"{name}.weight" for name in packed_layers}
        kept = {target: source for target, source in model.all_tied_weights_keys.items() if not gone & {target, source}}
        model.all_tied_weights_keys = {**kept, **ties}


def restore_dense_ties(model: PreTrainedModel) -> None:
    """Undoes `declare_ties`, for a model whose layers are dense again."""
    if hasattr(model, "all_tied_weights_keys"):
        beside_codes = set(TENSOR_NAMES) - {"qweight"}
        model.all_tied_weights_keys = {
            re.sub(r"\.qweight$", ".weight", target): re.sub(r"\.qweight$", ".weight", source)
            for target, source in model.all_tied_weights_keys.items()
            if target.rpartition(".")[2] not in beside_codes
        }
