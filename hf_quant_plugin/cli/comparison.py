"""`hf-quant eval`: measures models against a reference."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from ..reports.evaluation import error_by_block
from ..reports.formatting import align_columns
from ..reports.record import read_record
from ..reports.reporting import report
from . import data, plots
from .console import Output, say
from .flags import LoadFlags, PlotFlags
from .gguf_source import open_source
from .measuring import Samples, prepare
from .plots import ComparedModel
from .source import Source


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
    sample = None if text is None else data.text(text)
    sources = [open_source(name, loading) for name in models]
    reference_name, commit = (reference, None) if reference else _find_original(sources)
    original = open_source(reference_name, replace(loading, revision=commit))
    if original.is_language_model:
        for source in sources:
            source.require_language_model("eval against a language model")
    prepared = prepare(original, original, sample, windows, window_length)
    if isinstance(prepared, Samples):
        if picture.plot:
            raise ValueError("--plot draws a language model's KL on text. Leave it out.")
        return _compare_samples(models, sources, original, prepared)
    first_window = prepared.ids[: min(window_length, original.context_length)]

    reference_model = original.load()
    results = []
    for name, source in zip(models, sources, strict=True):
        say(f"Measuring {name}")
        model = source.load()
        layers = report(model)
        measured = prepared.measure(model, reference_model)
        errors = error_by_block(model, reference_model, first_window) if picture.plot else None
        results.append(ComparedModel(name, layers, measured, errors))
        del model

    caption = f"Against {original.label}, on {results[0].measured.tokens:,} tokens of {prepared.label}"
    if picture.plot:
        plots.draw_comparison(results, caption, picture.plot)
    table = _format_table(results, report(reference_model).bytes)
    return Output([_format_json(result) for result in results], f"{table}\n{caption}")


def _compare_samples(names: Sequence[str], sources: Sequence[Source], original: Source, samples: Samples) -> Output:
    reference = original.load()
    results, rows = [], []
    for name, source in zip(names, sources, strict=True):
        say(f"Measuring {name}")
        model = source.load()
        layers, measured = report(model), samples.measure(model, reference)
        del model
        bits, figures = layers.bits_per_weight, dict(measured.list_figures())
        results.append({"model": name, "bytes": layers.bytes, "bits_per_weight": bits, **asdict(measured)})
        rows.append((name, f"{layers.bytes / 1e6:,.1f}", f"{bits:.2f}" if bits else "", *figures.values()))
    table = align_columns([("model", "MB", "bits", *figures), *rows])
    return Output(results, f"{table}\nAgainst {original.label}, on {measured.sample_count} of {samples.label}")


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
