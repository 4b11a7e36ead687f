"""Wrappers for what is loaded beside a model: its config and its tokenizer.

`pipeline` passes its `model_kwargs`, and so a `QuantConfig`, to those loaders too. Each wrapper takes the original
function first.
"""

from collections.abc import Callable, Mapping

from transformers import PreTrainedTokenizerBase

from ..compat import patches
from ..compat.call import passed_quantization_configs
from ..config import QUANT_METHOD, QuantConfig, merge_configs
from .limits import check_limits
from .routing import as_config, quant_method_of


def register() -> None:
    patches.wrap("build_config", _build_config)
    patches.wrap("load_tokenizer", _load_tokenizer)
    patches.check("auto_arguments")


def _build_config(
    original: Callable[..., object], cls: type, config_dict: dict[str, object], **kwargs: object
) -> object:
    """Checks the limits before the config's class runs, and keeps a checkpoint's own `quantization_config`."""
    saved = config_dict.get("quantization_config")
    passed = kwargs.get("quantization_config")
    is_ours = QUANT_METHOD in (quant_method_of(saved), quant_method_of(passed))
    try:
        check_limits(config_dict)
    except ValueError:
        # Only now is it worth searching the stack. The limits do not apply to a load that we have no part in.
        if is_ours or QUANT_METHOD in map(quant_method_of, passed_quantization_configs()):
            raise
    if saved is not None and isinstance(passed, QuantConfig):
        # The original would replace the checkpoint's settings with the passed ones.
        is_native = isinstance(saved, Mapping) and quant_method_of(saved) == QUANT_METHOD
        kwargs["quantization_config"] = merge_configs(as_config(saved), passed) if is_native else saved
    return original(cls, config_dict, **kwargs)


def _load_tokenizer(
    original: Callable[..., PreTrainedTokenizerBase], cls: type, *args: object, **kwargs: object
) -> PreTrainedTokenizerBase:
    """Leaves out a `QuantConfig`. The tokenizer would keep it, with its calibration data, and then fail to save."""
    if quant_method_of(kwargs.get("quantization_config")) == QUANT_METHOD:
        del kwargs["quantization_config"]
    return original(cls, *args, **kwargs)
