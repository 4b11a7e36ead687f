"""Makes the changes that last for the whole process. `compat/patches.py` lists them."""

from functools import cache

from ..cache import install as growing_cache
from ..compat import experts
from . import (
    atomic_save,
    beside_model,
    distributed,
    export_format,
    gguf,
    peft,
    registration,
    remote_code,
    routing,
    sentence_cards,
)
from .quantizer import Quantizer


@cache
def install(check_export: export_format.Check) -> None:
    """Called when the package is imported. A second call does nothing."""
    registration.register(Quantizer)
    export_format.register(check_export)
    routing.register()
    beside_model.register()
    gguf.register()
    distributed.register()
    experts.register()
    growing_cache.register()
    atomic_save.register()
    remote_code.register()
    peft.register()
    sentence_cards.register()
