"""Groups of flags that several commands share. Each field has the name of its flag."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class LoadFlags:
    """How to load any model."""

    revision: str | None
    trust_remote_code: bool
    dtype: str
    device_map: str | None
    fuse: bool | None = None
    int8_activations: bool | None = None
    kv_bits: int | None = None

    @property
    def run_time_options(self) -> dict[str, Any]:
        """The options of `QuantConfig` that the user set and that are not saved with a model."""
        options = {"fuse": self.fuse, "int8_activations": self.int8_activations, "kv_bits": self.kv_bits}
        return {name: value for name, value in options.items() if value is not None}


@dataclass(frozen=True)
class OutputFlags:
    """How to publish a result, and whether it may replace another."""

    push_to_hub: str | None
    private: bool
    base_model: str | None
    overwrite: bool


@dataclass(frozen=True)
class PlotFlags:
    """Where to draw a picture, if one is wanted."""

    plot: Path | None
    overwrite: bool
