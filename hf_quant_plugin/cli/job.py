"""The steps that make any result: save the model, load it again, check it, and write its card and record."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from .. import atomic
from ..exports import exporting
from ..exports.sources import Sources
from ..formats import FORMATS, NATIVE
from ..formats.gguf import find_files
from ..formats.interface import Exporter
from ..integration.instructions import SENTENCES, loader_of
from ..reports import card
from ..reports.record import MeasuredAgreement, Measurement, Record, hash_file, write_record
from . import checkpoint
from .companions import copy_companions, copy_licence, find_companions, has_code
from .console import say
from .source import Source
from .staging import Stage
from .verification import check_reloaded, take_fingerprint


@dataclass(frozen=True)
class Provenance:
    """The fields of a `Record` that say how its model relates to the original."""

    base_model: str | None
    base_revision: str | None
    original_bytes: int | None
    settings: Mapping[str, object]
    evaluation: Measurement | MeasuredAgreement | None


@dataclass(frozen=True)
class Job(ABC):
    """The steps that `quantize` and `export` share."""

    source: Source
    stage: Stage
    format: str
    base_model: str | None

    @abstractmethod
    def check(self) -> None:
        """Makes every check that needs no weights."""

    @abstractmethod
    def estimate_bytes(self) -> int:
        """Returns the size to expect of the result's weights."""

    @abstractmethod
    def _load_quantized(self) -> PreTrainedModel:
        """Returns the model to save."""

    @abstractmethod
    def _describe_provenance(self, model: PreTrainedModel) -> Provenance:
        """Relates the finished model to the original."""

    @property
    @abstractmethod
    def _export_options(self) -> dict[str, Any]:
        """The `tokenizer` and the `template` of `export`."""

    @property
    def _export_sources(self) -> Sources:
        return Sources(**self._export_options, gguf_file=self.source.gguf_file, hub_options=self.source.hub_options)

    @property
    def _tokenizer_source(self) -> Source:
        return self.source

    @property
    def _exporter(self) -> Exporter | None:
        """None for the native format, which `save_pretrained` writes."""
        return FORMATS[self.format].exporter

    def describe_request(self) -> dict[str, object]:
        """Returns the model, data and options that the result depends on."""
        return {
            "model": self.source.label,
            "revision": self.source.version,
            "base_model": self.base_model,
            "format": self.format,
            "dtype": self.source.flags.dtype,
        }

    def describe_inputs(self) -> dict[str, str]:
        """Returns a digest of all that shapes the result and is not in the request: above all, the source's files."""
        inputs = {**self.source.checksums, **self.hash_companions()}
        if has_code(self.source.folder) or has_code(self._tokenizer_source.folder):
            inputs["trust_remote_code"] = str(self.source.flags.trust_remote_code)
        return inputs

    def hash_companions(self) -> dict[str, str]:
        """Returns the SHA-256 of each file that is copied to the result, by its path there."""
        companions = find_companions(self.source.folder, self._tokenizer_source.tokenizer_folder)
        return {name: hash_file(path) for name, path in companions.items()}

    def list_source_paths(self) -> list[Path]:
        """Returns the paths of the model and the tokenizer, which writing the result must not delete."""
        return [*self.source.list_paths(), *self._tokenizer_source.list_paths()]

    def run(self) -> Record:
        """Makes the result, in place of any earlier one. The stage's lock must be held."""
        # These are taken first. If a file changes during the run, the next run then finds the result out of date.
        request, inputs = self.describe_request(), self.describe_inputs()
        with self.stage.building() as folder:
            model = self._load_quantized()
            self._save(model, folder)
            is_own_file = self._exporter and self._exporter.checks_itself
            format = self.format if is_own_file else checkpoint.stored_format(folder)
            loader = loader_of(model, format) | ({"file": find_files(folder)[0].name} if format == "gguf" else {})
            if format == NATIVE and (folder / "modules.json").exists() and not model.can_generate():
                loader |= {"name": "SentenceTransformer", "library": SENTENCES}
            if not is_own_file:
                saved = take_fingerprint(model)
                del model
                gc.collect()
                model = Source(str(folder), self.source.flags).load()
                check_reloaded(saved, take_fingerprint(model), exact=self.format == NATIVE)
            stored = checkpoint.read(folder, format)
            provenance = self._describe_provenance(model)
            files = atomic.list_files(folder)
            record = Record(
                request=request,
                loader=loader,
                bytes=stored.bytes,
                bits_per_weight=stored.bits_per_weight,
                base_model=provenance.base_model,
                base_revision=provenance.base_revision,
                original_bytes=provenance.original_bytes,
                settings={"format": format, **provenance.settings},
                evaluation=provenance.evaluation,
                files=files,
                inputs=inputs,
                sha256={name: hash_file(folder / name) for name in files},
            )
            card.write(folder, record, self.source.card_path, self.stage.target.name)
            write_record(folder, record)
        return record

    def _save(self, model: PreTrainedModel, folder: Path) -> None:
        note = self._exporter and self._exporter.progress_note
        say(f"Writing {self.stage.target}" + (f"; {note}" if note else ""))
        if self.format == NATIVE:
            model.save_pretrained(folder)
        else:
            exporting.export(model, folder, format=self.format, **self._export_options)
        (folder / card.NAME).unlink(missing_ok=True)  # a fuller one follows
        if self._exporter and self._exporter.holds_tokenizer:
            copy_licence(self.source.folder, into=folder)
        else:
            copy_companions(self.source.folder, self._tokenizer_source.tokenizer_folder, into=folder)
