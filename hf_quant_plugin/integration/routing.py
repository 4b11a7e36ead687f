"""Lets a `QuantConfig` apply to a checkpoint that is already quantized, whether by this package or another.

transformers has no hook for that, so four of its functions are wrapped. Each wrapper takes the original function
first, and passes on any call that does not involve a `QuantConfig`.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from json import JSONDecodeError
from typing import Any, TypeAlias

from transformers import PretrainedConfig
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..compat import patches
from ..compat.call import current_call, current_request, require_call
from ..compat.loader import HAS_CONVERSIONS
from ..config import QUANT_METHOD, QuantConfig, merge_configs
from ..formats.foreign import CONFIG_KEYS, FORMATS, embedded_settings, is_importable, understand
from ..formats.native import read_index
from ..formats.settings import Foreign, Settings
from . import side_files
from .checks import already_quantized
from .importing import ImportingQuantizer
from .peft.base_record import config_for_adapter_being_loaded
from .quantizer import Quantizer

# An attribute of the passed config. It carries another library's settings from one wrapper to the next.
_EMBEDDED = "_embedded"

_AnyConfig: TypeAlias = QuantizationConfigMixin | dict[str, Any] | None
_FilesAndIndex = tuple[list[str] | None, dict[str, object] | None]


def register() -> None:
    patches.wrap("take_settings", _take_settings)
    patches.wrap("merge_configs", _merge_with_checkpoint)
    patches.wrap("choose_quantizer", _choose_quantizer)
    patches.wrap("find_weights", _find_weights)


def _take_settings(
    original: Callable[..., object],
    config: PretrainedConfig,
    quantization_config: _AnyConfig,
    *args: object,
    **kwargs: object,
) -> object:
    """Takes another library's settings out of the model's config, before transformers can judge them."""
    recorded = config_for_adapter_being_loaded() if quantization_config is None else None
    if recorded is not None and not any(holder.get("quantization_config") for holder in _holders_of(config)):
        quantization_config = recorded
    if quant_method_of(quantization_config) == QUANT_METHOD:
        holders = _holders_of(config)
        settings = next(filter(None, map(embedded_settings, holders)), None)
        if settings and is_importable(settings):
            quantization_config = _carrying(as_config(quantization_config), settings)
            for holder in holders:
                for key in ("quantization_config", *CONFIG_KEYS):
                    holder.pop(key, None)
    return original(config, quantization_config, *args, **kwargs)


def _holders_of(config: PretrainedConfig) -> list[dict[str, Any]]:
    """Settings may be in a model's config, or in that of its language model."""
    return [vars(config), vars(config.get_text_config(decoder=True))]


def _carrying(passed: QuantConfig, settings: Settings) -> QuantConfig:
    """Returns a copy of the config that will bring another library's settings to `_choose_quantizer`."""
    patches.require("choose_quantizer")
    carrier = copy.copy(passed)
    setattr(carrier, _EMBEDDED, settings)
    return carrier


def _merge_with_checkpoint(
    original: Callable[..., _AnyConfig],
    cls: type,
    quantization_config: _AnyConfig,
    quantization_config_from_args: _AnyConfig,
) -> _AnyConfig:
    """Gives the config for a quantized checkpoint. The original would ignore the one that the user passed."""
    saved, passed = quantization_config, quantization_config_from_args
    if quant_method_of(passed) != QUANT_METHOD:
        return original(cls, saved, passed)
    method = quant_method_of(saved)
    if method == QUANT_METHOD:
        return merge_configs(as_config(saved), as_config(passed))
    if saved is None or method not in FORMATS:
        raise already_quantized(method or "another library")
    patches.require("choose_quantizer")
    return _carrying(as_config(passed), saved if isinstance(saved, dict) else saved.to_dict())


def _choose_quantizer(
    original: Callable[..., HfQuantizer], cls: type, quantization_config: _AnyConfig, **kwargs: object
) -> HfQuantizer:
    """Gives the importer if config.json, or a file beside it, says that another library quantized the model."""
    if quant_method_of(quantization_config) != QUANT_METHOD:
        return original(cls, quantization_config, **kwargs)
    config = as_config(quantization_config)
    embedded = config.__dict__.pop(_EMBEDDED, None)
    if embedded is None and kwargs.get("pre_quantized", True):  # a checkpoint of our own
        return original(cls, config, **kwargs)
    if embedded is not None:
        require_call()  # a file beside config.json may say more about how to read the codes
    foreign = understand(embedded, side_files.side_settings(current_request()))
    return original(cls, config, **kwargs) if foreign is None else ImportingQuantizer(config, foreign)


def _find_weights(original: Callable[..., _FilesAndIndex], *args: object, **kwargs: object) -> _FilesAndIndex:
    """Finds the checkpoint's files. Version 4 does this before any hook of a quantizer could name them."""
    call = current_call() or {}
    quantizer = call.get("hf_quantizer")
    if not isinstance(quantizer, Quantizer):
        return original(*args, **kwargs)
    try:
        if isinstance(quantizer, ImportingQuantizer) and not call.get("variant"):
            files, index = _find_foreign_weights(partial(original, *args, **kwargs), quantizer.foreign)
        else:
            files, index = original(*args, **kwargs)
    except (JSONDecodeError, UnicodeDecodeError, KeyError) as error:
        raise ValueError(
            f"The index of this checkpoint's shards, such as model.safetensors.index.json, is truncated or damaged "
            f"({error!r:.200}). Copy or download it again."
        ) from error
    if not HAS_CONVERSIONS and files and str(files[0]).endswith(".safetensors"):
        read_index(files[:1])  # version 4 opens this file next, and does not name it if that fails
    return files, index


def _find_foreign_weights(find: "partial[_FilesAndIndex]", foreign: Foreign) -> _FilesAndIndex:
    """Tries the names that other libraries use, if `find` comes up with none of the usual ones."""
    if find.keywords.get("transformers_explicit_filename"):
        return find()
    with suppress(OSError):
        files, index = find()
        if all(files or ()):  # offline, version 4 gives [None]
            return files, index
    path = side_files.other_weights(current_request(), foreign)
    if path is None:
        return find()  # for its error
    if path.suffix != ".json":
        return [str(path)], None
    return find(transformers_explicit_filename=path.name)


def quant_method_of(config: object) -> str | None:
    """Takes any library's quantization config, or its saved dict."""
    method = config.get("quant_method") if isinstance(config, dict) else getattr(config, "quant_method", None)
    return getattr(method, "value", method)  # transformers' own methods are members of an enum


def as_config(config: QuantizationConfigMixin) -> QuantConfig:
    """Takes a `QuantConfig`, or its saved dict."""
    return QuantConfig(**config) if isinstance(config, dict) else config
