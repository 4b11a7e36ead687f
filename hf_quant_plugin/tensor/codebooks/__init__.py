"""The table of codebooks. Each is a file in this folder that defines `CODEBOOK`."""

from collections.abc import Collection
from importlib import import_module

from .interface import Codebook

_NAMES = [
    "uniform",
]
CODEBOOKS: dict[str, Codebook] = {name: import_module(f"{__name__}.{name}").CODEBOOK for name in _NAMES}


def require_codebook(codebook: str, known: Collection[str], user: str) -> None:
    """Raises unless `codebook` is one of those `known` to `user`, such as "The CPU kernel"."""
    if codebook not in known:
        raise ValueError(f"{user} does not take the {codebook!r} codebook; it takes {', '.join(map(repr, known))}.")
