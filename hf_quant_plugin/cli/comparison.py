"""`hf-quant eval`: measures models against a reference."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace

from torch import Tensor
from transformers import PreTrainedModel

from ..reports.evaluation import error_by_block, evaluate, token_ids
from ..reports.formatting import align_columns
from ..reports.record import Measurement, read_record
from ..reports.reporting import report
from . import data, plots
from .console import Output, say
from .flags import LoadFlags, PlotFlags
from .gguf_source import open_source
from .plots import ComparedModel
from .source import Source


def measure(
    model: PreTrainedModel, reference: PreTrainedModel, ids: Tensor, label: str, windows: int, window_length: int
) -> Measurement:
    """Runs `evaluate` on the tokens `ids`, which come from the text called `label`."""
    figures = evaluate(model, reference, ids, windows=windows, window_length=window_length)
    if not math.isfinite(figures.kl):
        raise ValueError("The model's or the reference's predictions are not finite. Try --dtype float32.")
    return Measurement(**asdict(figures), text=label)


def compare(
    models: Sequence[str],
    reference: str | None,
    text: str | None,
    windows: int,
    window_length: int,
    loading: LoadFlags,
    picture: PlotFlags,
) -> Output:
    plots.check_flags(picture)
    sample = data.text(text)
    sources = [open_source(name, loading) for name in models]
    reference_name, commit = (reference, None) if reference else _find_original(sources)
    original = open_source(reference_name, replace(loading, revision=commit))
    for source in (original, *sources):
        source.require_language_model("eval")
    ids = token_ids(sample.value, original.load_tokenizer(), original.skeleton)
    first_window = ids[: min(window_length, original.context_length)]

    reference_model = original.load()
    results = []
    for name, source in zip(models, sources, strict=True):
        say(f"Measuring {name}")
        model = source.load()
        layers = report(model)
        measured = measure(model, reference_model, ids, sample.label, windows, window_length)
        errors = error_by_block(model, reference_model, first_window) if picture.plot else None
        results.append(ComparedModel(name, layers, measured, errors))
        del model

    caption = f"Against {original.label}, on {results[0].measured.tokens:,} tokens of {sample.label}"
    if picture.plot:
        plots.draw_comparison(results, caption, picture.plot)
    table = _format_table(results, report(reference_model).bytes)
    return Output([_format_json(result) for result in results], f"{table}\n{caption}")


def _find_original(sources: Sequence[Source]) -> tuple[str, str | None]:
    """Returns the name and commit of the model on the Hub that all of these were made from."""
    records = [read_record(source.folder) for source in sources]
    originals = {(record.base_model, record.base_revision) if record else (None, None) for record in records}
    (name, commit), *others = originals
    if others or not name:
        raise ValueError("Pass --reference: nothing here names one model on the Hub as the original.")
    return name, commit


def _format_json(result: ComparedModel) -> dict[str, object]:
    facts = {"model": result.name, "bytes": result.report.bytes, "bits_per_weight": result.report.bits_per_weight}
    errors = {} if result.error_by_block is None else {"error_by_block": result.error_by_block}
    return {**facts, **asdict(result.measured), **errors}


def _format_table(results: Sequence[ComparedModel], reference_bytes: int) -> str:
    rows = [
        ("model", "MB", "bits", "KL", "perplexity", "top-1"),
        ("reference", f"{reference_bytes / 1e6:,.1f}", "", "", f"{results[0].measured.reference_perplexity:.2f}", ""),
    ]
    for result in results:
        bits, measured = result.report.bits_per_weight, result.measured
        sizes = f"{result.report.bytes / 1e6:,.1f}", f"{bits:.2f}" if bits else ""
        figures = f"{measured.kl:.4f}", f"{measured.perplexity:.2f}", f"{measured.top1_agreement:.1%}"
        rows.append((result.name, *sizes, *figures))
    return align_columns(rows)
