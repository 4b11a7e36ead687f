"""Finds the token embeddings, and the head that maps back to tokens.

The model's own getters are asked first. Remote code often has none, or a `base_model_prefix` that misleads the
inherited ones, and the layers are then found by their sizes. Neither way needs weights, or minds packed layers.
"""

from contextlib import suppress

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .blocks import modules_outside_blocks

# A table may be padded past the config's vocabulary, to a round number of rows.
_MOST_PADDING = 1024


def find_input_embeddings(model: PreTrainedModel) -> nn.Module | None:
    """Returns the token embeddings. A model with no tokens gives None, or whatever it embeds its input with."""
    declared = _call_getter(model, "get_input_embeddings")
    if declared is None:
        return look_for_embeddings(model)
    if _rows(declared) is None and not is_stock_model(model):  # it may be a wrapper around the table
        return _closest_table(model, list(declared.modules())) or declared
    return declared


def find_output_embeddings(model: PreTrainedModel) -> nn.Module | None:
    """Returns the head that gives a score for each token, or None if the model has none."""
    declared = _call_getter(model, "get_output_embeddings")
    # A model of transformers' own that names its embeddings and no head really has none.
    if declared is not None or (is_stock_model(model) and _call_getter(model, "get_input_embeddings") is not None):
        return declared
    return look_for_head(model, find_input_embeddings(model))


def vocabulary_size(model: PreTrainedModel) -> int:
    """Returns the number of token ids that the model takes. Raises if it has no token embeddings."""
    rows = _rows(find_input_embeddings(model))
    if rows is None:
        raise ValueError(
            f"No token embeddings were found in {type(model).__name__}. If it takes tokens, give it a "
            "get_input_embeddings method that returns them."
        )
    return rows


def is_stock_model(model: nn.Module) -> bool:
    """Whether the model's class ships with transformers, whose own tests hold it to what it declares."""
    return type(model).__module__.startswith("transformers.")


def look_for_embeddings(model: PreTrainedModel) -> nn.Embedding | None:
    """Finds the token embeddings among the modules outside the blocks, without calling a getter."""
    return _closest_table(model, list(modules_outside_blocks(model)))


def look_for_head(model: nn.Module, embeddings: nn.Module | None) -> nn.Module | None:
    """Finds the last linear layer outside the blocks with an output for each token, without calling a getter."""
    rows = _rows(embeddings)
    if rows is None:
        return None
    sizes = {rows, *_declared_sizes(model)}  # the head and the table need not both be padded
    heads = [
        module
        for module in modules_outside_blocks(model)
        if (isinstance(module, nn.Linear) and module.out_features in sizes)
        or (isinstance(module, Conv1D) and module.nf in sizes)
    ]
    return heads[-1] if heads else None


def _closest_table(model: PreTrainedModel, modules: list[nn.Module]) -> nn.Embedding | None:
    """Returns the first table that is closest to the config's vocabulary, or the largest if the config names none."""
    tables = [module for module in modules if isinstance(module, nn.Embedding)]
    sizes = _declared_sizes(model)
    if not sizes:
        takes_tokens = getattr(model, "main_input_name", None) == "input_ids"
        return max(tables, key=lambda table: table.num_embeddings, default=None) if takes_tokens else None

    def padding(table: nn.Embedding) -> int:
        rows = table.num_embeddings
        return min((rows - size for size in sizes if size <= rows), default=_MOST_PADDING + 1)

    return min((table for table in tables if padding(table) <= _MOST_PADDING), key=padding, default=None)


def _declared_sizes(model: PreTrainedModel) -> set[int]:
    config = model.config
    with suppress(ValueError):  # a model may have several text configs
        config = config.get_text_config()
    sizes = (getattr(config, name, None) for name in ("vocab_size", "padded_vocab_size"))
    return {size for size in sizes if isinstance(size, int) and size > 0}


def _call_getter(model: PreTrainedModel, name: str) -> nn.Module | None:
    with suppress(NotImplementedError, AttributeError):
        found = getattr(model, name)()
        return found if isinstance(found, nn.Module) else None
    return None


def _rows(table: nn.Module | None) -> int | None:
    weight = getattr(table, "weight", None)
    return weight.shape[0] if isinstance(weight, Tensor) and weight.dim() == 2 else None
