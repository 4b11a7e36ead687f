"""Reads chats, in OpenAI's form or ShareGPT's, into the form that chat templates take."""

from collections.abc import Iterable, Mapping
from typing import TypeGuard

from ..log import warn_once

Turn = dict[str, object]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}


def is_turn(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    is_openai = "role" in value and ("content" in value or "tool_calls" in value)
    return is_openai or ("from" in value and "value" in value)


def is_chat(value: object) -> TypeGuard[list[Turn]]:
    return isinstance(value, list | tuple) and bool(value) and all(map(is_turn, value))


def read_turns(chat: Iterable[Turn], where: str) -> list[Turn]:
    """Returns each turn with a `role`, and with its `content` as one string."""
    turns = []
    for turn in chat:
        if "role" not in turn:
            speaker = str(turn["from"]).strip().lower()
            turn = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": turn["value"]}
        turns.append(
            {**turn, "role": _read_role(turn["role"]), "content": _content_as_text(turn.get("content"), where)}
        )
    return turns


def _read_role(role: object) -> object:
    """A template may leave out a turn whose role it does not know, with no error."""
    if (name := str(role).strip().lower()) in _ROLES:
        return name
    warn_once(f"a chat has the unusual role {role!r:.40}, which goes to the chat template as it is.")
    return role


def _content_as_text(content: object, where: str) -> str:
    """A template for plain text would print a list of parts with its brackets, and an empty content as "None"."""
    if content is None:
        return ""
    if isinstance(content, str | int | float):
        return str(content)
    if not isinstance(content, list | tuple) or not all(isinstance(part, str | Mapping) for part in content):
        raise ValueError(f"{where} has a turn whose content is {content!r:.60}. It must be text, or a list of parts.")
    parts = [part if isinstance(part, str) else part.get("text") for part in content]
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) < len(parts):
        warn_once("only the text of a chat is read. To include its images or sound, pass a processor's outputs.")
    return "".join(texts)
