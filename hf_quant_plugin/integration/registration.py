"""Registers the quantizer, and makes a saved model refuse to load where it is not registered."""

from transformers import PretrainedConfig
from transformers.quantizers import HfQuantizer, auto

from ..compat import patches
from ..config import QUANT_METHOD, QuantConfig
from . import inventory
from .address import how_to_install

# transformers skips a quant_method that it does not know. Version 5 does refuse an unknown
# experts_implementation, for any model, and quotes it in the error; so that key carries this notice.
_NOTICE_KEY = "experts_implementation"
_NOTICE = (
    "This model is quantized with the Python package hf_quant_plugin. {install} Then `import hf_quant_plugin` before "
    "loading it, or run `hf-quant enable` once. Do not pass quantization_config=None"
)


def register(quantizer: type[HfQuantizer]) -> None:
    if patches.check("register_config"):
        auto.register_quantization_config(QUANT_METHOD)(QuantConfig)
    if patches.check("register_quantizer"):
        auto.register_quantizer(QUANT_METHOD)(quantizer)


def add_notice(config: PretrainedConfig) -> None:
    """Puts the notice in a quantized model's config, to be saved with it."""
    patches.check("import_notice")  # the notice is written in any case, as another release may load the files
    vars(config)[_NOTICE_KEY] = _NOTICE.format(install=how_to_install())


def remove_notice(config: PretrainedConfig) -> None:
    """Removes what a native checkpoint adds to a config beside `quantization_config`: the notice, and the counts."""
    inventory.take(config)
    vars(config).pop(_NOTICE_KEY, None)
    if QUANT_METHOD in str(getattr(config, f"_{_NOTICE_KEY}", None)):  # where version 5 puts it on reading
        setattr(config, f"_{_NOTICE_KEY}", None)
