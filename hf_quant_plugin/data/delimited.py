"""Finds the header and the separator of a CSV or TSV file, and has the `csv` module parse its rows."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from ..log import warn_once
from .columns import KNOWN_COLUMNS, LAYOUT_COLUMNS, normalise

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'\s*"?sep=(.)"?[,;\t|]*\n', re.IGNORECASE)  # spreadsheets read and write this line
_MOST_TITLE_LINES = 10
_LONGEST_NAME = 40
# A lone header with more words is taken to be a title, or the first text of a file that has no header.
_MOST_WORDS_IN_NAME = 2


class _Line(NamedTuple):
    """A line near the top of the file, which may be the header."""

    number: int  # from 0
    separator: str
    cells: list[str]  # those that are not blank
    is_padded: bool  # it ends in empty cells, as a spreadsheet's title does

    @property
    def is_all_short(self) -> bool:
        return all(len(cell) <= _LONGEST_NAME for cell in self.cells)

    @property
    def looks_like_names(self) -> bool:
        return all(len(cell.split()) <= _MOST_WORDS_IN_NAME and cell[-1] not in ".!?" for cell in self.cells)


def parse_delimited(text: str, path: Path, is_tsv: bool) -> list[dict[str, str]]:
    """Returns the rows by column name. Blank rows, and any title above the header, are left out."""
    if text.startswith("```"):  # its last line would become a sample
        raise ValueError(f"{path} starts with a Markdown code fence. Remove the lines of backticks.")
    separators = "\t,;|" if is_tsv else _SEPARATORS
    first_line = 0
    if declared := _SEPARATOR_LINE.match(text):
        separators, first_line = declared[1], declared[0].count("\n")
    field_limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        header = _find_header(list(islice(_top_lines(text, first_line, separators), _MOST_TITLE_LINES + 1)))
        if header is None:
            return []
        try:
            rows = _split_rows(text, header, path, csv.QUOTE_MINIMAL)
        except ValueError:
            if not is_tsv:
                raise
            # TSV has two dialects. One quotes cells as CSV does, and in the other a quote is an ordinary character.
            rows = _split_rows(text, header, path, csv.QUOTE_NONE)
            warn_once(f"the quotes of {path} do not enclose whole cells, so they are read as part of the text.")
    finally:
        csv.field_size_limit(field_limit)
    return _name_cells(rows, header.separator, path)


def _top_lines(text: str, start: int, separators: str) -> Iterator[_Line]:
    """Yields the lines that are not blank, up to the first that leaves a quoted cell open."""
    for number, line in islice(enumerate(io.StringIO(text)), start, None):
        separator = max(separators, key=line.count)
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator)) if cell.strip()]
        if cells:
            yield _Line(number, separator, cells, is_padded=line.rstrip(" \n").endswith(separator))
        if line.count('"') % 2:
            return


def _find_header(lines: list[_Line]) -> _Line | None:
    """Returns the first line, unless it is a title and a later one is clearly the header."""
    # The layouts' own names are tried first, as the other common names also make likely titles.
    for names, (i, line) in product((LAYOUT_COLUMNS, KNOWN_COLUMNS), enumerate(lines)):
        if names.intersection(map(normalise, line.cells)) and (i == 0 or line.is_all_short):
            # A data row may hold a word such as "text" too. It then has a header of the same width above it.
            is_data = any(len(above.cells) >= len(line.cells) > 1 and above.looks_like_names for above in lines[:i])
            return lines[0] if is_data else line
    if len(lines) > 1 and len(lines[0].cells) == 1 and (lines[0].is_padded or not lines[0].looks_like_names):
        wide = next((line for line in lines if len(line.cells) > 1), None)
        if wide and all(cell.isidentifier() for cell in wide.cells):
            return wide
    return lines[0] if lines else None


class _Row(NamedTuple):
    line: int  # where it ends in the file, from 1
    cells: list[str]


def _split_rows(text: str, header: _Line, path: Path, quoting: int) -> list[_Row]:
    """Returns the header, and the rows below it that are not blank."""
    lines = islice(io.StringIO(text), header.number, None)
    options = {"delimiter": header.separator, "quoting": quoting, "strict": True, "skipinitialspace": True}
    reader = csv.reader(lines, **options)  # type: ignore[arg-type]
    try:
        return [_Row(header.number + reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error as error:
        line = header.number + reader.line_num
        raise ValueError(f"{path}, line {line}, is not CSV ({error}). Check its quotes.") from error


def _name_cells(rows: list[_Row], separator: str, path: Path) -> list[dict[str, str]]:
    names = rows[0].cells if rows else []
    given = [name for name in map(normalise, names) if name]
    if len(given) == 1 and len(" ".join(names).split()) > _MOST_WORDS_IN_NAME:
        raise ValueError(f"{path} starts with {names[0]!r:.60}, which is not a header. Its first line must be: text")
    if repeated := sorted(name for name in KNOWN_COLUMNS if given.count(name) > 1):
        raise ValueError(f"{path} has several columns called {repeated[0]!r}. Rename all but one.")
    keys = list(names)
    if len(set(keys)) < len(keys):  # blank or repeated names, whose columns must not hide each other
        keys = [name if normalise(name) in KNOWN_COLUMNS else f"{name} ({i})" for i, name in enumerate(names, 1)]
    records = []
    for line, cells in rows[1:]:
        if any(map(str.strip, cells[len(names) :])):
            raise ValueError(
                f"{path}, line {line}, has {len(cells)} fields, and the header {names!r:.80} has {len(names)}. "
                f"The first line must name the columns, and text that holds {separator!r} must be quoted."
            )
        if cells != names:  # files that were joined repeat their header
            records.append(dict(zip(keys, cells, strict=False)))
    return records
