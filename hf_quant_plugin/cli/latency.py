"""`hf-quant bench` for encoders, speech and vision: the time for one input."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from ..data.media import MediaEncoder, suffixes_for
from ..reports.agreement import length_options, on_device
from ..reports.formatting import align_columns
from ..reports.reporting import report
from ..structure.vocabulary import vocabulary_size
from .console import Output, say
from .source import Source


def _make_call(source: Source, model: PreTrainedModel, tokens: int, new_tokens: int) -> Callable[[], object]:
    """The input is a text, an image, or 30 seconds of sound. A model that generates writes `new_tokens` for it."""
    if suffixes_for(model):
        inputs = MediaEncoder(model, source.load_processor()).make_up()
    elif tokens > source.context_length:
        raise ValueError(f"{source.name} has a context of {source.context_length:,} tokens. Lower --prompt-tokens.")
    else:
        seeded = torch.Generator().manual_seed(0)
        inputs = {"input_ids": torch.randint(vocabulary_size(model), (1, tokens), generator=seeded)}
    inputs = on_device(inputs, model)
    if not model.can_generate():
        return partial(model, **inputs)
    return partial(model.generate, **inputs, **length_options(model, new_tokens, is_exact=True))


def _time(call: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    call()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return 1000 * (time.perf_counter() - start)


@torch.no_grad()
def bench(names: Sequence[str], sources: Sequence[Source], tokens: int, new_tokens: int, repeats: int) -> Output:
    models = [source.load() for source in sources]
    calls = [_make_call(source, model, tokens, new_tokens) for source, model in zip(sources, models, strict=True)]
    threads = torch.get_num_threads()
    results: list[dict[str, Any]] = [
        {"model": name, "bytes": report(model).bytes, "device": str(model.device), "threads": threads}
        for name, model in zip(names, models, strict=True)
    ]
    for call in calls:
        call()  # the first call checks kernels and fuses layers
    for repeat in range(repeats):  # the models take turns, so that a busy moment slows them all alike
        say(f"Run {repeat + 1} of {repeats}")
        for call, model, result in zip(calls, models, results, strict=True):
            result["milliseconds"] = min(result.get("milliseconds", math.inf), _time(call, model.device))
    rows = [("model", "MB", "ms", "x first")]
    for result in results:
        ms, first = result["milliseconds"], results[0]["milliseconds"]
        rows.append((result["model"], f"{result['bytes'] / 1e6:,.1f}", f"{ms:,.1f}", f"{first / ms:.2f}"))
    note = f"For one input; the best of {repeats}, on {models[0].device}, {threads} threads"
    return Output(results, f"{align_columns(rows)}\n{note}")
