"""`hf-quant chat`."""

import sys
from collections.abc import Iterator
from typing import Any

import click
import torch
from transformers import DynamicCache, TextStreamer

from .console import say
from .source import Loader, Source


def chat(model: str, system: str | None, max_new_tokens: int, temperature: float | None, **loading: Any) -> None:
    source = Source(model, Loader(**loading))
    source.require_language_model("chat")
    tokenizer, speaker = source.tokenizer(), source.load()
    options: dict[str, Any] = {"return_dict_in_generate": True, "pad_token_id": tokenizer.eos_token_id}
    if temperature is not None:
        options |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    if not tokenizer.chat_template:
        say("This model has no chat template, so it continues each line as plain text.")
    opening = [{"role": "system", "content": system}] if system else []
    turns: list[dict[str, str]] = []
    cache: dict[str, DynamicCache] = {}  # under the name that this release gives it
    cached_ids: list[int] = []

    def prompt() -> list[int]:
        if not tokenizer.chat_template:
            return tokenizer("\n".join(turn["content"] for turn in (*opening, turns[-1])))["input_ids"]
        return tokenizer.apply_chat_template(opening + turns, add_generation_prompt=True, return_dict=True)["input_ids"]

    for line in _lines():
        turns.append({"role": "user", "content": line})
        while len(ids := prompt()) + max_new_tokens > source.context and len(turns) > 1:
            del turns[:2]
            say("The oldest turn is dropped, to stay within the model's context.")
        if len(ids) >= source.context:
            say(f"That is {len(ids):,} tokens, and the model's context is {source.context:,}. Write less.")
            turns.pop()
            continue
        # A template may rewrite earlier turns. Where it has not, they need not be read again.
        carries_on = len(ids) > len(cached_ids) and ids[: len(cached_ids)] == cached_ids
        inputs = torch.tensor([ids], device=speaker.device)
        output = speaker.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=min(max_new_tokens, source.context - len(ids)),
            streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
            **(cache if carries_on else {}),
            **options,
        )
        sequence = output.sequences[0].tolist()
        cache = {name: value for name, value in output.items() if isinstance(value, DynamicCache)}
        cached_ids = sequence[:-1]
        answer = tokenizer.decode(sequence[len(ids) :], skip_special_tokens=True)
        turns.append({"role": "assistant", "content": answer})


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            click.echo("> ", err=True, nl=False)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()
