"""Registers the quantizer, and makes a saved model refuse to load where it is not registered."""

from typing import Any

from transformers.quantizers.auto import AutoHfQuantizer, register_quantization_config, register_quantizer

from ..config import QUANT_METHOD, QuantConfig, merged

# transformers skips a quant_method that it does not know. Version 5 does refuse an unknown
# experts_implementation, for any model, and quotes it in the error; so that key carries this notice.
_NOTICE_KEY = "experts_implementation"
_NOTICE = (
    "This model is quantized: `import hf_quant_plugin` before loading it, and do not pass quantization_config=None"
)


def register(quantizer: type) -> None:
    register_quantization_config(QUANT_METHOD)(QuantConfig)
    register_quantizer(QUANT_METHOD)(quantizer)
    stock_merge = AutoHfQuantizer.merge_quantization_configs

    # Stock transformers ignores a config passed beside a checkpoint's, and offers no hook. Calls that
    # do not pass ours go through unchanged.
    def merge(cls: type, quantization_config: Any, quantization_config_from_args: Any) -> Any:
        if _quant_method(quantization_config_from_args) != QUANT_METHOD:
            return stock_merge(quantization_config, quantization_config_from_args)
        if (method := _quant_method(quantization_config)) != QUANT_METHOD:
            raise already_quantized(method or "another library")
        return merged(_as_config(quantization_config), _as_config(quantization_config_from_args))

    AutoHfQuantizer.merge_quantization_configs = classmethod(merge)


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
