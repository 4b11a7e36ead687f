"""Makes the changes that last for the whole process. `compat/patches.py` lists them."""

from functools import cache

from ..compat import experts
<<<<<<< HEAD
from . import atomic_save, distributed, peft, registration, remote_code, routing
=======
from . import atomic_save, beside_model, distributed, peft, registration, routing
>>>>>>> d32b032 (wip)
from .quantizer import Quantizer


@cache
def install() -> None:
    """Called when the package is imported. A second call does nothing."""
    registration.register(Quantizer)
    routing.register()
    beside_model.register()
    distributed.register()
    experts.register()
    atomic_save.register()
    remote_code.register()
    peft.register()
