"""The job of `hf-quant export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..exports import exporting
from ..reports import card
from ..reports.record import read_record
from .data import Data
from .job import Job, Provenance


@dataclass(frozen=True)
class ExportJob(Job):
    """Writes a quantized model in another format."""

    template: Data | None

    @property
    def _export_options(self) -> dict[str, Any]:
        return {"tokenizer": None, "template": self.template and Path(str(self.template.value))}

    def describe_inputs(self) -> dict[str, str]:
        return super().describe_inputs() | ({"template": str(self.template.digest)} if self.template else {})

    def check(self) -> None:
        if self.source.format == "dense":
            raise ValueError(f"{self.source.name} is not quantized. Run: hf-quant quantize --format {self.format}")
        card.read_metadata(self.source.card_path)
        if self._exporter:
            exporting.check_architecture(self.format, self.source.skeleton, self._export_sources)

    def estimate_bytes(self) -> int:
        return self.source.measure_weights() or 0

    def _load_quantized(self) -> PreTrainedModel:
        return self.source.load()

    def _describe_provenance(self, model: PreTrainedModel) -> Provenance:
        """An export loses nothing, so what was measured before it still holds."""
        source = self.source
        earlier = read_record(source.folder)
        settings = earlier.settings if earlier else source.read_options()
        recorded_base = earlier.base_model if earlier else None
        return Provenance(
            base_model=self.base_model or recorded_base or card.read_base_model(source.card_path),
            base_revision=earlier.base_revision if earlier and not self.base_model else None,
            original_bytes=earlier.original_bytes if earlier else None,
            settings={key: value for key, value in settings.items() if key not in ("format", "variant")},
            evaluation=earlier.evaluation if earlier else None,
        )
