"""What a command says: its result on stdout, and all else on stderr."""

import re
import traceback
from dataclasses import dataclass
from typing import Any

import click

_MISTAKES = (ValueError, OSError, ImportError)  # their messages are written for the user
_AS_FLAGS = {r"(the argument )?`?trust_remote_code=True`?": "--trust-remote-code", r"tokenizer=,": "--tokenizer,"}


@dataclass(frozen=True)
class Result:
    data: Any  # for --json
    text: str
    failed: bool = False


def say(message: str) -> None:
    click.echo(message, err=True)


def explain(error: Exception) -> str:
    if click.get_current_context().find_root().params["traceback"]:
        traceback.print_exception(error)
    message = str(error).strip()
    for keyword, flag in _AS_FLAGS.items():
        message = re.sub(keyword, flag, message)
    if isinstance(error, _MISTAKES):
        return message
    return f"{type(error).__name__}: {message} (hf-quant --traceback shows where)"
