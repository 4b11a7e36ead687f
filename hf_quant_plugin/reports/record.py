"""`hf_quant.json`: what a result of `hf-quant` was made from, and what was measured. It imports no torch."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path, PureWindowsPath
from types import UnionType
from typing import Any, get_args, get_origin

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
class MeasuredAgreement:
    """The same for a model that is not scored on next tokens."""

    samples: int
    cosine: float | None
    label_agreement: float | None
    kl: float | None
    correlation: float | None
    text: str

    @property
    def sample_count(self) -> str:
        return f"{self.samples:,} sample{'s' * (self.samples != 1)}"

    def list_figures(self) -> list[tuple[str, str]]:
        """Returns the name and the value of each figure that the model has."""
        figures = (
            ("cosine", self.cosine, ".5f"),
            ("label agreement", self.label_agreement, ".1%"),
            ("KL", self.kl, ".4f"),
            ("correlation", self.correlation, ".5f"),
        )
        return [(name, format(value, style)) for name, value, style in figures if value is not None]

    def __str__(self) -> str:
        return f"{'; '.join(map(' '.join, self.list_figures()))}, on {self.sample_count} of {self.text}"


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
    evaluation: Measurement | MeasuredAgreement | None
    files: list[str]  # all but the card and this file, as relative paths
    # The first release wrote neither of these, and it ignores them.
    inputs: Mapping[str, str] | None = None  # a digest of all else that shaped the result, such as each source file
    sha256: Mapping[str, str] | None = None  # of each of `files`


def write_record(folder: Path, record: Record) -> None:
    stored = {"version": _VERSION, **asdict(record)}
    if isinstance(record.evaluation, MeasuredAgreement):  # under a key of its own, which the first release ignores
        stored |= {"evaluation": None, "agreement": stored["evaluation"]}
    (folder / NAME).write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")


def read_record(folder: Path) -> Record | None:
    """Returns the record in a folder, or None if it has none."""
    path = folder / NAME
    stored = read_settings(path)
    if stored is None:
        return None
    if stored.get("version") != _VERSION:
        raise ValueError(f"{path} is not version {_VERSION}, which this release reads. Upgrade hf_quant_plugin.")
    try:
        evaluation = stored.get("evaluation")
        measured = Measurement(**_take_fields(Measurement, evaluation)) if isinstance(evaluation, dict) else evaluation
        if isinstance(agreement := stored.get("agreement"), dict):
            measured = MeasuredAgreement(**_take_fields(MeasuredAgreement, agreement))
        record = Record(**_take_fields(Record, {**stored, "evaluation": measured}))
        if not all(map(_is_inside_folder, record.files)):
            raise ValueError("it lists a file outside its folder")
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). Copy or download it again.") from error
    return record


def hash_file(path: Path) -> str:
    """Returns the SHA-256 of a file, which is also how the Hub identifies a large one."""
    total = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            total.update(chunk)
    return total.hexdigest()


def _take_fields(kind: type, stored: Mapping[str, object]) -> dict[str, Any]:
    """Returns the value of each field of a dataclass, once its type is checked. Other keys are ignored."""
    for field in fields(kind):
        options = get_args(field.type) if isinstance(field.type, UnionType) else (field.type,)
        if not isinstance(stored.get(field.name), tuple(get_origin(option) or option for option in options)):
            raise ValueError(f"{field.name} is missing or has the wrong type")
    return {field.name: stored.get(field.name) for field in fields(kind)}


def _is_inside_folder(name: object) -> bool:
    # A Windows path understands both kinds of separator.
    return isinstance(name, str) and not (path := PureWindowsPath(name)).anchor and ".." not in path.parts
