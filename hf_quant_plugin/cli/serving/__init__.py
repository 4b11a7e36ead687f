"""`hf-quant serve`: `transformers serve`, with our loader and with requests that decode together."""

from collections.abc import Mapping
from importlib.util import find_spec

from ...compat import patches
from ..flags import LoadFlags

_PACKAGES = ("fastapi", "uvicorn", "openai", "pydantic")


def serve(model: str, host: str, port: int, loading: LoadFlags, config_flags: Mapping[str, object]) -> None:
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        raise ImportError(f"serve needs {', '.join(missing)}. Run: pip install {' '.join(missing)}")
    if not patches.PATCHES["serve_loader"].applies:
        raise ImportError("serve needs a newer transformers. Run: pip install --upgrade transformers")
    patches.require("serve_loader")
    from .server import run

    run(model, host, port, loading, {name: value for name, value in config_flags.items() if value not in (None, ())})
