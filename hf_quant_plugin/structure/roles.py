"""The parts that layers play, told from where they sit and never from what they are called."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast

from torch import Tensor, nn


def weight_of(layer: nn.Module) -> Tensor:
    """Returns `layer.weight`, typed as the tensor that it is."""
    return cast(Tensor, layer.weight)


def in_block(model: nn.Module, name: str) -> bool:
    """Whether the module or tensor called `name` lies within a list of repeated modules."""
    module: Any = model
    for part in name.split("."):
        module = module._modules.get(part)
        if module is None or isinstance(module, nn.ModuleList):
            return module is not None
    return False


def in_task_head(model: Any, name: str) -> bool:
    """Whether `name` belongs to what a task's class adds to the base model."""
    beside_base = model.base_model is not model and not name.startswith(f"{model.base_model_prefix}.")
    return beside_base and not in_block(model, name)


def vocabulary_layers(model: Any) -> set[nn.Module]:
    """The input embeddings, and the head that maps back to tokens."""
    found = set()
    for getter in (model.get_input_embeddings, model.get_output_embeddings):
        with suppress(NotImplementedError, AttributeError):  # many models have no vocabulary
            found.add(getter())
    return {module for module in found if isinstance(module, nn.Module)}


def sharing_a_weight(model: nn.Module) -> set[nn.Module]:
    """The modules whose weight goes by another name too."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return {module for module in model.modules() if uses[id(module._parameters.get("weight"))] > 1}


def context_length(config: Any) -> int:
    """The most tokens that a model takes. A recurrent one has no limit."""
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or -1
    return context if context > 1 else sys.maxsize


def quantized_part(model: nn.Module) -> Any:
    """The module that `from_pretrained` gave a quantizer, inside whatever wraps it, or None."""
    return next((module for module in model.modules() if "hf_quantizer" in vars(module)), None)


def _expert_counts(holder: nn.Module, width: int) -> Iterator[int]:
    """How many experts each child may hold: as a list of modules, or as a stack of matrices `width` wide."""
    for child in holder.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield len(child)
            continue
        for owner in (child, *child.children()):
            if not isinstance(owner, nn.Conv1d | nn.ConvTranspose1d):
                yield from (len(p) for p in owner.parameters(recurse=False) if p.dim() == 3 and width in p.shape[1:])


def is_router(model: nn.Module, name: str, out_features: int, in_features: int) -> bool:
    """Whether a layer has one output for each of the experts beside it, or beside its parent."""
    parts = name.split(".")
    holders = (holder for up in (1, 2) if in_block(model, holder := ".".join(parts[:-up])))
    return any(out_features in _expert_counts(model.get_submodule(holder), in_features) for holder in holders)
