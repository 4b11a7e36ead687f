"""`hf-quant bench`: tokens a second through stock `generate()`, greedy, at batch 1."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from ..reports.layer_table import aligned
from ..reports.reporting import report
from .console import Result, say
from .source import Loader, Source

_SHORT_PROMPT = 4


class _Clock(list[float]):
    """A streamer. It is handed the prompt, and then each token once that has reached the CPU."""

    def put(self, _: Any) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def _times(model: Any, prompt: int, new: int) -> _Clock:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(vocabulary, (1, prompt), generator=torch.Generator().manual_seed(0)).to(model.device)
    clock = _Clock()
    options = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
    model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
    return clock


def bench(models: Sequence[str], prompt_tokens: int, new_tokens: int, repeats: int, **loading: Any) -> Result:
    sources = [Source(name, Loader(**loading)) for name in models]
    for source in sources:
        source.require_language_model("bench")
        if max(prompt_tokens, _SHORT_PROMPT + new_tokens) >= source.context:
            raise ValueError(
                f"{source.name} has a context of {source.context:,} tokens. Lower --prompt-tokens or --new-tokens."
            )
    loaded = [source.load() for source in sources]
    results: list[dict[str, Any]] = [
        {"model": name, "bytes": report(model).bytes, "device": str(model.device), "threads": torch.get_num_threads()}
        for name, model in zip(models, loaded, strict=True)
    ]
    for model in loaded:
        _times(model, _SHORT_PROMPT, 2)  # the first call checks kernels and fuses layers
    for repeat in range(repeats):  # in turn, so that a busy moment hits them all alike
        say(f"Run {repeat + 1} of {repeats}")
        for model, result in zip(loaded, results, strict=True):
            prefill, decode = _times(model, prompt_tokens, 1), _times(model, _SHORT_PROMPT, new_tokens + 1)
            rates = {
                "prefill": prompt_tokens / (prefill[1] - prefill[0]),
                "decode": new_tokens / (decode[-1] - decode[1]),
            }
            result |= {name: max(rate, result.get(name, 0.0)) for name, rate in rates.items()}

    rows = [("model", "MB", "prefill", "decode", "x first")]
    for each in results:
        speeds = f"{each['prefill']:.1f}", f"{each['decode']:.1f}", f"{each['decode'] / results[0]['decode']:.2f}"
        rows.append((each["model"], f"{each['bytes'] / 1e6:,.1f}", *speeds))
    where = f"{results[0]['device']}, {results[0]['threads']} threads"
    return Result(results, f"{aligned(rows)}\nTokens a second; the best of {repeats}, on {where}")
