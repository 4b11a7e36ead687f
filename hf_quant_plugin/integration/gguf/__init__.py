"""Lets `from_pretrained` take `gguf_file` together with a `QuantConfig`, which transformers refuses.

The call is turned into one with a config and an empty state dict, which the quantizer fills once the model is built.
Each wrapper takes the original function first, and passes on any call that does not have both arguments.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from transformers import CONFIG_MAPPING, PretrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer

from ...compat import patches
from ...compat.call import auto_class_options, require_call
from ...config import QUANT_METHOD, QuantConfig
from ...formats.gguf.architectures import config_settings, default_dtype
from ...formats.gguf.header import Header
from .files import HUB_OPTIONS, open_header
from .quantizers import DenseGgufQuantizer, PackedGgufQuantizer

# An attribute of the passed config. It carries the file and the model's name from one wrapper to the next.
_SOURCE = "_gguf_source"
# transformers' own `get_config_dict` takes these out of the options that it returns.
_USED_FOR_CONFIG = (
    *HUB_OPTIONS,
    "trust_remote_code",
    "resume_download",
    "_from_auto",
    "_from_pipeline",
    "_commit_hash",
)

_ConfigAndOptions = tuple[dict[str, object], dict[str, object]]


def register() -> None:
    patches.wrap("gguf_config", _get_config_dict)
    patches.wrap("gguf_model", _from_pretrained)
    patches.wrap("choose_quantizer", _choose_quantizer)


def _passed_config(options: Mapping[str, object]) -> QuantConfig | None:
    config = options.get("quantization_config")
    if isinstance(config, dict) and config.get("quant_method") == QUANT_METHOD:
        return QuantConfig(**config)
    return config if isinstance(config, QuantConfig) else None


def _get_config_dict(
    original: Callable[..., _ConfigAndOptions], cls: type, pretrained_model_name_or_path: str, **options: Any
) -> _ConfigAndOptions:
    """An auto class reads the config before it knows the model's class, and hides `quantization_config` meanwhile."""
    if not options.get("gguf_file") or not (_passed_config(options) or _passed_config(auto_class_options())):
        return original(cls, pretrained_model_name_or_path, **options)
    header = open_header(pretrained_model_name_or_path, options["gguf_file"], options)
    return config_settings(header), {key: value for key, value in options.items() if key not in _USED_FOR_CONFIG}


def _from_pretrained(
    original: Callable[..., PreTrainedModel], cls: type[PreTrainedModel], *args: object, **options: Any
) -> PreTrainedModel:
    if not options.get("gguf_file") or (passed := _passed_config(options)) is None:
        return original(cls, *args, **options)
    patches.require("choose_quantizer")
    if options.get("state_dict") is not None:
        raise ValueError("state_dict cannot go with gguf_file. Leave one of them out.")
    name, *model_args = args or [options.pop("pretrained_model_name_or_path", None)]
    header = open_header(name, options.pop("gguf_file"), options)
    del options["quantization_config"]
    dtypes = [options.pop(key, None) for key in ("dtype", "torch_dtype")]
    config, options = _choose_config(cls, header, options)
    dtype = next(each for each in (*dtypes, config.dtype, default_dtype(header)) if each not in (None, "auto"))

    passed = copy.copy(passed)
    setattr(passed, _SOURCE, (header, str(name or header.paths[0])))
    adapter_options = dict(options.pop("adapter_kwargs", None) or {})
    adapter = adapter_options.pop("_adapter_model_path", None)  # an auto class was given an adapter's name
    options |= {"config": config, "state_dict": {}, "quantization_config": passed, "dtype": dtype}
    loaded = original(cls, None, *model_args, **options)
    if adapter is not None:
        model = loaded[0] if options.get("output_loading_info") else loaded
        model.load_adapter(adapter, options.get("adapter_name", "default"), adapter_kwargs=adapter_options)
    return loaded


def _choose_config(
    cls: type[PreTrainedModel], header: Header, options: dict[str, Any]
) -> tuple[PretrainedConfig, dict[str, Any]]:
    """Returns the config that was passed or else the file's, and the options that it has not taken."""
    given = options.pop("config", None)
    if given is None:
        settings = config_settings(header)
        config_class = CONFIG_MAPPING[settings.pop("model_type")]
        if cls.config_class is not None and not cls.config_class.sub_configs:
            config_class = cls.config_class  # such as Mistral's, for a file that says Llama
        config, options = config_class.from_dict(settings, return_unused_kwargs=True, **options)
    elif isinstance(given, PretrainedConfig):
        config = copy.deepcopy(given)
    else:
        config = cls.config_class.from_pretrained(given)
    vars(config).pop("quantization_config", None)
    return config, options


def _choose_quantizer(
    original: Callable[..., HfQuantizer], cls: type, quantization_config: object, **options: object
) -> HfQuantizer:
    if not isinstance(quantization_config, QuantConfig) or _SOURCE not in vars(quantization_config):
        return original(cls, quantization_config, **options)
    require_call()  # which has the state dict to fill
    header, name = quantization_config.__dict__.pop(_SOURCE)
    quantizer = PackedGgufQuantizer if header.main_type else DenseGgufQuantizer
    return quantizer(quantization_config, header, name)
