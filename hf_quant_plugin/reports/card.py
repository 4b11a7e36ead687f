"""The model card that `hf-quant` writes."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import ModelCard, ModelCardData
from yaml import YAMLError

from ..integration.instructions import SENTENCES, TAG, loading_instructions
from .formatting import format_megabytes
from .record import MeasuredAgreement, Record

NAME = "README.md"
_INHERITED_KEYS = ("license", "license_name", "license_link", "language", "pipeline_tag")
_FIGURES = {
    "cosine": "Cosine to the original's embeddings",
    "label agreement": "Same most likely label or token",
    "KL": "KL from the original, in nats for each label or token",
    "correlation": "Correlation with the original's scores",
}
# Markup characters, an underscore at the edge of a word, and the colon that would start a link.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")


def write(folder: Path, record: Record, source_card: Path, name: str) -> None:
    """Writes the card of a result. `source_card` gives the licence, and the card's code loads the model as `name`."""
    model = str(record.request["model"])
    if record.base_model:
        origin = f"[{_escape(record.base_model)}](https://huggingface.co/{quote(record.base_model)})"
    else:
        origin = _escape(model)
    settings = [(_escape(key), _escape(value)) for key, value in record.settings.items()]
    sections = (
        f"# {_escape(model.rpartition('/')[2])}, quantized",
        f"Made from {origin}, whose licence and limits apply to it too.",
        loading_instructions(record.loader, name, None),
        "## Size and accuracy\n" + _format_figures(record),
        "## Settings\n" + _format_table(("Option", "Value"), settings),
    )
    header = _format_header(record, source_card)
    ModelCard(f"---\n{header}\n---\n" + "\n\n".join(sections) + "\n").save(folder / NAME)


def read_metadata(path: Path) -> dict[str, object]:
    """Returns the YAML header of a card. It is empty if there is no card, or no header."""
    try:
        text = path.read_text(encoding="utf-8-sig") if path.is_file() else ""
        return ModelCard(text, ignore_metadata_errors=True).data.to_dict() if text.lstrip().startswith("---") else {}
    except (ValueError, YAMLError) as error:
        raise ValueError(f"{path} cannot be read as a model card, so its licence is unknown ({error}).") from error


def read_base_model(path: Path) -> str | None:
    """Returns the base model that a card names, if it names exactly one repository."""
    named = read_metadata(path).get("base_model")
    if isinstance(named, list) and len(named) == 1:
        named = named[0]
    return named if isinstance(named, str) and is_repository_name(named) else None


def is_repository_name(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII))


def _format_header(record: Record, source_card: Path) -> str:
    inherited = read_metadata(source_card)
    header = ModelCardData()
    for key in _INHERITED_KEYS:
        header[key] = inherited.get(key) or None
    format = record.loader["format"]
    if record.base_model:
        header["base_model"] = record.base_model
        if format != "dense":
            header["base_model_relation"] = "quantized"
    header["library_name"] = {"onnx": None, "gguf": "gguf", "mlx": "mlx"}.get(str(format), "transformers")
    if record.loader.get("library") == SENTENCES:
        header["library_name"] = "sentence-transformers"
    header["tags"] = [TAG] if format in ("native", "dense") else [TAG, format]
    return header.to_yaml()


def _format_figures(record: Record) -> str:
    original_size = format_megabytes(record.original_bytes) if record.original_bytes else ""
    rows = [("Size of the weights", original_size, format_megabytes(record.bytes))]
    if record.bits_per_weight:
        rows.append(("Bits for each quantized weight, scales included", "", f"{record.bits_per_weight:.2f}"))
    footnote = ""
    if isinstance(measured := record.evaluation, MeasuredAgreement):
        rows += [(_FIGURES[name], "", value) for name, value in measured.list_figures()]
        footnote = f"\n\nMeasured on {measured.sample_count} of {_escape(measured.text)}, on `{TAG}`'s kernels."
    elif measured:
        rows += [
            ("Perplexity", f"{measured.reference_perplexity:.2f}", f"{measured.perplexity:.2f}"),
            ("KL from the original, in nats for each token", "", f"{measured.kl:.4f}"),
            ("Same most likely token", "", f"{measured.top1_agreement:.1%}"),
        ]
        footnote = f"\n\nMeasured on {measured.tokens:,} tokens of {_escape(measured.text)}, on `{TAG}`'s kernels."
    return _format_table(("", "Original", "This model"), rows) + footnote


def _format_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _escape(value: object) -> str:
    """Puts a value on one line, with nothing left in it that Markdown or HTML would act on."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
