"""Tells from the call stack whose code is touching a weight.

Hooks could tell too, but they would cost time on every call. This is asked only when a weight's values are used.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from torch import nn

# These pass calls on, and edit no weight of their own accord.
_LIBRARIES = frozenset({"torch", "transformers", "accelerate", "contextlib", __name__.partition(".")[0]})


@dataclass(frozen=True)
class ModelCode:
    """The classes that a model was built from. They are kept by name, so that the model can still be pickled."""

    classes: frozenset[tuple[str, str]] = frozenset()  # each one's Python module and name

    @staticmethod
    def of(model: nn.Module) -> "ModelCode":
        classes = {base for module in model.modules() for base in type(module).__mro__}
        return ModelCode(frozenset(map(_name_of, classes)))

    def is_calling(self) -> bool:
        """Whether the model's own `forward` or `train` has led here, with nobody else's code in between.

        A module that wraps the model is somebody else's code, and so are a hook and an adapter.
        """
        packages = {_package_of(python_module) for python_module, _ in self.classes}
        for frame in _frames():
            python_module = frame.f_globals.get("__name__", "")
            if python_module.partition(".")[0] not in _LIBRARIES and _package_of(python_module) not in packages:
                return False
            if (module := _running_module(frame)) is not None and not python_module.startswith("torch."):
                return _name_of(type(module)) in self.classes
        return False


def model_is_running() -> bool:
    """Whether the `forward` or `train` of any module is on the stack."""
    return any(_running_module(frame) is not None for frame in _frames())


def _name_of(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__name__


def _package_of(python_module: str) -> str:
    """A model's helper functions may be in other files beside its classes."""
    return python_module.rpartition(".")[0] or python_module


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _running_module(frame: FrameType) -> nn.Module | None:
    owner = frame.f_locals.get("self") if frame.f_code.co_name in ("forward", "train") else None
    return owner if isinstance(owner, nn.Module) else None
