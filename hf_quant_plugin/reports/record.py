"""`hf_quant.json`: what a result of `hf-quant` was made from, and what was measured. It imports no torch."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from ..formats.foreign import read_settings

NAME = "hf_quant.json"
_VERSION = 1


@dataclass(frozen=True)
class Measurement:
    """The figures of `evaluate`, and the name of the text that they were measured on."""

    kl: float
    perplexity: float
    reference_perplexity: float
    top1_agreement: float
    tokens: int
    text: str

    def __str__(self) -> str:
        return (
            f"KL {self.kl:.4f}; perplexity {self.reference_perplexity:.2f} -> {self.perplexity:.2f}, "
            f"on {self.tokens:,} tokens of {self.text}"
        )


@dataclass(frozen=True)
class Record:
    """The fields of the file, in its order."""

    request: Mapping[str, object]  # the model, data and options that were asked for
    loader: Mapping[str, object]  # what the card's loading instructions need to know
    bytes: int  # of the weights files
    bits_per_weight: float | None
    base_model: str | None  # the original's name on the Hub
    base_revision: str | None
    original_bytes: int | None
    settings: Mapping[str, object]  # as the card shows them
    evaluation: Measurement | None
    files: list[str]  # all but the card and this file, as relative paths


def write_record(folder: Path, record: Record) -> None:
    (folder / NAME).write_text(json.dumps({"version": _VERSION, **asdict(record)}, indent=2) + "\n", encoding="utf-8")


def read_record(folder: Path) -> Record | None:
    """Returns the record in a folder, or None if it has none."""
    path = folder / NAME
    stored = read_settings(path)
    if stored is None:
        return None
    values = dict(stored)
    if values.pop("version", None) != _VERSION:
        raise ValueError(f"{path} is not version {_VERSION}, which this release reads. Upgrade hf_quant_plugin.")
    evaluation = values.pop("evaluation")
    return Record(**values, evaluation=evaluation and Measurement(**evaluation))
