"""Tells what one record holds: a text, a chat, a pair of texts, token ids or a model's inputs."""

import json
import re
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

from .chats import Turn, is_chat, read_turns
from .columns import Layout, Record, is_blank, normalise

_JSON_LIST = re.compile(r"\s*\[\s*([{\[]|[\d\s,]*\]\s*$)")  # of turns or of ids, unlike a text such as "[INST] Hi"


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    # An instruction and its answer also read well as plain text, for a model with no chat template.
    needs_template: bool = True

    def as_plain_text(self) -> str:
        return "\n\n".join(str(turn["content"]) for turn in self.turns)


@dataclass(frozen=True)
class Pair:
    first: str
    second: str

    def as_plain_text(self) -> str:
        return f"{self.first}\n{self.second}"


@dataclass(frozen=True)
class TokenIds:
    values: object  # a list, array or tensor, not yet checked


@dataclass(frozen=True)
class ModelInputs:
    values: dict[str, object]  # keyword arguments of the model


Content = str | Chat | Pair | TokenIds | ModelInputs


@dataclass(frozen=True)
class Item:
    """One record that is not blank."""

    content: Content
    columns: tuple[Hashable, ...]  # those that it was read from, if the record has any
    where: str  # names the record in an error


def read_model_inputs(record: Record, input_names: Collection[str], where: str) -> Item | None:
    """Returns the record's arguments for the model, if it has any. A CSV file's cells, being text, are never such."""
    inputs = {
        key: _plain(value)
        for key, value in record.items()
        if isinstance(key, str) and key in input_names and key != "labels"
        if not isinstance(value, str) and not is_blank(value)
    }
    return Item(ModelInputs(inputs), tuple(inputs), where) if inputs else None


def read_layout(record: Record, layout: Layout, where: str) -> Item | None:
    """Reads the columns of `layout`. Returns None if they are blank."""
    keys = {normalise(key): key for key in record}
    cells = {name: _plain(record[keys[name]]) for name in (*layout.required, *layout.optional) if name in keys}
    cells = {name: value for name, value in cells.items() if not is_blank(value)}
    if cells.keys().isdisjoint(layout.required):
        return None
    content = _READERS[layout.kind](cells, layout, where)
    used = cells if isinstance(content, Chat) else [name for name in cells if name in layout.required]
    return Item(content, tuple(keys[name] for name in used), where)


def read_value(value: object, where: str) -> Content:
    """Reads a record that has no columns, or one cell. It must not be blank."""
    value = _plain(value)
    if isinstance(value, str):
        return _as_text(value, where)
    if is_chat(value):
        return _make_chat(read_turns(value, where), where)
    if isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(text, str) for text in value):
        return Pair(_as_text(value[0], where), _as_text(value[1], where))
    return TokenIds(value)


def _read_single(cells: Mapping[str, object], layout: Layout, where: str) -> Content:
    (name,) = layout.required
    value = cells[name]
    if name == "text" and isinstance(value, int | float):  # a spreadsheet stores a text such as 42 as a number
        return str(value)
    content = read_value(value if name == "text" else _parse_nested(value, name, where), where)
    if isinstance(content, Chat) and "system" in cells and content.turns[0]["role"] != "system":
        return Chat([{"role": "system", "content": _as_text(cells["system"], where)}, *content.turns])
    return content


def _read_instruction(cells: Mapping[str, object], layout: Layout, where: str) -> Content:
    question, answer = layout.required
    texts = {name: _as_text(value, where) for name, value in cells.items()}
    request = "\n\n".join(texts[name] for name in (question, "input", "context") if name in texts)
    by_role = {"system": texts.get("system"), "user": request, "assistant": texts.get(answer)}
    return Chat([{"role": role, "content": text} for role, text in by_role.items() if text], needs_template=False)


def _read_completion(cells: Mapping[str, object], layout: Layout, where: str) -> Content:
    parts = list(cells.values())
    chats = [part for part in parts if is_chat(part)]
    if len(chats) == len(parts):
        return _make_chat([turn for chat in chats for turn in read_turns(chat, where)], where)
    prompt, completion = (_as_text(cells.get(name, ""), where) for name in layout.required)
    needs_space = prompt[-1:].strip() and completion[:1].strip()
    return f"{prompt} {completion}" if needs_space else prompt + completion


def _read_pair(cells: Mapping[str, object], layout: Layout, where: str) -> Content:
    texts = [_as_text(value, where) for value in cells.values()]
    return Pair(*texts) if len(texts) == 2 else texts[0]


def _read_tokens(cells: Mapping[str, object], layout: Layout, where: str) -> Content:
    arrays = {name: _parse_nested(value, name, where) for name, value in cells.items()}
    for name, value in arrays.items():
        if isinstance(value, str):
            raise ValueError(f"{where} has {value!r:.60} in {name!r}. That column must hold a list, such as [1, 2, 3].")
    return ModelInputs(arrays) if "attention_mask" in arrays else TokenIds(arrays["input_ids"])


_READERS = {
    "single": _read_single,
    "instruction": _read_instruction,
    "completion": _read_completion,
    "pair": _read_pair,
    "tokens": _read_tokens,
}


def _make_chat(turns: list[Turn], where: str) -> Chat:
    for turn in turns:
        _as_text(turn["content"], where)
    return Chat(turns)


def _parse_nested(value: object, column: str, where: str) -> object:
    """Parses a chat or a list of ids that a CSV file holds as JSON. Any other value is returned as it is."""
    if not isinstance(value, str) or not _JSON_LIST.match(value):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{where} has {value!r:.60} in {column!r}, which is not JSON. Save such data as .jsonl or .parquet."
        ) from error


def _as_text(value: object, where: str) -> str:
    """Returns a cell as text that a tokenizer takes."""
    if not isinstance(value, str | int | float):
        raise ValueError(f"{where} has {value!r:.60} where text is expected.")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{where} holds half of a surrogate pair, {text[error.start]!a}, which is not a character. "
            "The text was probably cut within an emoji. Remove it."
        ) from error
    return text


def _plain(value: object) -> object:
    """Turns an array of Python objects, which is how pandas holds a chat, into a list."""
    return list(value) if getattr(value, "dtype", None) == "O" else value  # type: ignore[call-overload]
