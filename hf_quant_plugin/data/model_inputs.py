"""Splits a tokenizer's or a processor's output into single rows, and drops their padding."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..structure.vocabulary import vocabulary_size
from .tokens import as_token_ids

Inputs = dict[str, Any]  # one call's keyword arguments, with a batch dimension

# With no other inputs than these, an unpadded row is fully described by its token ids.
_IMPLIED_BY_IDS = frozenset({"input_ids", "attention_mask", "position_ids"})


def split_rows(inputs: Inputs, model: PreTrainedModel, length: int, where: str) -> Iterator[Tensor | Inputs]:
    """Yields each row: as a sequence of token ids, or as inputs if it holds more than tokens."""
    ids = inputs.get("input_ids")
    if isinstance(ids, list) and ids and isinstance(ids[0], list):  # rows that may differ in length
        for cells in zip(*inputs.values(), strict=True):
            yield from split_rows(dict(zip(inputs, cells, strict=True)), model, length, where)
        return
    tensors = _as_batch(inputs, model, where)
    rows = len(tensors.get("input_ids", next(iter(tensors.values()))))
    if any(len(tensor) != rows for tensor in tensors.values()):  # such as image patches, which have no rows
        if "attention_mask" in tensors and not tensors["attention_mask"].all():
            raise ValueError(f"{where} is padded, and cannot be split into rows. Pass one sample in each dict.")
        yield inputs | tensors
        return
    for i in range(rows):
        row = _drop_masked({key: tensor[i : i + 1] for key, tensor in tensors.items()})
        if not all(tensor.numel() for tensor in row.values()):
            continue
        if "input_ids" in row and inputs.keys() <= _IMPLIED_BY_IDS:
            yield row["input_ids"][0]
        elif _has_only_token_values(row):
            yield inputs | {key: tensor[:, :length] for key, tensor in row.items()}
        else:
            yield inputs | row


def _as_batch(inputs: Inputs, model: PreTrainedModel, where: str) -> dict[str, Tensor]:
    """Returns the arrays among `inputs` as tensors with a batch dimension, and floats in the model's dtype."""
    tensors = {}
    for key, value in inputs.items():
        if key == "input_ids":
            tensors[key] = as_token_ids(value, vocabulary_size(model), where)
        elif hasattr(value, "__len__"):
            try:
                tensors[key] = torch.as_tensor(value, device="cpu")
            except (TypeError, ValueError, RuntimeError) as error:
                raise ValueError(f"{where} has {value!r:.60} in {key!r}, which is not an array of numbers.") from error
    if not tensors:
        raise ValueError(f"{where} has no tensor among {list(inputs)}.")
    if "input_ids" in tensors:
        is_batched = tensors["input_ids"].dim() == 2
    else:
        is_batched = not any(isinstance(value, list) for value in inputs.values())
    cast = {key: tensor.to(model.dtype) if tensor.is_floating_point() else tensor for key, tensor in tensors.items()}
    return cast if is_batched else {key: tensor[None] for key, tensor in cast.items()}


def _has_only_token_values(row: dict[str, Tensor]) -> bool:
    """Whether every tensor has one value for each token, so that they can all be cut to length."""
    return "input_ids" in row and all(tensor.shape == row["input_ids"].shape for tensor in row.values())


def _drop_masked(row: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drops the positions that the encoder's mask hides from its inputs, and the decoder's from its own."""
    for name in ("attention_mask", "decoder_attention_mask"):
        if (mask := row.get(name)) is not None and mask.dim() == 2:
            same_side = (key for key in row if key.startswith("decoder_") == name.startswith("decoder_"))
            row |= {key: row[key][:, mask[0].bool()] for key in same_side if row[key].shape[:2] == mask.shape}
    return row
