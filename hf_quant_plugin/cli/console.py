"""What a command prints: its result on stdout, and everything else on stderr."""

import re
import traceback
from dataclasses import dataclass

import click

# The messages of these errors are written for the user. Any other error is likely to be a bug.
_USER_ERRORS = (ValueError, OSError, ImportError)
# A message from Python may name a keyword argument where the user needs a flag.
_KEYWORDS_AS_FLAGS = {
    r"(the argument )?`?trust_remote_code=True`?": "--trust-remote-code",
    r"tokenizer=,": "--tokenizer,",
}


@dataclass(frozen=True)
class Output:
    """What a command prints when it ends."""

    data: object  # printed with --json
    text: str  # printed otherwise
    failed: bool = False


def say(message: str) -> None:
    """Prints progress or a warning."""
    click.echo(message, err=True)


def explain(error: Exception) -> str:
    """Returns the message to show for an error. With `--traceback`, it also prints where the error came from."""
    if click.get_current_context().find_root().params["traceback"]:
        traceback.print_exception(error)
    message = str(error).strip()
    for keyword, flag in _KEYWORDS_AS_FLAGS.items():
        message = re.sub(keyword, flag, message)
    if isinstance(error, _USER_ERRORS):
        return message
    return f"{type(error).__name__}: {message} (hf-quant --traceback shows where)"
