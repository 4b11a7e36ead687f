"""Text of many kinds, which joins the user's samples so that a calibration does not fit one kind at the cost of others.

general_text.txt is model-written for this package. It holds code, chat, mathematics, markup, fiction and other
languages, in parts with `_SEPARATOR` between them.
"""

import textwrap
from collections.abc import Callable
from importlib.resources import files
from itertools import zip_longest

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..log import warn_once
from ..structure.vocabulary import vocabulary_size
from .model_inputs import Inputs

_SEPARATOR = "\n=====\n"
# Its size against the user's tokens. It is repeated to come near the first, and cut to stay within the second.
_USUAL_SHARE = 1 / 8
_LARGEST_SHARE = 1 / 2
# A part with more unknown tokens than this is left out. The model may read proteins, and no language at all.
_MOST_UNKNOWN = 0.1
_PASSAGE_BYTES = 400  # a speech model's decoder holds 448 tokens
_TEXT_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}


def _read_parts() -> list[str]:
    return files(__package__).joinpath("general_text.txt").read_text("utf-8").split(_SEPARATOR)


def passages() -> list[str]:
    """Returns short passages, which take turns among the kinds of text."""
    parts = [
        textwrap.wrap(part, _PASSAGE_BYTES // 3 if not part.isascii() else _PASSAGE_BYTES) for part in _read_parts()
    ]
    return [passage for turn in zip_longest(*parts) for passage in turn if passage]


def general_samples(
    samples: list[Inputs], model: PreTrainedModel, load_tokenizer: Callable[[], PreTrainedTokenizerBase], length: int
) -> list[Inputs]:
    """Returns the samples, of up to `length` tokens, to add to the user's. Only samples of text alone call for any."""
    texts = [sample["input_ids"] for sample in samples if "input_ids" in sample and sample.keys() <= _TEXT_INPUTS]
    tokens = sum(ids.numel() for ids in texts)
    if not tokens:
        return []
    try:
        tokenizer = load_tokenizer()
    except ValueError:
        warn_once(
            "no tokenizer could be loaded, so no general text joins the calibration data. The model may lose more "
            "on text that is unlike the data. Pass tokenizer= to avoid that."
        )
        return []
    parts = _read_parts()
    longest = int(_LARGEST_SHARE * tokens / len(parts))
    windows: list[torch.Tensor] = []
    for part in parts:
        ids = tokenizer(part, verbose=False)["input_ids"]
        is_readable = ids and ids.count(tokenizer.unk_token_id) <= _MOST_UNKNOWN * len(ids)
        if longest and is_readable and max(ids) < vocabulary_size(model):
            windows += torch.tensor(ids[:longest]).split(length)
    copies = max(1, round(_USUAL_SHARE * tokens / max(1, sum(map(len, windows)))))
    return [{"input_ids": window[None]} for window in windows] * copies
