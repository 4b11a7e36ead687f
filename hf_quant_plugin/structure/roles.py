"""Tells the part that a layer plays from where it sits in the model, and never from what it is called."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import cast

from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from .blocks import holds_as_block
from .vocabulary import find_input_embeddings, find_output_embeddings, is_stock_model

# Old configs have names of their own for the first of these.
_CONTEXT_SETTINGS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")


def weight_of(layer: nn.Module) -> Tensor:
    """Returns `layer.weight`, typed as the tensor that it is."""
    return cast(Tensor, layer.weight)


def in_block(model: nn.Module, name: str) -> bool:
    """Whether the module or tensor called `name` is a list of repeated blocks, or lies within one of them."""
    module = model
    for part in name.split("."):
        child = module._modules.get(part)
        if child is None:
            return False
        if isinstance(child, nn.ModuleList) or (isinstance(module, nn.Sequential) and holds_as_block(module, child)):
            return True
        module = child
    return False


def find_base_name(model: PreTrainedModel) -> str | None:
    """Returns the attribute that holds the base model, or None if the model is its own base."""
    if model.base_model is not model:
        return model.base_model_prefix
    if is_stock_model(model):
        return None
    # In remote code `base_model_prefix` may name no attribute. The base is then the one model within this one.
    inner = [(name, child) for name, child in model.named_children() if isinstance(child, PreTrainedModel)]
    return inner[0][0] if len(inner) == 1 and inner[0][1].config is model.config else None


def in_task_head(model: PreTrainedModel, name: str) -> bool:
    """Whether `name` belongs to what a task's class adds to the base model."""
    base = find_base_name(model)
    return base is not None and not name.startswith(f"{base}.") and not in_block(model, name)


def vocabulary_layers(model: PreTrainedModel) -> set[nn.Module]:
    """Returns the input embeddings and the head, or whichever of them the model has."""
    return {layer for layer in (find_input_embeddings(model), find_output_embeddings(model)) if layer is not None}


def sharing_a_weight(model: nn.Module) -> set[nn.Module]:
    """Returns the modules whose weight goes by another name too."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return {module for module in model.modules() if uses[id(module._parameters.get("weight"))] > 1}


def context_length(config: PretrainedConfig) -> int:
    """Returns the most tokens that a model takes. A recurrent one has no limit."""
    stated = (getattr(config.get_text_config(), name, None) for name in _CONTEXT_SETTINGS)
    context = next((length for length in stated if isinstance(length, int)), -1)
    return context if context > 1 else sys.maxsize


def transformers_part(model: nn.Module) -> PreTrainedModel | None:
    """Returns the transformers model, from inside whatever wraps it, such as PEFT or sentence-transformers."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def quantized_part(model: nn.Module) -> PreTrainedModel | None:
    """Returns the module that `from_pretrained` gave a quantizer, from inside whatever wraps it."""
    return next((module for module in model.modules() if "hf_quantizer" in vars(module)), None)


def _expert_counts(holder: nn.Module, width: int) -> Iterator[int]:
    """Yields how many experts each child may hold: as a list of modules, or as a stack of matrices `width` wide."""
    for child in holder.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield len(child)
            continue
        for owner in (child, *child.children()):
            if isinstance(owner, nn.Conv1d | nn.ConvTranspose1d):
                continue
            for parameter in owner.parameters(recurse=False):
                if parameter.dim() == 3 and width in parameter.shape[1:]:
                    yield len(parameter)


def is_router(model: nn.Module, name: str, out_features: int, in_features: int) -> bool:
    """Whether a layer has one output for each of the experts beside it, or beside its parent."""
    parent = name.rpartition(".")[0]
    holders = [holder for holder in (parent, parent.rpartition(".")[0]) if in_block(model, holder)]
    return any(out_features in _expert_counts(model.get_submodule(holder), in_features) for holder in holders)
