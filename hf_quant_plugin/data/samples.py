"""Turns calibration data, in any of its forms, into model inputs with no padding."""

import inspect
import os
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..structure.vocabulary import vocabulary_size
from .files import read_records

Inputs = dict[str, Any]  # one call's keyword arguments, with a batch dimension

_COLUMNS = ("input_ids", "messages", "text")
_PER_TOKEN = frozenset({"input_ids", "attention_mask", "labels", "position_ids"})
# No tokenizer averages more characters than this for a token, so no more of a huge text need be read.
_CHARACTERS_PER_TOKEN = 16
_WHOLE_TEXT_CHARACTERS = 2_000_000
# How far into a stream to look for each sample wanted.
STREAM_FACTOR = 20


def read_samples(
    data: Any, model: Any, tokenizer: Callable[[], Any], count: int, length: int, seed: int
) -> list[Inputs]:
    """Up to `count` samples. Records are drawn at random; long ones fill any room left with more windows."""
    accepted = {name for name, p in inspect.signature(model.forward).parameters.items() if p.kind != p.VAR_KEYWORD}
    records = _records(data, count)
    order = random.Random(seed).sample(range(len(records)), min(len(records), max(100_000, STREAM_FACTOR * count)))
    parse = _Parser(model, tokenizer, accepted, count, length)
    found = list(islice(((i, sample) for i in order for sample in parse(records[i], i)), count))
    if not found:
        raise ValueError("calibration holds no text or tokens. Pass some, or 'self' to let the model write its own.")
    samples = [sample for _, sample in sorted(found, key=lambda pair: pair[0])]
    sequences = [sample for sample in samples if isinstance(sample, Tensor)]
    windows = _windows(sequences, count - len(samples) + len(sequences), length)
    return [{"input_ids": ids[None]} for ids in windows] + [sample for sample in samples if isinstance(sample, dict)]


def into_batches(samples: list[Inputs], model: Any, tokens: int) -> list[Inputs]:
    """Stacks samples of equal length. The first stays alone, as a quick probe."""
    by_length: dict[int, list[Tensor]] = defaultdict(list)
    batches = samples[:1]
    for sample in samples[1:]:
        if sample.keys() == {"input_ids"}:
            by_length[sample["input_ids"].shape[1]].append(sample["input_ids"])
        else:
            batches.append(sample)
    for length, rows in by_length.items():
        batches += [{"input_ids": ids} for ids in torch.cat(rows).split(max(1, tokens // length))]
    return [_completed(batch, model) for batch in batches]


def _completed(batch: Inputs, model: Any) -> Inputs:
    parameters = inspect.signature(model.forward).parameters
    batch = dict(batch)
    if "use_cache" in parameters:
        batch["use_cache"] = False
    if "decoder_input_ids" in parameters and "decoder_input_ids" not in batch:
        rows = len(next(value for value in batch.values() if isinstance(value, Tensor)))
        start = getattr(model.config, "decoder_start_token_id", None) or 0
        batch["decoder_input_ids"] = batch.get("input_ids", torch.full((rows, 1), start))
    return batch


def _records(data: Any, count: int) -> Any:
    if isinstance(data, str | os.PathLike):
        return read_records(Path(data))
    if isinstance(data, Mapping):
        if any(hasattr(value, "column_names") for value in data.values()):
            raise ValueError(f"calibration has the splits {list(data)}. Pass one of them.")
        columns = [value for value in data.values() if isinstance(value, list) and value and isinstance(value[0], str)]
        if columns and "input_ids" not in data:  # a slice of a Dataset
            return [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
        return [data]
    if hasattr(data, "to_dict") and hasattr(data, "iloc"):  # pandas
        return data.to_dict("records") if data.ndim == 2 else data.tolist()
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise TypeError(
            f"calibration is {type(data).__name__}; it must be texts, chats, token ids, a Dataset or a file."
        )
    if not hasattr(data, "__len__") or not hasattr(data, "__getitem__"):
        data = sorted(data) if isinstance(data, set | frozenset) else list(islice(data, STREAM_FACTOR * count))
    is_one_sample = len(data) and (
        isinstance(data[0], Integral) or getattr(data[0], "ndim", 1) == 0 or _is_turn(data[0])
    )
    return [data] if is_one_sample else data


def _is_turn(value: Any) -> bool:
    return isinstance(value, Mapping) and {"role", "content"} <= value.keys()


def _is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(_is_turn, value))


class _Parser:
    """One record -> its samples: sequences of token ids, or inputs that hold more than tokens."""

    def __init__(self, model: Any, tokenizer: Callable[[], Any], accepted: set[str], count: int, length: int) -> None:
        self.model, self.tokenizer, self.accepted, self.count, self.length = model, tokenizer, accepted, count, length

    def __call__(self, record: Any, number: int) -> Iterator[Tensor | Inputs]:
        where = f"calibration sample {number}"
        if isinstance(record, Mapping):
            inputs = {key: value for key, value in record.items() if key in self.accepted and value is not None}
            if inputs.keys() - {"labels"}:
                yield from self._from_inputs(inputs, where)
                return
            record = text_column(record, where)
        if record is None or (isinstance(record, str) and not record.strip()):
            return
        if "input_ids" not in self.accepted:
            raise ValueError(
                f"This model takes no tokens. Pass calibration as dicts with {self.model.main_input_name}."
            )
        if isinstance(record, str):
            rows = [self.tokenizer()(part, verbose=False)["input_ids"] for part in self._parts(record)]
        elif _is_chat(record):
            if not getattr(self.tokenizer(), "chat_template", None):
                raise ValueError(f"{where} is a chat, but the tokenizer has no chat template. Pass plain texts.")
            rows = [self.tokenizer().apply_chat_template(list(record), return_dict=True)["input_ids"]]
        else:
            rows = [self._without_padding(row) for row in torch.atleast_2d(self._ids(record, where))]
        yield from (self._ids(row, where) for row in rows if len(row))

    def _parts(self, text: str) -> list[str]:
        size = _CHARACTERS_PER_TOKEN * self.length
        if len(text) <= max(_WHOLE_TEXT_CHARACTERS, size * self.count):
            return [text]
        return [text[start : start + size] for start in range(0, len(text), len(text) // self.count)]

    def _ids(self, values: Any, where: str) -> Tensor:
        try:
            ids = torch.as_tensor(values, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{where} is {values!r:.80}: not a text, a chat, token ids or model inputs.") from error
        if not ids.numel():
            return ids.long()
        if ids.is_floating_point() or ids.dim() not in (1, 2):
            raise ValueError(f"{where} is {ids.dtype} {list(ids.shape)}; token ids are a sequence of whole numbers.")
        vocabulary = vocabulary_size(self.model)
        if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
            raise ValueError(
                f"{where} has token id {int(outside[0])}, outside the vocabulary of {vocabulary:,}. "
                "Is the tokenizer the model's own?"
            )
        return ids.long()

    def _without_padding(self, ids: Tensor) -> Tensor:
        """With no mask to say, a run of the padding token at either end is padding."""
        pad = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        real: Any = (ids != pad).nonzero() if isinstance(pad, int) else ()
        if not len(real):
            return ids
        first, end = int(real[0]), int(real[-1]) + 1
        return ids[first if first > 1 else 0 : end if len(ids) - end > 1 else None]  # one may be a real start or end

    def _from_inputs(self, inputs: Inputs, where: str) -> Iterator[Tensor | Inputs]:
        inputs.pop("labels", None)
        ids = inputs.get("input_ids")
        if isinstance(ids, list) and ids and isinstance(ids[0], list):  # rows that may differ in length
            for cells in zip(*inputs.values(), strict=True):
                yield from self._from_inputs(dict(zip(inputs, cells, strict=True)), where)
            return
        batched = not any(isinstance(value, list) for value in inputs.values())
        inputs = {k: torch.as_tensor(v, device="cpu") if hasattr(v, "__len__") else v for k, v in inputs.items()}
        if ids is not None:
            inputs["input_ids"] = self._ids(ids, where)
            batched = inputs["input_ids"].dim() == 2
        tensors = {key: value if batched else value[None] for key, value in inputs.items() if isinstance(value, Tensor)}
        tensors = {
            key: value.to(self.model.dtype) if value.is_floating_point() else value for key, value in tensors.items()
        }
        if not tensors:
            raise ValueError(f"{where} has no tensor among {list(inputs)}.")
        rows = len(tensors.get("input_ids", next(iter(tensors.values()))))
        if any(len(tensor) != rows for tensor in tensors.values()):  # such as image patches, which have no rows
            if "attention_mask" in tensors and not tensors["attention_mask"].all():
                raise ValueError(f"{where} is padded, and cannot be split into rows. Pass one sample in each dict.")
            yield {**inputs, **tensors}
            return
        for i in range(rows):
            row = _unpadded({key: tensor[i : i + 1] for key, tensor in tensors.items()})
            if "input_ids" in row and inputs.keys() <= _PER_TOKEN:
                if row["input_ids"].numel():
                    yield row["input_ids"][0]
            elif all(tensor.numel() for tensor in row.values()):
                yield {**inputs, **{k: t[:, : self.length] if _is_per_token(row) else t for k, t in row.items()}}


def _is_per_token(row: dict[str, Tensor]) -> bool:
    """Whether every tensor has one value for each token, so that they can all be cut to length."""
    return "input_ids" in row and all(tensor.shape == row["input_ids"].shape for tensor in row.values())


def _unpadded(row: dict[str, Tensor]) -> dict[str, Tensor]:
    for name in ("attention_mask", "decoder_attention_mask"):
        if (mask := row.get(name)) is not None and mask.dim() == 2:
            same_side = (key for key in row if key.startswith("decoder_") == name.startswith("decoder_"))
            row |= {key: row[key][:, mask[0].bool()] for key in same_side if row[key].shape[:2] == mask.shape}
    return row


def text_column(record: Mapping[Any, Any], where: str) -> Any:
    by_name = {str(key).strip().lower(): value for key, value in record.items()}
    for name in _COLUMNS:
        if name in by_name:
            return by_name[name]
    texts = [
        key for key, value in record.items() if _is_chat(value) or (isinstance(value, str) and not _is_number(value))
    ]
    if len(texts) == 1:
        return record[texts[0]]
    if not texts and not all(record.values()):
        return None
    raise ValueError(
        f"{where} has the columns {list(record)!r:.200}, and it is not clear which holds the text. "
        "Name that column 'text', or pass its values as a list."
    )


def _is_number(cell: str) -> bool:
    return not cell.strip().strip("0123456789+-.,")


def _windows(sequences: list[Tensor], count: int, length: int) -> list[Tensor]:
    """Each sequence gives one window, then those with more to give take turns."""
    available = [-(-len(ids) // length) for ids in sequences]
    taken = [0] * len(sequences)
    active = list(range(len(sequences)))
    while count and active:
        for i in active[:count]:
            taken[i] += 1
        count -= len(active[:count])
        active = [i for i in active if taken[i] < available[i]]
    windows: list[Tensor] = []
    for ids, share, most in zip(sequences, taken, available, strict=True):
        stride = length if share == most else (len(ids) - length) // share
        windows += [ids[i * stride :][:length].clone() for i in range(share)]
    return windows
