"""Finds out which other library quantized a checkpoint, and has that format parse its config."""

import os
from collections.abc import Mapping
from pathlib import Path

from . import importers
from .native_layout import QUANT_METHOD
from .settings import Foreign, Settings, as_word, normalize_keys, read_settings, require_mapping

FORMATS = tuple(importers())
SIDE_FILES = tuple(dict.fromkeys(name for importer in importers().values() for name in importer.side_files))
CONFIG_KEYS = {importer.config_key: name for name, importer in importers().items() if importer.config_key}


def describe(source: str | os.PathLike[str] | Settings) -> Foreign | None:
    """Takes a folder, a model's config, or its quantization settings. Returns None for a dense or native model."""
    if isinstance(source, Mapping):
        embedded = embedded_settings(source)
        is_model_config = embedded or "model_type" in source
        return understand(embedded if is_model_config else source, None)
    config, *side = (read_settings(Path(source, name)) for name in ("config.json", *SIDE_FILES))
    return understand(embedded_settings(config or {}), next(filter(None, side), None))


def embedded_settings(config: Settings) -> Settings | None:
    """Returns a config's `quantization_config`. A multimodal model may keep it with its language model's settings."""
    for key, format in CONFIG_KEYS.items():
        if isinstance(settings := config.get(key), dict) and "bits" in settings:
            return {**settings, "quant_method": format}
    if embedded := config.get("quantization_config"):
        return embedded
    text_config = config.get("text_config")
    return text_config.get("quantization_config") if isinstance(text_config, dict) else None


def understand(embedded: Settings | None, side: Settings | None) -> Foreign | None:
    """Parses the `quantization_config` of config.json together with one of `SIDE_FILES`. The first takes priority."""
    embedded = normalize_keys(require_mapping("quantization_config", embedded or {}))
    side = normalize_keys(require_mapping("quantization_config", side or {}))
    if not embedded and not side:
        return None
    format = _format_of(embedded or side)
    if format == QUANT_METHOD:
        return None
    if format not in importers():
        raise ValueError(
            f"This checkpoint is already quantized with {format}. hf_quant_plugin opens {', '.join(importers())} "
            "checkpoints; for any other, load the original, unquantized model instead."
        )
    if not side or _format_of(side) != format:
        side = {}
    layouts = {as_word(each["checkpoint_format"]) for each in (embedded, side) if "checkpoint_format" in each}
    if len(layouts) > 1:
        raise ValueError(
            f"config.json and {SIDE_FILES[0]} disagree on checkpoint_format: {sorted(layouts)}. Correct the wrong one."
        )
    return importers()[format].parse_config({**side, **embedded})


def is_importable(settings: object) -> bool:
    """Whether these are the settings of a format that opens. They are not checked."""
    return isinstance(settings, Mapping) and _format_of(normalize_keys(settings)) in importers()


def _format_of(settings: Settings) -> str:
    """Older settings have no `quant_method`, and their other keys then tell the format."""
    if "quant_method" in settings:
        method = as_word(settings["quant_method"])
        return next((name for name, importer in importers().items() if method in importer.other_names), method)
    return next((name for name, importer in importers().items() if importer.recognizes(settings)), "another tool")
