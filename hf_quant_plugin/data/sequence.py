"""Turns the user's data into the one sequence of tokens that a model is scored on."""

import os
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .contents import Chat, Item, ModelInputs, Pair, TokenIds, read_value
from .files import RECORD_SUFFIXES, format_suffix
from .paths import is_list_of_paths, looks_like_path
from .reader import read_data
from .tokens import as_token_ids, tokenize_chat

MAX_TEXT_BYTES = 100_000_000
# How many records are scored from the start of a file or a data set.
MAX_RECORDS = 5_000


def read_sequence(text: object, tokenizer: Callable[[], PreTrainedTokenizerBase], vocabulary: int) -> Tensor:
    """Returns at least two token ids. Texts are joined by blank lines, and chats go through the chat template."""
    parts = list(_tokenize(_read_items(text), tokenizer, vocabulary))
    ids = torch.cat(parts) if parts else torch.empty(0)
    if len(ids) < 2:
        raise ValueError(f"text must give at least 2 token ids; it gives {len(ids)}.")
    return ids


def _read_items(text: object) -> list[Item]:
    if isinstance(text, str) and not looks_like_path(text):
        _check_size(len(text))
        return [Item(read_value(text, "text"), (), "text")]
    if isinstance(text, Tensor):
        return [Item(TokenIds(text), (), "text")]
    if isinstance(text, str | os.PathLike):
        path = Path(os.path.expanduser(text))
        if os.path.isfile(path) and format_suffix(path) not in RECORD_SUFFIXES:
            _check_size(path.stat().st_size)
        elif isinstance(text, str) and not os.path.exists(path):
            raise FileNotFoundError(
                f"text is {text!r:.200}, which looks like a path, but there is no such file or folder. "
                "To score these very characters, pass them as [{'text': ...}]."
            )
    elif isinstance(text, list | tuple) and any(isinstance(each, str) for each in text) and not is_list_of_paths(text):
        raise TypeError("text must be one string, a path, records or token ids. Join several texts first.")
    records = read_data(text, "text", "test", MAX_RECORDS)
    items = [item for index in range(min(len(records), MAX_RECORDS)) if (item := records.read(index))]
    texts = (item.content.as_plain_text() if isinstance(item.content, Chat | Pair) else item.content for item in items)
    _check_size(sum(len(each) for each in texts if isinstance(each, str)))
    if items:
        records.announce(items[0], len(items))
    return items


def _tokenize(items: list[Item], tokenizer: Callable[[], PreTrainedTokenizerBase], vocabulary: int) -> Iterator[Tensor]:
    for is_text, run in groupby(items, lambda item: isinstance(item.content, str | Pair)):
        if is_text:
            texts = (item.content.as_plain_text() if isinstance(item.content, Pair) else item.content for item in run)
            ids = tokenizer()("\n\n".join(map(str, texts)), verbose=False)["input_ids"]
            yield as_token_ids(ids, vocabulary, "text")
            continue
        for item in run:
            if isinstance(item.content, Chat):
                yield as_token_ids(tokenize_chat(item.content, tokenizer(), item.where), vocabulary, item.where)
            elif isinstance(item.content, TokenIds):
                yield _as_one_row(as_token_ids(item.content.values, vocabulary, item.where), item.where)
            elif isinstance(item.content, ModelInputs):
                yield _unmasked_ids(item.content, vocabulary, item.where)


def _unmasked_ids(inputs: ModelInputs, vocabulary: int, where: str) -> Tensor:
    ids = _as_one_row(as_token_ids(inputs.values["input_ids"], vocabulary, where), where)
    mask = torch.as_tensor(inputs.values["attention_mask"], device="cpu").flatten()
    if len(mask) != len(ids):
        raise ValueError(f"{where} has {len(ids)} token ids, and {len(mask)} values in 'attention_mask'.")
    return ids[mask.bool()]


def _as_one_row(ids: Tensor, where: str) -> Tensor:
    if ids.dim() == 2 and len(ids) != 1:
        raise ValueError(f"{where} must be one sequence of token ids; its shape is {list(ids.shape)}.")
    return ids.flatten()


def _check_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise ValueError(
            f"text is {size / 1e6:,.0f} MB; the limit is {MAX_TEXT_BYTES / 1e6:,.0f} MB. Pass a part of it."
        )
