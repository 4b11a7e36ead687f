"""Registers the quantizer, and makes a saved model refuse to load where it is not registered."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from transformers import modeling_utils
from transformers.quantizers.auto import AutoHfQuantizer, register_quantization_config, register_quantizer

from ..compat.call import current_call
from ..compat.loader import HAS_CONVERSIONS
from ..config import QUANT_METHOD, QuantConfig, merge_configs
from ..formats.foreign import FORMATS, Foreign, understand
from ..formats.native import read_index
from . import side_files

# transformers skips a quant_method that it does not know. Version 5 does refuse an unknown
# experts_implementation, for any model, and quotes it in the error; so that key carries this notice.
_NOTICE_KEY = "experts_implementation"
_NOTICE = (
    "This model is quantized: `import hf_quant_plugin` before loading it, and do not pass quantization_config=None"
)
_EMBEDDED = "_embedded"  # carries another library's settings from `merge` to `from_config`


def register(quantizer: type) -> None:
    register_quantization_config(QUANT_METHOD)(QuantConfig)
    register_quantizer(QUANT_METHOD)(quantizer)
    stock_merge = AutoHfQuantizer.merge_quantization_configs

    # Stock transformers ignores a config passed beside a checkpoint's, and offers no hook. Calls that
    # do not pass ours go through unchanged.
    def merge(cls: type, quantization_config: Any, quantization_config_from_args: Any) -> Any:
        if _quant_method(quantization_config_from_args) != QUANT_METHOD:
            return stock_merge(quantization_config, quantization_config_from_args)
        if (method := _quant_method(quantization_config)) in FORMATS:
            passed: Any = copy.copy(_as_config(quantization_config_from_args))
            is_plain = isinstance(quantization_config, dict)
            vars(passed)[_EMBEDDED] = quantization_config if is_plain else quantization_config.to_dict()
            return passed
        if method != QUANT_METHOD:
            raise already_quantized(method or "another library")
        return merge_configs(_as_config(quantization_config), _as_config(quantization_config_from_args))

    AutoHfQuantizer.merge_quantization_configs = classmethod(merge)


def register_importer(importer: Callable[[QuantConfig, Foreign], Any]) -> None:
    """Gives `importer` the calls that pass our config for another library's checkpoint. Others go through unchanged."""
    stock_from_config, stock_resolve = AutoHfQuantizer.from_config, modeling_utils._get_resolved_checkpoint_files

    def from_config(cls: type, quantization_config: Any, **kwargs: Any) -> Any:
        if _quant_method(quantization_config) != QUANT_METHOD:
            return stock_from_config(quantization_config, **kwargs)
        config: Any = _as_config(quantization_config)
        embedded = vars(config).pop(_EMBEDDED, None)
        is_ours = embedded is None and kwargs.get("pre_quantized", True)
        foreign = None if is_ours else understand(embedded, side_files.side_settings())
        quantizer = stock_from_config(config, **kwargs) if foreign is None else importer(config, foreign)
        quantizer.source_options = side_files.source_options()
        return quantizer

    # Version 4 settles the name of the weights file before any hook of a quantizer runs.
    @wraps(stock_resolve)
    def resolve(*args: Any, **kwargs: Any) -> Any:
        call = current_call()
        quantizer = call.get("hf_quantizer")
        foreign = getattr(quantizer, "foreign", None)
        if foreign is None and isinstance(getattr(quantizer, "quantization_config", None), QuantConfig):
            found = stock_resolve(*args, **kwargs)
            if not HAS_CONVERSIONS:  # it then opens the first file, and does not name it if that fails
                read_index([file for file in (found[0] or ())[:1] if str(file).endswith(".safetensors")])
            return found
        if not isinstance(foreign, Foreign) or kwargs.get("transformers_explicit_filename") or call.get("variant"):
            return stock_resolve(*args, **kwargs)
        with suppress(OSError):
            if all((found := stock_resolve(*args, **kwargs))[0] or ()):  # offline, version 4 gives [None]
                return found
        if (path := side_files.other_weights(foreign)) is None:
            return stock_resolve(*args, **kwargs)  # for its error
        if path.suffix != ".json":
            return [str(path)], None
        return stock_resolve(*args, **{**kwargs, "transformers_explicit_filename": path.name})

    AutoHfQuantizer.from_config = classmethod(from_config)
    modeling_utils._get_resolved_checkpoint_files = resolve


def _quant_method(config: Any) -> str | None:
    method = config.get("quant_method") if isinstance(config, dict) else getattr(config, "quant_method", None)
    return getattr(method, "value", method)


def _as_config(config: Any) -> QuantConfig:
    return QuantConfig(**config) if isinstance(config, dict) else config


def already_quantized(method: str) -> ValueError:
    return ValueError(
        f"This checkpoint is already quantized with {method}, and hf_quant_plugin cannot quantize it again. "
        "Load the original, unquantized model instead."
    )


def add_notice(config: Any) -> None:
    vars(config)[_NOTICE_KEY] = _NOTICE


def remove_notice(config: Any) -> None:
    vars(config).pop(_NOTICE_KEY, None)
    if QUANT_METHOD in str(getattr(config, f"_{_NOTICE_KEY}", None)):
        setattr(config, f"_{_NOTICE_KEY}", None)
