"""Modules that need torch, imported only when one of their names is first used.

A format's file holds both its config parser, which must work without torch, and its code for tensors. So it takes
these modules from here, and uses them only inside functions.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["decoding", "encoding", "levels", "packing", "rows", "torch"]


class _DeferredModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("__"):  # tools that look through every module's globals ask for these
            raise AttributeError(attribute)
        return getattr(import_module(self._name, __package__), attribute)


if TYPE_CHECKING:
    import torch

    from ..tensor import packing
    from ..tensor.codebooks import levels
    from . import decoding, encoding, rows
else:
    torch = _DeferredModule("torch")
    packing = _DeferredModule("..tensor.packing")
    levels = _DeferredModule("..tensor.codebooks.levels")
    decoding = _DeferredModule(".decoding")
    encoding = _DeferredModule(".encoding")
    rows = _DeferredModule(".rows")
