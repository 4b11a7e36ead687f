"""`hf-quant chat`: a conversation with a model, on stdin and stdout."""

import sys
from collections.abc import Iterator

import click
import torch
from transformers import DynamicCache, TextStreamer

from .console import say
from .flags import LoadFlags
from .gguf_source import open_source
from .source import Source


def chat(model: str, system: str | None, max_new_tokens: int, temperature: float | None, loading: LoadFlags) -> None:
    source = open_source(model, loading)
    source.require_language_model("chat")
    conversation = _Conversation(source, system, max_new_tokens, temperature)
    if not conversation.tokenizer.chat_template:
        say("This model has no chat template, so it continues each line as plain text.")
    for line in _read_lines():
        conversation.answer(line)


class _Conversation:
    """The turns so far, and the model's cache of them."""

    def __init__(self, source: Source, system: str | None, max_new_tokens: int, temperature: float | None) -> None:
        self.tokenizer = source.load_tokenizer()
        self.model = source.load()
        self.context_length = source.context_length
        self.max_new_tokens = max_new_tokens
        self.sampling: dict[str, object] = {}
        if temperature is not None:
            self.sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        self.system_turns = [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, str]] = []
        self.cache: dict[str, DynamicCache] = {}  # under the keyword that this release of transformers gives it
        self.cached_ids: list[int] = []

    def answer(self, line: str) -> None:
        """Adds the user's turn, and streams the model's to stdout."""
        self.turns.append({"role": "user", "content": line})
        while len(ids := self._encode_prompt()) + self.max_new_tokens > self.context_length and len(self.turns) > 1:
            del self.turns[:2]
            say("The oldest turn is dropped, to stay within the model's context.")
        if len(ids) >= self.context_length:
            say(f"That is {len(ids):,} tokens, and the model's context is {self.context_length:,}. Write less.")
            self.turns.pop()
            return
        answer = self.tokenizer.decode(self._generate(ids), skip_special_tokens=True)
        self.turns.append({"role": "assistant", "content": answer})

    def _encode_prompt(self) -> list[int]:
        if not self.tokenizer.chat_template:
            text = "\n".join(turn["content"] for turn in (*self.system_turns, self.turns[-1]))
            return self.tokenizer(text)["input_ids"]
        turns = self.system_turns + self.turns
        return self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]

    def _generate(self, ids: list[int]) -> list[int]:
        """Returns the new tokens."""
        # A template may rewrite earlier turns. The cache is valid only if it has not.
        extends_cache = len(ids) > len(self.cached_ids) and ids[: len(self.cached_ids)] == self.cached_ids
        inputs = torch.tensor([ids], device=self.model.device)
        output = self.model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=min(self.max_new_tokens, self.context_length - len(ids)),
            pad_token_id=self.tokenizer.eos_token_id,
            streamer=TextStreamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True),
            return_dict_in_generate=True,
            **(self.cache if extends_cache else {}),
            **self.sampling,
        )
        sequence = output.sequences[0].tolist()
        self.cache = {name: value for name, value in output.items() if isinstance(value, DynamicCache)}
        self.cached_ids = sequence[:-1]  # the model has not read its last token
        return sequence[len(ids) :]


def _read_lines() -> Iterator[str]:
    """Yields each line of stdin that is not blank, with a prompt if a person is typing."""
    while True:
        if sys.stdin.isatty():
            click.echo("> ", err=True, nl=False)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.strip()
