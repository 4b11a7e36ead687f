"""Writes an Ollama `Modelfile`. Ollama's chat templates are in Go, so one is worked out from the model's own."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from ...log import warn_once

NAME = "Modelfile"
_MARK = "hfquantmessage"  # stands for the text of a message, and survives any trimming or escaping
_IS_LAST = "(eq (len (slice $.Messages $i)) 1)"


def make_modelfile(file_name: str, metadata: Mapping[str, Any]) -> str:
    lines = [f"FROM ./{file_name}"]
    if template := _derive_template(metadata):
        lines.append(f'TEMPLATE """{template}"""')
        stops = dict.fromkeys(_token(metadata, role) for role in ("eos", "eot", "eom"))
        lines += [
            f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r'[^\s"\\]+', stop) and stop.isprintable()
        ]
    return "\n".join(lines) + "\n"


def _token(metadata: Mapping[str, Any], role: str) -> str:
    number, tokens = metadata.get(f"tokenizer.ggml.{role}_token_id"), metadata.get("tokenizer.ggml.tokens", ())
    return str(tokens[number]) if isinstance(number, int) and 0 <= number < len(tokens) else ""


def _text_around(metadata: Mapping[str, Any], roles: Sequence[str]) -> list[str] | None:
    """Returns what the model's template puts before, between and after messages, or None if it cannot take them."""
    messages = [{"role": role, "content": f"{_MARK}{number}"} for number, role in enumerate(roles)]
    tokens = {f"{role}_token": _token(metadata, role) for role in ("bos", "eos")}
    try:
        [text], _ = render_jinja_template(
            [messages], chat_template=metadata["tokenizer.chat_template"], add_generation_prompt=True, **tokens
        )
    except Exception:  # a template may raise anything, as many do for a system message
        return None
    if metadata.get("tokenizer.ggml.add_bos_token"):  # the runtime adds it
        text = text.removeprefix(tokens["bos_token"])
    if re.findall(rf"{_MARK}\d", text) != [message["content"] for message in messages]:
        return None
    return re.split(rf"{_MARK}\d", text)


def _derive_template(metadata: Mapping[str, Any]) -> str | None:
    if "tokenizer.chat_template" not in metadata:
        return None
    if (around := _text_around(metadata, ("user", "assistant", "user"))) is None:
        warn_once("the chat template could not be turned into Ollama's form. Add a TEMPLATE to the Modelfile.")
        return None
    start, after_user, after_assistant, end = map(_literal, around)
    # Where the model has no system message, its text goes before the first of the user's.
    with_system = _text_around(metadata, ("system", "user")) or [around[0], "\n\n"]
    before_system, after_system = map(_literal, with_system[:2])
    return "".join(
        [
            *("{{ if .System }}", before_system, "{{ .System }}", after_system, "{{ else }}", start, "{{ end }}"),
            "{{ range $i, $_ := .Messages }}",
            *(
                '{{ if eq .Role "user" }}{{ .Content }}{{ if ',
                _IS_LAST,
                " }}",
                end,
                "{{ else }}",
                after_user,
                "{{ end }}",
            ),
            *(
                '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not ',
                _IS_LAST,
                " }}",
                after_assistant,
                "{{ end }}",
            ),
            "{{ end }}{{ end }}",
        ]
    )


def _literal(text: str) -> str:
    """Returns a Go string constant, so that no text can act as a template or end the Modelfile's quotes."""
    escaped = "".join(
        character if character.isprintable() and character not in '"\\' else _escape(character) for character in text
    )
    return f'{{{{ "{escaped}" }}}}' if text else ""


def _escape(character: str) -> str:
    return "\\n" if character == "\n" else f"\\U{ord(character):08x}"
