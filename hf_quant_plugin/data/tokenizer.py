"""Finds the tokenizer that goes with a model."""

import os

from transformers import PreTrainedModel, PreTrainedTokenizerBase


def load_tokenizer(given: object, model: PreTrainedModel, **hub_options: object) -> PreTrainedTokenizerBase:
    """Returns a tokenizer. `given` is one, a processor, the name of either, or None for the one stored with `model`."""
    if given is not None and not isinstance(given, str | os.PathLike):
        return getattr(given, "tokenizer", given)
    from transformers import AutoTokenizer  # slow to import

    name, options = (model.name_or_path, hub_options) if given is None else (given, {})
    advice = f"No tokenizer could be loaded from {str(name)!r}. Pass tokenizer=, or token ids."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **{"trust_remote_code": False, **options})
    except Exception as error:  # each kind of tokenizer fails in its own way
        raise ValueError(advice) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # with no files, transformers 5 builds an empty one
        raise ValueError(advice)
    return tokenizer
