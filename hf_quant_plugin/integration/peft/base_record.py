"""Records, in an adapter's config, how its base was quantized. Loading makes that base again, or warns of another."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers.utils import find_adapter_config_file

from ... import atomic
from ...compat.call import adapter_being_loaded, current_call, peft_config_being_loaded
from ...config import IMPORTED, QUANT_METHOD, QuantConfig
from ...formats.foreign import read_settings
from ...log import warn_once

if TYPE_CHECKING:
    from peft import PeftConfig

# The key in adapter_config.json. Without the plugin, PEFT warns of a key that it does not know, and quotes it.
BASE_KEY = "trained_on_a_base_quantized_by_hf_quant_plugin"
# Attributes of a PEFT config: the record that it was read with, and the one that it will be saved with.
_READ = "_recorded_base"
_TO_SAVE = "_base_to_record"
_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")


def compare_with_base(config: "PeftConfig", model: nn.Module) -> None:
    """Warns if the adapter's record does not match `model`, and notes what to record when it is saved."""
    quantizer = getattr(model, "hf_quantizer", None)
    settings = getattr(quantizer, "quantization_config", None)
    found = json.loads(json.dumps(settings.to_dict())) if isinstance(settings, QuantConfig) else None
    recorded = vars(config).get(_READ)
    if recorded is not None and (found is None or _differ(recorded, found)):
        warn_once(
            f"this adapter was trained on a base quantized with QuantConfig({_as_arguments(recorded):.500}), but this "
            f"base is {'quantized otherwise' if found else 'not quantized by the plugin'}, so results will differ. "
            "To reproduce them, load the base that way."
        )
    # A base that was loaded from a quantized checkpoint needs no record, as the adapter's config names it.
    was_quantized_on_load = found is not None and not getattr(quantizer, "pre_quantized", True)
    vars(config)[_TO_SAVE] = found if was_quantized_on_load else recorded


def config_for_adapter_being_loaded() -> QuantConfig | None:
    """Returns the recorded settings, if the model that is being loaded is the base of an adapter that has some."""
    if (config := peft_config_being_loaded()) is not None:
        return config_from_record(vars(config).get(_READ))
    if (adapter := adapter_being_loaded()) is None:
        return None
    call = current_call() or {}
    options = {**(call.get("adapter_kwargs") or {}), "token": call.get("token")}
    path = find_adapter_config_file(adapter, **{name: options[name] for name in _HUB_OPTIONS if options.get(name)})
    return config_from_record((read_settings(Path(path)) or {}).get(BASE_KEY)) if path else None


def config_from_record(record: object, **run_time_options: Any) -> QuantConfig | None:
    """Returns None if there is no record, or if the base was calibrated, so that its settings cannot make it again."""
    if not isinstance(record, dict) or record.get("quant_method") != QUANT_METHOD or "calibration_samples" in record:
        return None
    if record.get("method") == IMPORTED:
        return None
    saved = {*QuantConfig().to_dict(), "codebook"}  # a file from anywhere must not name data to read, or a folder
    return QuantConfig(**{name: value for name, value in record.items() if name in saved}, **run_time_options)


def _as_arguments(settings: Mapping[str, object]) -> str:
    options = {key: value for key, value in settings.items() if key not in ("quant_method", "format_version") and value}
    return ", ".join(f"{key}={value!r}" for key, value in options.items())


def _differ(recorded: Mapping[str, object], found: Mapping[str, object]) -> bool:
    """Compares only the recorded options, so that one which a later release adds is not a difference."""
    return any(found.get(key) != value for key, value in recorded.items() if key != "format_version")


def save_config(
    original: Callable[..., None], config: "PeftConfig", save_directory: str, *args: object, **kwargs: object
) -> None:
    """Saves an adapter's config, and adds the record of its base."""
    record = vars(config).get(_TO_SAVE, vars(config).get(_READ))
    if not record or Path(save_directory).is_file():
        original(config, save_directory, *args, **kwargs)
        return
    with atomic.drafting(Path(save_directory)) as draft:
        original(config, str(draft), *args, **kwargs)
        path = draft / "adapter_config.json"
        path.write_text(json.dumps({**json.loads(path.read_bytes()), BASE_KEY: record}, indent=2), encoding="utf-8")
        atomic.publish(draft, Path(save_directory))
    if "calibration_samples" in record:
        warn_once(
            "this adapter's base was calibrated on load, and its settings alone cannot make it again. "
            "Save the base too, with model.unload().save_pretrained(...), and load the adapter onto that."
        )


def read_config(original: Callable[..., "PeftConfig"], cls: type, **settings: object) -> "PeftConfig":
    """Builds an adapter's config from its saved settings, and keeps the record of its base."""
    record = settings.pop(BASE_KEY, None)
    config = original(cls, **settings)
    if isinstance(record, dict) and record.get("quant_method") == QUANT_METHOD:
        vars(config)[_READ] = record
    return config
