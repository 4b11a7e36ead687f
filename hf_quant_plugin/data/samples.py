"""Draws calibration samples from the user's data, as model inputs with no padding, and batches them."""

import inspect
import os
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..structure.vocabulary import vocabulary_size
from .contents import Chat, Item, ModelInputs, Pair, TokenIds
from .general_text import passages
from .media import find_media, load_processor, read_media, suffixes_for
from .model_inputs import Inputs, split_rows
from .reader import read_data
from .tokens import as_token_ids, tokenize_chat

# No tokenizer averages more characters than this for a token, so no more of a huge text need be read.
_CHARACTERS_PER_TOKEN = 16
# A text up to this long is always tokenized whole.
_WHOLE_TEXT_CHARACTERS = 2_000_000
# How many records of a stream to read for each sample wanted.
STREAM_FACTOR = 20
# How many records may be tried, where most are blank.
_MOST_DRAWS = 100_000


def read_samples(
    data: object,
    model: PreTrainedModel,
    tokenizer: Callable[[], PreTrainedTokenizerBase],
    count: int,
    length: int,
    seed: int,
    processor: Callable[[], object] | None = None,
) -> list[Inputs]:
    """Returns up to `count` calibration samples: images or sound if the model takes them and `data` has any.

    Each of those comes with a passage of general text, so that a decoder has something to read.
    """
    if files := find_media(data, "train", suffixes_for(model)):
        drawn = sorted(random.Random(seed).sample(files, min(count, len(files))))
        return read_media(drawn, model, processor or partial(load_processor, None, model), "calibration", passages())
    if isinstance(data, str) and not os.path.exists(os.path.expanduser(data)):
        raise FileNotFoundError(
            f"calibration is {data!r:.200}, which is neither a file nor 'self'. Pass texts as a list."
        )
    return read_text_samples(data, model, tokenizer, count, length, seed, "calibration", "train")


def read_text_samples(
    data: object,
    model: PreTrainedModel,
    tokenizer: Callable[[], PreTrainedTokenizerBase],
    count: int,
    length: int,
    seed: int,
    option: str,
    split: str,
) -> list[Inputs]:
    """Returns up to `count` samples of up to `length` tokens. `option` and `split` are as for `read_data`.

    Records are drawn at random, and long ones fill any room that is left with more windows.
    """
    records = read_data(data, option, split, STREAM_FACTOR * count)
    draws = min(len(records), max(_MOST_DRAWS, STREAM_FACTOR * count))
    encoder = _Encoder(model, tokenizer, count, length)
    items: dict[int, Item] = {}
    found: list[tuple[int, Tensor | Inputs]] = []
    for index in random.Random(seed).sample(range(len(records)), draws):
        if item := records.read(index, encoder.input_names):
            items[index] = item
            found += [(index, sample) for sample in islice(encoder.encode(item), count - len(found))]
        if len(found) == count:
            break
    if not found:
        other_way = ", or 'self' to let the model write its own" * (option == "calibration")
        raise ValueError(f"{option} holds no text or tokens. Pass some{other_way}.")
    records.announce(items[min(items)], len(items))

    samples = [sample for _, sample in sorted(found, key=lambda pair: pair[0])]
    sequences = [sample for sample in samples if isinstance(sample, Tensor)]
    others = [sample for sample in samples if isinstance(sample, dict)]
    return [{"input_ids": ids[None]} for ids in _cut_windows(sequences, count - len(others), length)] + others


class _Encoder:
    """Turns a record into samples: sequences of token ids, or inputs that hold more than tokens."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: Callable[[], PreTrainedTokenizerBase], count: int, length: int
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.count = count
        self.length = length
        parameters = inspect.signature(model.forward).parameters.values()
        self.input_names = {parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD}

    def encode(self, item: Item) -> Iterator[Tensor | Inputs]:
        content, where = item.content, item.where
        if isinstance(content, ModelInputs):
            yield from split_rows(content.values, self.model, self.length, where)
            return
        if "input_ids" not in self.input_names:
            raise ValueError(
                "This model takes no tokens. "
                f"Pass a folder of images or sound, or dicts with {self.model.main_input_name}."
            )
        if isinstance(content, Pair):
            yield from split_rows(self._tokenize_pair(content), self.model, self.length, where)
            return
        vocabulary = vocabulary_size(self.model)
        if isinstance(content, TokenIds):
            rows = [
                self._strip_padding(row) for row in torch.atleast_2d(as_token_ids(content.values, vocabulary, where))
            ]
        elif isinstance(content, Chat):
            rows = [as_token_ids(tokenize_chat(content, self.tokenizer(), where), vocabulary, where)]
        else:
            tokenized = (self.tokenizer()(part, verbose=False)["input_ids"] for part in self._excerpts(content))
            rows = [as_token_ids(ids, vocabulary, where) for ids in tokenized]
        yield from (row for row in rows if len(row))

    def _tokenize_pair(self, pair: Pair) -> Inputs:
        """Encodes a pair as a reranker or a classifier is given it, with separators and token types."""
        encoded = self.tokenizer()(pair.first, pair.second, truncation=True, max_length=self.length)
        return {name: values for name, values in encoded.items() if name in self.input_names}

    def _excerpts(self, text: str) -> list[str]:
        """Returns the text, or evenly spaced parts of it if it is far longer than all the samples together."""
        size = _CHARACTERS_PER_TOKEN * self.length
        if len(text) <= max(_WHOLE_TEXT_CHARACTERS, size * self.count):
            return [text]
        return [text[start : start + size] for start in range(0, len(text), len(text) // self.count)]

    def _strip_padding(self, ids: Tensor) -> Tensor:
        """Drops a run of the padding token from either end. A single one stays, as it may be a real start or end."""
        pad = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        if not isinstance(pad, int) or not len(real := (ids != pad).nonzero()):
            return ids
        first, end = int(real[0]), int(real[-1]) + 1
        return ids[first if first > 1 else 0 : end if len(ids) - end > 1 else None]


def _cut_windows(sequences: list[Tensor], count: int, length: int) -> list[Tensor]:
    """Cuts up to `count` windows. Each sequence gives one, and then those with more to give take turns."""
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


def into_batches(samples: list[Inputs], model: PreTrainedModel, tokens: int) -> list[Inputs]:
    """Stacks samples of equal length into batches of up to `tokens`. The first stays alone, as a quick probe."""
    by_length: dict[int, list[Tensor]] = defaultdict(list)
    batches = samples[:1]
    for sample in samples[1:]:
        if sample.keys() == {"input_ids"}:
            by_length[sample["input_ids"].shape[1]].append(sample["input_ids"])
        else:
            batches.append(sample)
    for length, rows in by_length.items():
        batches += [{"input_ids": ids} for ids in torch.cat(rows).split(max(1, tokens // length))]
    return [_complete_call(batch, model) for batch in batches]


def _complete_call(batch: Inputs, model: PreTrainedModel) -> Inputs:
    """Switches the cache off, and gives a decoder something to read if the data does not."""
    parameters = inspect.signature(model.forward).parameters
    batch = dict(batch)
    if "use_cache" in parameters:
        batch["use_cache"] = False
    if "decoder_input_ids" in parameters and "decoder_input_ids" not in batch:
        rows = len(next(value for value in batch.values() if isinstance(value, Tensor)))
        start = getattr(model.config, "decoder_start_token_id", None) or 0
        batch["decoder_input_ids"] = batch.get("input_ids", torch.full((rows, 1), start))
    return batch
