"""Lists the repairs that one model has needed, in the words that `report` prints."""

from collections.abc import Collection

from torch import nn
from transformers import PreTrainedModel

from .caches import REMOVED_CACHE_MEMBERS
from .code_names import find_own_method, is_custom, names_in_class, settings_read_by
from .configs import supplied_settings
from .dense_weights import find_custom_models
from .imports import supplied_names
from .old_methods import OldMethods

_SENTENCES = {
    "post_init": "called post_init, which its code does not",
    "embeddings": "found its token embeddings, which get_input_embeddings does not",
    "ties": "listed its tied weights by name",
    "generation": "gave its generation hooks their old arguments",
}
_MOST_LISTED = 6


def note_repair(model: nn.Module, kind: str) -> None:
    vars(model).setdefault("_repair_kinds", set()).add(kind)


def list_repairs(model: nn.Module) -> tuple[str, ...]:
    """One phrase for each kind of repair. There are none for a model of the library's, or one that was not repaired."""
    submodels: list[PreTrainedModel] = [each for each in find_custom_models(model) if isinstance(each, OldMethods)]
    imported, settings, methods, tensors, kinds = (set[str]() for _ in range(5))
    for submodel in submodels:
        names = names_in_class(type(submodel))
        imported |= supplied_names(type(submodel))
        for kind in set(map(type, submodel.modules())):
            settings.update(supplied_settings(submodel.config, settings_read_by(kind)))
        methods |= names & REMOVED_CACHE_MEMBERS
        methods.update(name for name in names & vars(OldMethods).keys() if _is_supplied(submodel, name))
        tensors.update(_unsaved_in_custom_modules(submodel))
        kinds |= vars(submodel).get("_repair_kinds", set())

    lists = {
        "supplied old imports": imported,
        "restored config settings": settings,
        "supplied old methods": methods,
        "kept the values from __init__ of": tensors,
    }
    repairs = [f"{phrase}: {_abridge(names)}" for phrase, names in lists.items() if names]
    repairs += [sentence for kind, sentence in _SENTENCES.items() if kind in kinds]
    if any(find_own_method(type(submodel), "from_pretrained") for submodel in submodels):
        repairs.append("kept the quantization settings from its own from_pretrained")
    return tuple(repairs)


def _is_supplied(model: nn.Module, name: str) -> bool:
    """Whether the model gets this method from `OldMethods`, and not from its own code or the library."""
    is_lost = not hasattr(PreTrainedModel, name) and callable(getattr(OldMethods, name))
    return is_lost and not find_own_method(type(model), name)


def _unsaved_in_custom_modules(model: nn.Module) -> set[str]:
    owners = dict(model.named_modules())
    paths = (name.rpartition(".") for name in vars(model).get("_unsaved_tensors", ()))
    return {leaf for owner, _, leaf in paths if owner in owners and is_custom(type(owners[owner]))}


def _abridge(names: Collection[str]) -> str:
    listed = ", ".join(sorted(names)[:_MOST_LISTED])
    return listed if len(names) <= _MOST_LISTED else f"{listed} and {len(names) - _MOST_LISTED} more"
