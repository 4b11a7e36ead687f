"""One result: quantized or converted, saved, loaded again, checked, measured and given a card."""

import gc
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..calibration.work_dir import digest
from ..config import QuantConfig, needs_data, resolve_defaults
from ..exports import exporting
from ..exports.onnx import check_exportable
from ..integration.instructions import loader_of
from ..reports import card
from ..reports.evaluation import token_ids
from ..tensor.weight import Scheme, blank_weight
from . import checkpoint, data, estimate, record
from .comparison import measure
from .console import say
from .data import Data
from .record import Record
from .source import Source
from .staging import Stage

_WINDOW = 512
# Another format may hold the same codes in another order, and a model in bf16 then adds up differently.
_TOLERANCE = 0.05

_Fingerprint = tuple[dict[str, str], Tensor | None]


@dataclass(frozen=True)
class Job:
    """Writes a quantized model in another format. `Quantizing` adds what differs for a dense one."""

    source: Source
    stage: Stage
    format: str
    base_model: str | None

    def request(self) -> dict[str, Any]:
        """All that the result depends on."""
        source = self.source
        origin = {"model": source.label, "revision": source.version, "base_model": self.base_model}
        return {**origin, "format": self.format, "dtype": source.loader.dtype}

    def check(self) -> None:
        if self.source.format == "dense":
            raise ValueError(f"{self.source.name} is not quantized. Run: hf-quant quantize --format {self.format}")
        card.metadata(self.source.folder / "README.md")

    def size(self) -> int:
        return sum(path.stat().st_size for path in checkpoint.weight_files(self.source.folder) if path.exists())

    def run(self) -> Record:
        with self.stage.building() as folder:
            model = self._load()
            say(f"Writing {self.stage.target}" + ("; tracing takes some seconds a layer" * (self.format == "onnx")))
            if self.format == "native":
                model.save_pretrained(folder)
            else:
                exporting.export(model, folder, format=self.format)
            self.source.copy_companions(folder, self._tokenizer_source)
            result = Source(str(folder), self.source.loader)
            loader = loader_of(model, result.format)
            if result.format != "onnx":  # that export has already been compared with ONNX Runtime's output
                expected = _fingerprint(model)
                del model
                gc.collect()
                model = result.load()
                _verify(expected, _fingerprint(model), exact=self.format == "native")
            stored = checkpoint.read(folder, result.format)
            made = {
                "request": self.request(),
                "loader": loader,
                "bytes": stored.bytes,
                "bits_per_weight": stored.bits_per_weight,
                **self._history(model),
                "files": sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()),
            }
            made["settings"] = {"format": result.format, **made["settings"]}
            card.write(folder, made, self.source.folder / "README.md", self.stage.target.name)
            record.write(folder, made)
        return made

    @property
    def _tokenizer_source(self) -> Source:
        return self.source

    def _load(self) -> Any:
        return self.source.load()

    def _history(self, model: Any) -> dict[str, Any]:
        """An export loses nothing, so what was measured before it still holds."""
        source = self.source
        earlier, named = record.read(source.folder) or {}, card.metadata(source.folder / "README.md").get("base_model")
        named = named[0] if isinstance(named, list) and len(named) == 1 else named
        base = self.base_model or earlier.get("base_model") or (named if card.is_repository(named) else None)
        settings = earlier.get("settings") or checkpoint.settings(source.folder, source.format)
        return {
            "base_model": base,
            "base_revision": None if self.base_model else earlier.get("base_revision"),
            "original_bytes": earlier.get("original_bytes"),
            "settings": {key: value for key, value in settings.items() if key not in ("format", "variant")},
            "evaluation": earlier.get("evaluation"),
        }


@dataclass(frozen=True)
class Quantizing(Job):
    options: dict[str, Any]  # of QuantConfig
    files: dict[str, Data]  # those of the options that stand for data
    text: Data | None  # to measure on; None is the default, which a model that cannot use it passes over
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
        return Source(name, replace(self.source.loader, revision=None)) if name else self.source

    @cached_property
    def _sample(self) -> tuple[Tensor, str] | None:
        if not self.windows:
            return None
        try:
            self.source.require_language_model("Measuring")
            tokenizer = self._tokenizer_source.tokenizer()
        except ValueError as error:
            if self.text:
                raise
            say(f"The card will have no KL or perplexity. {error}")
            return None
        text = self.text or data.text(None)
        return token_ids(text.value, tokenizer, self.source.skeleton), text.label

    def _settings(self) -> dict[str, Any]:
        labels = {name: each.label for name, each in self.files.items()}
        others: dict[str, Any] = {"scale_only": self._config.scale_only or None}
        others |= {"tokenizer": self._tokenizer_source.label if "tokenizer" in self.options else None}
        return checkpoint.stated({**self._config.to_dict(), **labels, **others})

    def request(self) -> dict[str, Any]:
        contents = {name: each.digest or each.label for name, each in self.files.items()}
        measuring = {"eval_text": self.text and self.text.digest, "eval_windows": self.windows}
        return {**super().request(), **self._settings(), **contents, **measuring}

    def check(self) -> None:
        if (format := self.source.format) != "dense":
            raise ValueError(f"{self.source.name} is already quantized ({format}). To convert it, run hf-quant export.")
        card.metadata(self.source.folder / "README.md")
        if (work := self.work_dir()) and work.resolve().is_relative_to(self.stage.target):
            raise ValueError(f"--work-dir is inside {self.stage.target}, which is written in one piece. Move it out.")
        planned, _ = self._plan, self._sample
        if self.format == "onnx":
            check_exportable(self.source.skeleton)
        elif self.format != "native":
            exporting.check(self.format, planned.weights, embeddings=planned.embeddings)
            for bits in range(2, 9) if self._config.target_bits else ():
                blank = blank_weight(256, 256, Scheme(bits, 64), has_input_scale=False)
                exporting.check(self.format, {"with target_bits, a layer": blank})

    def size(self) -> int:
        return self._plan.bytes

    def original_size(self) -> int:
        dtype = self.source.config.dtype or self.source.skeleton.dtype
        return self._plan.parameters * dtype.itemsize

    def seconds(self) -> float:
        tokens = min(self.windows * _WINDOW, len(self._sample[0])) if self._sample else 0
        return estimate.seconds(self.source.skeleton, self._config, self._plan, tokens)

    def work_dir(self) -> Path | None:
        if "work_dir" in self.options or not needs_data(self._config):
            return self.options.get("work_dir")
        basis = {
            key: value for key, value in self.request().items() if not key.startswith(("eval_", "base_", "format"))
        }
        return self.stage.work_dir(data.digest(basis))

    def _load(self) -> Any:
        say(f"Quantizing {self.source.name} with {self._config.method}")
        given = {"tokenizer": self._tokenizer_source.tokenizer()} if "tokenizer" in self.options else {}
        options = {**self.options, **self.source.loader.run_time, **given, "work_dir": self.work_dir()}
        return self.source.load(QuantConfig(**options))

    def _history(self, model: Any) -> dict[str, Any]:
        source, measured = self.source, None
        if self._sample:
            say("Measuring it against the original")
            measured = measure(model, source.load(), *self._sample, windows=self.windows, window_length=_WINDOW)
        return {
            "base_model": self.base_model or (source.name if source.commit else None),
            "base_revision": None if self.base_model else source.commit,
            "original_bytes": self.original_size(),
            "settings": self._settings(),
            "evaluation": measured,
        }


@torch.no_grad()
def _fingerprint(model: Any) -> _Fingerprint:
    """A digest of each tensor that is not offloaded and, if it runs on tokens alone, its output for a few."""
    tensors = {name: digest([(name, t.cpu())]) for name, t in model.state_dict().items() if not t.is_meta}
    if model.main_input_name != "input_ids" or not model.can_generate():
        return tensors, None
    ids = model.get_input_embeddings().weight.shape[0] // torch.arange(2, 10, device=model.device)[None]
    output = model(input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))
    return tensors, output.logits.float().cpu()


def _verify(expected: _Fingerprint, found: _Fingerprint, exact: bool) -> None:
    same = not exact or all(found[0].get(name, value) == value for name, value in expected[0].items())
    if (before := expected[1]) is not None and (after := found[1]) is not None:
        if before.isnan().any():
            raise ValueError("The quantized model's output is not finite. Try --dtype float32, or more bits.")
        usable = before.isfinite()  # a model may rule tokens out with -inf
        same &= bool((after - before)[usable].norm() <= _TOLERANCE * before[usable].norm())
    if not same:
        raise RuntimeError("The saved model does not load back as it was, so it has not been kept.")
