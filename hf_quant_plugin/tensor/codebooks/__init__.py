"""The table of codebooks."""

from collections.abc import Collection
from importlib import import_module

from .interface import Codebook

# Each of these files defines `CODEBOOKS`, by name.
_FILES = [
    "uniform",
    "affine",
    "bitsandbytes",
    "floats",
    "ggml",
    "trellis",
]
CODEBOOKS: dict[str, Codebook] = {
    name: codebook for file in _FILES for name, codebook in import_module(f"{__name__}.{file}").CODEBOOKS.items()
}


def require_codebook(codebook: str, known: Collection[str], user: str) -> None:
    """Raises unless `codebook` is one of those `known` to `user`, such as "The CPU kernel"."""
    if codebook not in known:
        raise ValueError(f"{user} does not take the {codebook!r} codebook; it takes {', '.join(map(repr, known))}.")
