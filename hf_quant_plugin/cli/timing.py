"""`hf-quant bench`: tokens a second through stock `generate()`, greedy, at batch 1."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..reports.formatting import align_columns
from ..reports.reporting import report
from ..structure.vocabulary import vocabulary_size
from . import latency
from .console import Output, say
from .flags import LoadFlags
from .gguf_source import open_source

_DECODE_PROMPT_TOKENS = 4


@dataclass
class _Speed:
    """One model's best rates so far, in tokens a second."""

    model: str
    bytes: int
    device: str
    threads: int
    prefill: float = 0.0
    decode: float = 0.0


@dataclass
class _Stopwatch:
    """A streamer that notes when it is handed the prompt, and when each new token has reached the CPU."""

    times: list[float] = field(default_factory=list)

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def bench(models: Sequence[str], prompt_tokens: int, new_tokens: int, repeats: int, loading: LoadFlags) -> Output:
    sources = [open_source(name, loading) for name in models]
    if not any(source.is_language_model for source in sources):
        return latency.bench(models, sources, prompt_tokens, new_tokens, repeats)
    for source in sources:
        source.require_language_model("bench beside a language model")
        if max(prompt_tokens, _DECODE_PROMPT_TOKENS + new_tokens) >= source.context_length:
            raise ValueError(
                f"{source.name} has a context of {source.context_length:,} tokens. "
                "Lower --prompt-tokens or --new-tokens."
            )
    loaded = [source.load() for source in sources]
    speeds = [
        _Speed(name, report(model).bytes, str(model.device), torch.get_num_threads())
        for name, model in zip(models, loaded, strict=True)
    ]
    for model in loaded:
        _time_generation(model, _DECODE_PROMPT_TOKENS, 2)  # the first call checks kernels and fuses layers
    for repeat in range(repeats):  # the models take turns, so that a busy moment slows them all alike
        say(f"Run {repeat + 1} of {repeats}")
        for model, speed in zip(loaded, speeds, strict=True):
            start, first_token = _time_generation(model, prompt_tokens, 1)
            speed.prefill = max(speed.prefill, prompt_tokens / (first_token - start))
            _, first_token, *later_tokens = _time_generation(model, _DECODE_PROMPT_TOKENS, new_tokens + 1)
            speed.decode = max(speed.decode, new_tokens / (later_tokens[-1] - first_token))
    return Output([asdict(speed) for speed in speeds], _format_table(speeds, repeats))


def _time_generation(model: PreTrainedModel, prompt_tokens: int, new_tokens: int) -> list[float]:
    """Returns the time at the start, followed by the time of each new token."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary_size(model), (1, prompt_tokens), generator=generator).to(model.device)
    stopwatch = _Stopwatch()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        streamer=stopwatch,
        max_new_tokens=new_tokens,
        min_new_tokens=new_tokens,
        do_sample=False,
        num_beams=1,
        pad_token_id=0,
    )
    return stopwatch.times


def _format_table(speeds: Sequence[_Speed], repeats: int) -> str:
    first = speeds[0]
    rows = [("model", "MB", "prefill", "decode", "x first")]
    for speed in speeds:
        rates = f"{speed.prefill:.1f}", f"{speed.decode:.1f}", f"{speed.decode / first.decode:.2f}"
        rows.append((speed.model, f"{speed.bytes / 1e6:,.1f}", *rates))
    return f"{align_columns(rows)}\nTokens a second; the best of {repeats}, on {first.device}, {first.threads} threads"
