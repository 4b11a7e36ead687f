"""Finds a model's tied weights as transformers 4 did, and lists them as transformers 5 needs them.

Old code ties by assigning one parameter to two modules. Its `_tied_weights_keys` is a list that does not say
which weight each one is tied to, and the oldest code has no list at all.
"""

from collections import defaultdict

from torch import nn
from transformers import PreTrainedModel

from .code_names import find_own_method


def ties_by_assignment(model: PreTrainedModel) -> bool:
    return not isinstance(type(model)._tied_weights_keys, dict)


def assign_tied_weights(model: PreTrainedModel) -> None:
    """What `tie_weights` used to do: it shared the embeddings with the head, and called each `_tie_weights`."""
    # The library's `get_output_embeddings` used to give None. Code that relies on today's lists its tied keys.
    names_a_head = find_own_method(type(model), "get_output_embeddings") or type(model)._tied_weights_keys
    if names_a_head and getattr(model.config.get_text_config(decoder=True), "tie_word_embeddings", False):
        head = model.get_output_embeddings()
        weight = None if head is None else getattr(model.get_input_embeddings(), "weight", None)
        if weight is not None and weight.shape == getattr(getattr(head, "weight", None), "shape", None):
            head.weight = weight
    for module in model.modules():
        if hasattr(module, "_tie_weights"):
            module._tie_weights()


def find_shared_parameters(model: nn.Module) -> dict[str, str]:
    """Maps each further name of a parameter to its first name. An embedding's name counts as the first."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)

    def is_embedding(name: str) -> bool:
        return isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)

    ties: dict[str, str] = {}
    for group in (group for group in names.values() if len(group) > 1):
        source = next(filter(is_embedding, group), group[0])
        ties |= {name: source for name in group if name != source}
    return ties
