"""`hf-quant eval`."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..reports.evaluation import error_by_block, evaluate, token_ids
from ..reports.layer_table import aligned
from ..reports.reporting import report
from . import data, plots, record
from .console import Result, say
from .source import Loader, Source


def measure(model: Any, reference: Any, ids: Tensor, label: str, **options: int) -> dict[str, Any]:
    found = evaluate(model, reference, ids, **options)
    if not math.isfinite(found.kl):
        raise ValueError("The model's or the reference's predictions are not finite. Try --dtype float32.")
    return {**asdict(found), "text": label}


def compare(
    models: Sequence[str],
    reference: str | None,
    text: str | None,
    windows: int,
    window_length: int,
    plot: Path | None,
    overwrite: bool,
    **loading: Any,
) -> Result:
    plots.check(plot, overwrite)
    loader, sample = Loader(**loading), data.text(text)
    sources = [Source(name, loader) for name in models]
    name, commit = (reference, None) if reference else _original(sources)
    original = Source(name, replace(loader, revision=commit))
    for source in (original, *sources):
        source.require_language_model("eval")
    ids = token_ids(sample.value, original.tokenizer(), original.skeleton)
    dense, results, reports = original.load(), [], []
    for name, source in zip(models, sources, strict=True):
        say(f"Measuring {name}")
        model = source.load()
        reports.append(found := report(model))
        measured = measure(model, dense, ids, sample.label, windows=windows, window_length=window_length)
        results.append({"model": name, "bytes": found.bytes, "bits_per_weight": found.bits_per_weight, **measured})
        if plot:
            results[-1]["error_by_block"] = error_by_block(model, dense, ids[: min(window_length, original.context)])
        del model

    first = results[0]
    caption = f"Against {original.label}, on {first['tokens']:,} tokens of {sample.label}"
    if plot:
        plots.comparison(results, reports, caption, plot)
    rows = [
        ("model", "MB", "bits", "KL", "perplexity", "top-1"),
        ("reference", f"{report(dense).bytes / 1e6:,.1f}", "", "", f"{first['reference_perplexity']:.2f}", ""),
    ]
    for each in results:
        bits = f"{each['bits_per_weight']:.2f}" if each["bits_per_weight"] else ""
        figures = f"{each['kl']:.4f}", f"{each['perplexity']:.2f}", f"{each['top1_agreement']:.1%}"
        rows.append((each["model"], f"{each['bytes'] / 1e6:,.1f}", bits, *figures))
    return Result(results, f"{aligned(rows)}\n{caption}")


def _original(sources: Sequence[Source]) -> tuple[str, str | None]:
    records = [record.read(source.folder) or {} for source in sources]
    (name, commit), *others = {(each.get("base_model"), each.get("base_revision")) for each in records}
    if others or not name:
        raise ValueError("Pass --reference: nothing here names one model on the Hub as the original.")
    return name, commit
