"""sentence-transformers writes its own card over the one that a quantized model saves, so this adds to that too."""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from ..compat import patches
from ..compat.importing import when_imported
from ..config import QuantConfig
from . import instructions


def register() -> None:
    when_imported("sentence_transformers", lambda: patches.wrap("sentence_card", _add_instructions))


def _add_instructions(
    original: Callable[..., None], model: nn.Module, path: str, *args: object, **kwargs: object
) -> None:
    original(model, path, *args, **kwargs)
    quantizers = (vars(each).get("hf_quantizer") for each in model.modules())
    if any(isinstance(getattr(each, "quantization_config", None), QuantConfig) for each in quantizers):
        kind = next(each for each in type(model).__mro__ if each.__module__.startswith("sentence_transformers."))
        loader = {"name": kind.__name__, "remote_code": False, "format": "native", "library": instructions.SENTENCES}
        instructions.add_to_card(Path(path), loader)
