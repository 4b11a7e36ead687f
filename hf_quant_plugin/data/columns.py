"""Chooses the columns of a record that hold its text: by the names of common layouts, or else by their values."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from .chats import is_chat

Record = Mapping[Hashable, object]

_MAX_DEPTH = 32
# Values with no spaces that are shorter than this on average, beside nested text, are taken to be labels.
_LONGEST_LABEL = 40
_EXPONENT = re.compile(r"(?<=\d)[eE](?=[+-]?\d)")
_LABEL_NAME = re.compile(r"(.*[ _.-])?(u?u?id|guid|idx|index|key|hash|url|path|file|filename|label|date|timestamp)")


class Layout(NamedTuple):
    """A set of columns that hold one sample between them."""

    kind: Literal["single", "instruction", "completion", "pair", "tokens"]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


# The first layout that a record has, and that is not blank in it, is the one that is read.
LAYOUTS = (
    Layout("single", ("messages",)),  # OpenAI
    Layout("pair", ("text", "text_pair")),
    Layout("single", ("text",)),
    Layout("single", ("conversations",), ("system",)),  # ShareGPT
    Layout("single", ("conversation",), ("system",)),
    Layout("instruction", ("instruction", "output"), ("input", "system")),  # Alpaca
    Layout("instruction", ("instruction", "response"), ("input", "context", "system")),
    Layout("instruction", ("prompt", "response"), ("system",)),
    Layout("completion", ("prompt", "completion")),
    Layout("pair", ("query", "passage")),
    Layout("pair", ("query", "document")),
    Layout("pair", ("anchor", "positive")),
    Layout("pair", ("sentence1", "sentence2")),
    Layout("pair", ("premise", "hypothesis")),
    Layout("tokens", ("input_ids",), ("attention_mask",)),
)
LAYOUT_COLUMNS = frozenset(name for layout in LAYOUTS for name in layout.required)
# Names that show a line of a CSV file to be its header.
KNOWN_COLUMNS = LAYOUT_COLUMNS | {"body", "content", "sentence", "sentences", "texts"}


def normalise(name: object) -> str:
    return str(name).strip().lower()


def is_blank(value: object) -> bool:
    """Whether a cell is missing or empty. pandas writes a missing one as NaN."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value)) or (isinstance(value, list) and not value)


def matching_layouts(record: Record) -> list[Layout]:
    names = set(map(normalise, record))
    return [layout for layout in LAYOUTS if names.issuperset(layout.required)]


def choose_text_column(records: Sequence[Record], where: str) -> Hashable | None:
    """Returns the only column of `records` that holds text or chats, or None if they hold none.

    Raises if there are several, or if the text may instead be nested in a column that cannot be read.
    """
    flat: dict[Hashable, list[object]] = {}
    nested: Counter[Hashable] = Counter()  # characters of text
    numbers: Counter[Hashable] = Counter()  # cells
    for record in records:
        for key, value in record.items():
            if is_chat(value) or (isinstance(value, str) and not _is_number(value)):
                flat.setdefault(key, []).append(value)
            elif isinstance(value, list | tuple | Mapping):
                nested[key] += _count_characters(value)
            elif not is_blank(value):
                numbers[key] += 1
    candidates = [key for key in flat if not _LABEL_NAME.fullmatch(normalise(key))]
    if len(candidates) > 1:  # a column of numbers may have a few cells such as "N/A"
        candidates = [key for key in candidates if len(flat[key]) > numbers[key]]
    nested_size = max(nested.values(), default=0)
    if len(candidates) == 1 and _outweighs(flat[candidates[0]], nested_size):
        return candidates[0]
    if not candidates and not nested_size and any(is_blank(value) for value in records[0].values()):
        return None
    raise ValueError(
        f"{where} has the columns {list(records[0])!r:.200}, and it is not clear which holds the text. "
        "Name that column 'text', or 'messages' if it holds chats, or pass its values as a list."
    )


def _outweighs(values: list[object], nested_size: int) -> bool:
    """Whether a column is plainly the text, beside another that holds `nested_size` characters within it."""
    texts = [value for value in values if isinstance(value, str)]
    if not nested_size or not texts:
        return True
    size = sum(map(len, texts))
    are_labels = size < _LONGEST_LABEL * len(texts) and all(text.isascii() and " " not in text for text in texts)
    return size > nested_size and not are_labels


def _count_characters(value: object, depth: int = 0) -> int:
    if isinstance(value, str):
        return len(value)
    if depth == _MAX_DEPTH or not isinstance(value, list | tuple | Mapping):
        return 0
    items: Iterable[object] = value.values() if isinstance(value, Mapping) else value
    return sum(_count_characters(item, depth + 1) for item in items)


def _is_number(cell: str) -> bool:
    """Whether a cell is blank, or holds only a number, a date or a time."""
    return not _EXPONENT.sub("", cell, count=1).strip("0123456789+-.,:/% \t\n")
