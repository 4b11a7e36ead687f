"""The one reader of users' data: a file, a folder or a Python object in, and records out."""

import os
from bisect import bisect_right
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

from ..log import warn_once
from .chats import is_chat, is_turn
from .columns import Record, choose_text_column, is_blank, matching_layouts
from .contents import Chat, Item, Pair, read_layout, read_model_inputs, read_value
from .files import SizeLimit, read_file
from .paths import is_list_of_paths, list_data_files

# How many records are looked at to choose a column whose name is not known.
_RECORDS_FOR_CHOICE = 200
_PREVIEW_CHARACTERS = 80


class Records:
    """Data as a sequence of records. Each is interpreted only when it is asked for, as few may be needed.

    Args:
        option: The argument or flag that the data came from, for messages.
        files: Each file that the records came from, with the position of its first one.
    """

    def __init__(self, rows: Sequence[object], option: str, files: Sequence[tuple[Path, int]] = ()) -> None:
        self.rows = rows
        self.option = option
        self.paths = [path for path, _ in files]
        self.starts = [start for _, start in files]
        self.text_columns: dict[tuple[Hashable, ...], Hashable] = {}  # by the names of a record's columns

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, index: int, input_names: Collection[str] = ()) -> Item | None:
        """Returns what a record holds, or None if it is blank. `input_names` are the arguments that the model takes."""
        record, where = self.rows[index], self._describe(index)
        if not isinstance(record, Mapping):
            return None if is_blank(record) else Item(read_value(record, where), (), where)
        if inputs := read_model_inputs(record, input_names, where):
            return inputs
        if layouts := matching_layouts(record):
            return next(filter(None, (read_layout(record, layout, where) for layout in layouts)), None)
        column = self._text_column(record, where)
        if column is None or is_blank(value := record[column]):
            return None
        content = read_value(str(value) if isinstance(value, int | float) else value, where)
        return Item(content, (column,), where)

    def _describe(self, index: int) -> str:
        if not self.paths:
            return f"{self.option} sample {index}"
        file = bisect_right(self.starts, index) - 1
        return f"{self.paths[file]}, record {index - self.starts[file] + 1},"

    def _text_column(self, record: Record, where: str) -> Hashable | None:
        """Chooses from many records, as one alone may have its text blank and some other column filled."""
        names = tuple(record)
        if names not in self.text_columns:
            first = (self.rows[i] for i in range(min(len(self), _RECORDS_FOR_CHOICE)))
            alike = [row for row in first if isinstance(row, Mapping) and row.keys() >= record.keys()]
            if not record or any(map(matching_layouts, alike)):
                return None  # it lacks the column that holds the others' text
            column = choose_text_column([record, *alike], where)
            if column not in record:
                return None
            self.text_columns[names] = column
        return self.text_columns[names]

    def announce(self, first: Item, count: int) -> None:
        """Says that `count` records were taken, and shows the first. A plain list leaves no choice to report."""
        if not self.paths and not first.columns:
            return
        message = f"{self.option}: took {count:,} of {len(self):,} record{'s' * (len(self) != 1)}"
        if self.paths:
            message += f" in {self.paths[0]}" if len(self.paths) == 1 else f" in {len(self.paths):,} files"
        if first.columns:
            message += f", from the column{'s' * (len(first.columns) > 1)} {', '.join(map(repr, first.columns))}"
        text = first.content.as_plain_text() if isinstance(first.content, Chat | Pair) else first.content
        if isinstance(text, str):
            message += f". The first starts: {text[:_PREVIEW_CHARACTERS]!r}"
        warn_once(message)


def read_data(data: object, option: str, split: str, stream_limit: int) -> Records:
    """Reads data in any form. A string is a path.

    Args:
        option: The argument or flag that the data came from, for messages.
        split: The split to take from a folder that has several.
        stream_limit: The most records to take from an iterable that has no length.
    """
    if isinstance(data, str | os.PathLike):
        return _read_paths([data], option, split)
    if is_list_of_paths(data):
        return _read_paths(data, option, split)
    return Records(_as_rows(data, option, stream_limit), option)


def _read_paths(paths: Iterable[str | os.PathLike[str]], option: str, split: str) -> Records:
    rows: list[object] = []
    files, limit = [], SizeLimit()
    for given in paths:
        path = Path(os.path.expanduser(given))
        if not os.fspath(given) or not (os.path.isfile(path) or os.path.isdir(path)):
            raise FileNotFoundError(f"{option} is {os.fspath(given)!r:.200}, but there is no such file or folder.")
        for file in list_data_files(path, split):
            files.append((file, len(rows)))
            rows += _as_rows(read_file(file, limit), str(file))
    return Records(rows, option, files)


def _as_rows(data: Any, option: str, stream_limit: int | None = None) -> Sequence[object]:
    """Returns a Python object as a sequence of records. A Dataset is one already, and is not copied."""
    if isinstance(data, Mapping):
        return _mapping_as_rows(data, option)
    if hasattr(data, "to_dict") and hasattr(data, "iloc"):  # pandas, which has several kinds of missing value
        data = data.astype(object).where(data.notna(), None)
        return data.to_dict("records") if data.ndim == 2 else data.tolist()
    if isinstance(data, bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise TypeError(f"{option} is {type(data).__name__}; it must be texts, chats, token ids, a Dataset or a file.")
    if not hasattr(data, "__len__") or not hasattr(data, "__getitem__"):
        data = sorted(data) if isinstance(data, set | frozenset) else list(islice(data, stream_limit))
    if not len(data):
        return []
    first = data[0]
    is_token_id = isinstance(first, Integral) or (getattr(first, "ndim", 1) == 0 and not isinstance(first, str))
    return [data] if is_token_id or is_turn(first) else data


def _mapping_as_rows(data: Record, option: str) -> Sequence[object]:
    """A mapping is a table by columns, a wrapper around a list of records, or else one record."""
    values = list(data.values())
    lists = [value for value in values if isinstance(value, list) and value]
    tables = [rows for rows in lists if isinstance(rows[0], Mapping) and not is_turn(rows[0])]
    is_one_record = bool(matching_layouts(data))
    if any(hasattr(value, "column_names") for value in values) or (len(tables) > 1 and not is_one_record):
        raise ValueError(f"{option} has the splits {list(data)!r:.200}. Pass one of them.")
    if "input_ids" in data:  # a tokenizer's output, which is split into rows along with its masks
        return [data]
    has_texts = any(isinstance(cell, str) or is_chat(cell) for column in lists for cell in column[:_RECORDS_FOR_CHOICE])
    arrays = [value for value in values if isinstance(value, Collection) and not isinstance(value, str | Mapping)]
    if has_texts and len(arrays) == len(values) and len(set(map(len, arrays))) == 1:  # as a slice of a Dataset is
        return [dict(zip(data, row, strict=True)) for row in zip(*arrays, strict=True)]
    if len(tables) == 1 and not is_one_record:
        return tables[0]
    columns = {name: column for name, column in data.items() if isinstance(column, Mapping)}
    row_numbers = list(next(iter(columns.values()), ()))
    if len(columns) == len(values) and row_numbers and str(row_numbers[0]).isdigit():  # as pandas writes a frame
        return [{name: column.get(number) for name, column in columns.items()} for number in row_numbers]
    return [data]
