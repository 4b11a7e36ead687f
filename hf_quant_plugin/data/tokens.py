"""Checks token ids, and renders chats with a tokenizer's template."""

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .contents import Chat


def as_token_ids(values: object, vocabulary: int, where: str) -> Tensor:
    """Returns `values` as int64 ids on the CPU, in one or two dimensions. Raises unless the model takes them."""
    try:
        ids = torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise ValueError(f"{where} is {values!r:.80}: not a text, a chat, token ids or model inputs.") from error
    if not ids.numel():
        return ids.long()
    if ids.is_floating_point() or ids.dim() not in (1, 2):
        raise ValueError(f"{where} is {ids.dtype} {list(ids.shape)}; token ids are a sequence of whole numbers.")
    ids = ids.long()
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise ValueError(
            f"{where} has token id {int(outside[0])}, outside the vocabulary of {vocabulary:,}. "
            "Is the tokenizer the model's own?"
        )
    return ids


def tokenize_chat(chat: Chat, tokenizer: PreTrainedTokenizerBase, where: str) -> list[int]:
    """Returns the ids of a chat as the tokenizer's template renders it, or as plain text where that will do."""
    if not getattr(tokenizer, "chat_template", None):
        if chat.needs_template:
            raise ValueError(f"{where} is a chat, but the tokenizer has no chat template. Pass plain texts.")
        return tokenizer(chat.as_plain_text(), verbose=False)["input_ids"]
    try:
        return tokenizer.apply_chat_template(chat.turns, return_dict=True)["input_ids"]
    except Exception as error:  # a template is a program, and may raise anything
        roles = [turn["role"] for turn in chat.turns]
        raise ValueError(f"{where} has the roles {roles!r:.80}, and the chat template refuses it: {error}") from error
