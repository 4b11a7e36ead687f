"""Makes one result: quantizes or converts a model, saves it, loads it again, checks it, and writes its card."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from .. import atomic
from ..config import QuantConfig, needs_data, resolve_defaults
from ..exports import exporting
from ..exports.onnx import check_exportable
from ..integration.instructions import loader_of
from ..reports import card
from ..reports.evaluation import token_ids
from ..reports.record import Measurement, Record, hash_file, read_record, write_record
from ..tensor.weight import Scheme, blank_weight
from . import checkpoint, data, estimate
from .companions import copy_companions, find_companions, has_code
from .comparison import measure
from .console import say
from .data import Data
from .source import Source
from .staging import Stage
from .verification import check_reloaded, take_fingerprint

_WINDOW_LENGTH = 512


@dataclass(frozen=True)
class Provenance:
    """The fields of a `Record` that say how its model relates to the original."""

    base_model: str | None
    base_revision: str | None
    original_bytes: int | None
    settings: Mapping[str, object]
    evaluation: Measurement | None


@dataclass(frozen=True)
class EvalText:
    """The tokens to measure a result on."""

    ids: Tensor
    label: str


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
    def _tokenizer_source(self) -> Source:
        return self.source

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
        companions = find_companions(self.source.folder, self._tokenizer_source.folder)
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
            result = Source(str(folder), self.source.flags)
            loader = loader_of(model, result.format)
            if result.format != "onnx":  # that export has already been compared with ONNX Runtime's output
                saved = take_fingerprint(model)
                del model
                gc.collect()
                model = result.load()
                check_reloaded(saved, take_fingerprint(model), exact=self.format == "native")
            stored = checkpoint.read(folder, result.format)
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
                settings={"format": result.format, **provenance.settings},
                evaluation=provenance.evaluation,
                files=files,
                inputs=inputs,
                sha256={name: hash_file(folder / name) for name in files},
            )
            card.write(folder, record, self.source.card_path, self.stage.target.name)
            write_record(folder, record)
        return record

    def _save(self, model: PreTrainedModel, folder: Path) -> None:
        say(f"Writing {self.stage.target}" + ("; tracing takes some seconds a layer" if self.format == "onnx" else ""))
        if self.format == "native":
            model.save_pretrained(folder)
        else:
            exporting.export(model, folder, format=self.format)
        copy_companions(self.source.folder, self._tokenizer_source.folder, into=folder)


@dataclass(frozen=True)
class ExportJob(Job):
    """Writes a quantized model in another format."""

    def check(self) -> None:
        if self.source.format == "dense":
            raise ValueError(f"{self.source.name} is not quantized. Run: hf-quant quantize --format {self.format}")
        card.read_metadata(self.source.card_path)

    def estimate_bytes(self) -> int:
        return sum(path.stat().st_size for path in checkpoint.weight_files(self.source.folder) if path.exists())

    def _load_quantized(self) -> PreTrainedModel:
        return self.source.load()

    def _describe_provenance(self, model: PreTrainedModel) -> Provenance:
        """An export loses nothing, so what was measured before it still holds."""
        source = self.source
        earlier = read_record(source.folder)
        settings = earlier.settings if earlier else checkpoint.settings(source.folder, source.format)
        recorded_base = earlier.base_model if earlier else None
        return Provenance(
            base_model=self.base_model or recorded_base or card.read_base_model(source.card_path),
            base_revision=earlier.base_revision if earlier and not self.base_model else None,
            original_bytes=earlier.original_bytes if earlier else None,
            settings={key: value for key, value in settings.items() if key not in ("format", "variant")},
            evaluation=earlier.evaluation if earlier else None,
        )


@dataclass(frozen=True)
class QuantizeJob(Job):
    """Quantizes a dense model, and measures the result against it."""

    options: Mapping[str, Any]  # keyword arguments of QuantConfig
    data_options: Mapping[str, Data]  # those of the options that stand for data
    text: Data | None  # to measure on; None is the default text, which a model may be unable to use
    windows: int

    @cached_property
    def _config(self) -> QuantConfig:
        return resolve_defaults(QuantConfig(**self.options), pre_quantized=False)

    @cached_property
    def _plan(self) -> estimate.Plan:
        return estimate.make_plan(self.source.skeleton, self._config)

    @cached_property
    def _tokenizer_source(self) -> Source:
        name = self.options.get("tokenizer")
        return Source(name, replace(self.source.flags, revision=None)) if name else self.source

    @cached_property
    def _eval_text(self) -> EvalText | None:
        if not self.windows:
            return None
        try:
            self.source.require_language_model("Measuring")
            tokenizer = self._tokenizer_source.load_tokenizer()
        except ValueError as error:
            if self.text:
                raise
            say(f"The card will have no KL or perplexity. {error}")
            return None
        text = self.text or data.text(None)
        return EvalText(token_ids(text.value, tokenizer, self.source.skeleton), text.label)

    @cached_property
    def work_dir(self) -> Path | None:
        """Where calibration keeps its progress. By default it is named after all that calibration depends on."""
        if "work_dir" in self.options or not needs_data(self._config):
            return self.options.get("work_dir")
        request = self.describe_request()
        relevant = {key: value for key, value in request.items() if not key.startswith(("eval_", "base_", "format"))}
        return self.stage.work_dir(data.digest(relevant))

    def _describe_settings(self) -> dict[str, object]:
        """Returns the options as the card shows them, with a name in place of any data."""
        settings = self._config.to_dict()
        settings |= {name: given.label for name, given in self.data_options.items()}
        settings["scale_only"] = self._config.scale_only or None
        settings["tokenizer"] = self._tokenizer_source.label if "tokenizer" in self.options else None
        return checkpoint.stated(settings)

    def describe_request(self) -> dict[str, object]:
        return {
            **super().describe_request(),
            **self._describe_settings(),
            **{name: given.digest or given.label for name, given in self.data_options.items()},
            "eval_text": self.text.digest if self.text else None,
            "eval_windows": self.windows,
        }

    def describe_inputs(self) -> dict[str, str]:
        inputs = super().describe_inputs()
        if self.windows:  # these change only what is measured
            inputs |= {name: "False" for name, is_on in self.source.flags.run_time_options.items() if not is_on}
            if self.text is None:
                inputs["default eval_text"] = data.digest(data.text(None).value)
        return inputs

    def check(self) -> None:
        if (format := self.source.format) != "dense":
            raise ValueError(f"{self.source.name} is already quantized ({format}). To convert it, run hf-quant export.")
        card.read_metadata(self.source.card_path)
        if self.work_dir and self.work_dir.resolve().is_relative_to(self.stage.target):
            raise ValueError(f"--work-dir is inside {self.stage.target}, which is written in one piece. Move it out.")
        planned, _ = self._plan, self._eval_text  # making these checks the options and the text
        if self.format == "onnx":
            check_exportable(self.source.skeleton)
        elif self.format != "native":
            exporting.check(self.format, planned.weights, embeddings=planned.embeddings)
            for bits in range(2, 9) if self._config.target_bits else ():
                blank = blank_weight(256, 256, Scheme(bits, 64), has_input_scale=False)
                exporting.check(self.format, {"with target_bits, a layer": blank})

    def estimate_bytes(self) -> int:
        return self._plan.bytes

    def original_bytes(self) -> int:
        """Returns the size of the original's weights. Its files may hold what its config says is tied or narrower."""
        if stored := self.source.measure_weights():
            return stored
        dtype = self.source.config.dtype or self.source.skeleton.dtype
        return self._plan.parameters * dtype.itemsize

    def estimate_seconds(self) -> float:
        tokens = min(self.windows * _WINDOW_LENGTH, len(self._eval_text.ids)) if self._eval_text else 0
        return estimate.seconds(self.source.skeleton, self._config, self._plan, tokens)

    def _load_quantized(self) -> PreTrainedModel:
        say(f"Quantizing {self.source.name} with {self._config.method}")
        if self.work_dir and "work_dir" not in self.options:
            self.stage.claim_work_dir(self.work_dir, data.digest(super().describe_inputs()))
        options = {**self.options, **self.source.flags.run_time_options, "work_dir": self.work_dir}
        if "tokenizer" in options:
            options["tokenizer"] = self._tokenizer_source.load_tokenizer()
        return self.source.load(QuantConfig(**options))

    def _describe_provenance(self, model: PreTrainedModel) -> Provenance:
        source, measured = self.source, None
        if text := self._eval_text:
            say("Measuring it against the original")
            measured = measure(model, source.load(), text.ids, text.label, self.windows, _WINDOW_LENGTH)
        return Provenance(
            base_model=self.base_model or (source.name if source.commit else None),
            base_revision=None if self.base_model else source.commit,
            original_bytes=self.original_bytes(),
            settings=self._describe_settings(),
            evaluation=measured,
        )
