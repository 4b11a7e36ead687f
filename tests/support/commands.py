"""Runs `hf-quant` in this process, on tiny models that have a tokenizer and a card."""

import json
import shutil

from click.testing import CliRunner
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from hf_quant_plugin.cli.app import app

CARD = "---\nlicense: mit\nlanguage: [en]\npipeline_tag: text-generation\n---\nThe original.\n"
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }};{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def publishable(folder, into):
    """A copy of a tiny model, with a token for each of the first 123 characters."""
    shutil.copytree(folder, into, dirs_exist_ok=True)
    tokens = Tokenizer(models.BPE({chr(i): i for i in range(123)}, []))
    tokens.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokens, eos_token="\2", chat_template=_TEMPLATE).save_pretrained(into)
    (into / "README.md").write_text(CARD)
    (into / "LICENSE").write_text("The terms.")
    return into


def run(*arguments, status=0, **options):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result


def as_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def refusal(*arguments, status=1):
    """The message, once it is known to be all that the user sees of the error."""
    message = run(*arguments, status=status).stderr
    assert "Traceback" not in message and "--traceback" not in message, message
    return " ".join(message.split())


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
