"""The job of `hf-quant quantize`, for one model and one set of options."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..calibration.preflight import check_calibration
from ..calibration.run_settings import code_versions
from ..config import QuantConfig, needs_data
from ..exports import exporting
from ..integration.export_format import resolve_options
from ..integration.max_size import fit_size
from ..reports import card
from ..reports.record import MeasuredAgreement, Measurement
from . import checkpoint, data, estimate
from .console import say
from .data import Data
from .gguf_source import open_source
from .job import Job, Provenance
from .measuring import Samples, Windows, prepare
from .source import Source

_WINDOW_LENGTH = 512
_SAMPLES_IN_WINDOW = 8


@dataclass(frozen=True)
class QuantizeJob(Job):
    """Quantizes a dense model, and measures the result against it."""

    options: Mapping[str, Any]  # keyword arguments of QuantConfig
    data_options: Mapping[str, Data]  # those of the options that stand for data
    text: Data | None  # to measure on; None is the default text, which a model may be unable to use
    windows: int

    @cached_property
    def _config(self) -> QuantConfig:
        config = resolve_options(QuantConfig(**self.options))
        return config if config.max_size is None else fit_size(self.source.skeleton, config)

    @cached_property
    def _plan(self) -> estimate.SizedPlan:
        has_own_head = checkpoint.read_config(self.source.folder).get("tie_word_embeddings") is False
        return estimate.make_plan(self.source.skeleton, self._config, has_own_head)

    @cached_property
    def _tokenizer_source(self) -> Source:
        name = self.options.get("tokenizer")
        return open_source(name, replace(self.source.flags, revision=None)) if name else self.source

    @cached_property
    def _eval_data(self) -> Windows | Samples | None:
        if not self.windows:
            return None
        # A model that does not generate gives one figure for each sample, so it gets more and shorter ones.
        pieces = 1 if self.source.is_language_model or self.source.skeleton.can_generate() else _SAMPLES_IN_WINDOW
        try:
            return prepare(
                self.source, self._tokenizer_source, self.text, self.windows * pieces, _WINDOW_LENGTH // pieces
            )
        except ValueError as error:
            if self.text:
                raise
            say(f"The card will have no measure of accuracy, unless --eval-text helps. {error}")
            return None

    @cached_property
    def work_dir(self) -> Path | None:
        """Where calibration keeps its progress. By default it is named after all that calibration depends on."""
        if "work_dir" in self.options or not needs_data(self._config):
            return self.options.get("work_dir")
        request = self.describe_request()
        relevant = {
            key: value for key, value in request.items() if not key.startswith(("eval_", "base_", "format", "export_"))
        }
        return self.stage.work_dir(data.digest([relevant, code_versions()]))

    def _describe_settings(self) -> dict[str, object]:
        """Returns the options as the card shows them, with a name in place of any data."""
        settings = self._config.to_dict()
        settings |= {name: given.label for name, given in self.data_options.items()}
        settings["scale_only"] = self._config.scale_only or None
        settings["tokenizer"] = self._tokenizer_source.label if "tokenizer" in self.options else None
        return checkpoint.select_effective(settings)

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
            inputs |= {
                name: str(value) for name, value in self.source.flags.run_time_options.items() if value is not True
            }
            if self.text is None:
                inputs["default eval_text"] = data.digest(data.text(None).value)
        return inputs

    def check(self) -> None:
        if (format := self.source.format) != "dense":
            raise ValueError(f"{self.source.name} is already quantized ({format}). To convert it, run hf-quant export.")
        card.read_metadata(self.source.card_path)
        if self.work_dir and self.work_dir.resolve().is_relative_to(self.stage.target):
            raise ValueError(f"--work-dir is inside {self.stage.target}, which is written in one piece. Move it out.")
        _ = self._plan, self._eval_data  # making these checks the options and the text
        if self._exporter:
            exporting.check_plan(self.source.skeleton, self._config, self._plan.layers, self._export_sources)
        if needs_data(self._config):
            model, layers = self.source.skeleton, self._plan.layers
            loaders = self._tokenizer_source.load_tokenizer, self._tokenizer_source.load_processor
            check_calibration(model, self._config, layers.schemes, layers.stacks, *loaders)

    @property
    def _export_options(self) -> dict[str, Any]:
        tokenizer = self._tokenizer_source.load_tokenizer() if "tokenizer" in self.options else None
        return {"tokenizer": tokenizer, "template": self.options.get("export_template")}

    def estimate_bytes(self) -> int:
        return self._plan.bytes

    def measure_original(self) -> int:
        """Returns the size of the original's weights. Its files may hold what its config says is tied or narrower."""
        if stored := self.source.measure_weights():
            return stored
        dtype = self.source.config.dtype or self.source.skeleton.dtype
        return self._plan.parameters * dtype.itemsize

    def estimate_seconds(self) -> float:
        tokens = self._eval_data.tokens if self._eval_data else 0
        return estimate.estimate_seconds(self.source.skeleton, self._config, self._plan, tokens)

    def _load_quantized(self) -> PreTrainedModel:
        say(f"Quantizing {self.source.name} with {self._config.method}")
        if self.work_dir and "work_dir" not in self.options:
            self.stage.claim_work_dir(self.work_dir, data.digest(super().describe_inputs()))
        options = {**self.options, **self.source.flags.run_time_options, "work_dir": self.work_dir}
        if "tokenizer" in options:
            options["tokenizer"] = self._tokenizer_source.load_tokenizer()
        return self.source.load(QuantConfig(**options))

    def _measure(self, model: PreTrainedModel) -> Measurement | MeasuredAgreement | None:
        if not self._eval_data:
            return None
        say("Measuring it against the original")
        original = self.source.load()
        if isinstance(self._eval_data, Samples) and self.text is None:
            try:
                Samples(self._eval_data.inputs[:3], "").measure(original, original)
            except Exception as error:  # its own code may need more than text, such as boxes or a language
                say(f"The card will have no measure of accuracy, as the original does not run on plain text: {error}")
                return None
        return self._eval_data.measure(model, original)

    def _describe_provenance(self, model: PreTrainedModel) -> Provenance:
        source = self.source
        return Provenance(
            base_model=self.base_model or source.repository,
            base_revision=None if self.base_model else source.commit,
            original_bytes=self.measure_original(),
            settings=self._describe_settings(),
            evaluation=self._measure(model),
        )
