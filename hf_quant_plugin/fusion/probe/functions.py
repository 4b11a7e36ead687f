"""Records which functions a module's code runs in a probe, and where it looked each of them up.

A fused module no longer calls those functions. So its plan holds only while the names lead to the same functions,
and a function that was put there from outside the model ends the probe: it may be there for its side effects, or
treat real values in a way that made-up ones do not show.
"""

import ast
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

from torch import Tensor, nn

from ...nn.layer import QuantLayer
from ..dependencies import ABSENT, Dependencies
from ..modules import is_adapted, is_config, original_class, own_attributes, walk

_OUR_PACKAGE = __name__.partition(".")[0]
# Any model's code may call these. transformers wraps some of its own functions with the last two.
_LIBRARIES = (sys.stdlib_module_names - {"unittest"}) | {
    _OUR_PACKAGE,
    "torch",
    "transformers",
    "huggingface_hub",
    "kernels",
}
_CONSTANTS = (bool, int, float, str, type(None))


class ReplacedFunction(BaseException):
    """Stops a probe before it runs a replacement. This is not an `Exception`, so that the code cannot catch it."""


class _Lookup(NamedTuple):
    place: object  # a dict of globals, or the owner of an attribute
    name: str
    value: object  # for a dict of functions, a copy

    def read(self) -> object:
        return self.place.get(self.name, ABSENT) if type(self.place) is dict else getattr(self.place, self.name, ABSENT)


class FunctionRecorder:
    """Follows the Python calls of one thread, while it probes `module`."""

    def __init__(self, module: nn.Module) -> None:
        inside = [each for _, each in walk(module) if not isinstance(each, QuantLayer) and not is_adapted(each)]
        self._classes = list(dict.fromkeys(map(original_class, inside)))
        self._class_files = {base.__module__ for each in self._classes for base in each.__mro__}
        self._own_packages = {_package_of(name) for name in self._class_files}
        self._lookups: dict[tuple[int, str], _Lookup] = {}
        self._functions: dict[CodeType, tuple[FunctionType, str]] = {}  # each with the name that led to it
        self._entered: set[CodeType] = set()
        for kind in self._classes:
            self._note_class(kind, ("forward", "__call__"))
        for each in inside:
            for name, value in own_attributes(each).items():
                self._note_instance_attribute(name, value)

    @contextmanager
    def record(self) -> Iterator[None]:
        """Takes over the thread's profile function, so the thread must be the probe's own."""
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)

    def find_changed_name(self) -> str | None:
        """Returns a name that the code itself gave a new value while it ran."""
        return next((each.name for each in self._lookups.values() if not _collect([each]).hold()), None)

    def collect(self, with_constants: bool) -> Dependencies:
        """Returns what the code looked up, except for any name that it changed itself."""
        lookups = [each for each in self._lookups.values() if with_constants or not isinstance(each.value, _CONSTANTS)]
        return _collect([each for each in lookups if _collect([each]).hold()])

    def _on_event(self, frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        if event != "call" or code in self._entered:
            return
        if code in self._functions:
            function, label = self._functions[code]
            if not self._is_trusted(_file_of(function)):
                raise ReplacedFunction(f"{label} was replaced by {_file_of(function)}.{code.co_name}")
        if self._is_model_code(frame.f_globals.get("__name__", "")):
            self._entered.add(code)
            self._note_frame(frame)

    def _is_trusted(self, file: str) -> bool:
        """Whether a file is the model's own, or part of a library that the model's own files import."""
        package = _package_of(file)
        if package in _LIBRARIES or package in self._own_packages:
            return True
        return any(package in _packages_imported_by(each) for each in self._class_files if self._is_model_code(each))

    def _is_model_code(self, file: str) -> bool:
        """Whether a file may hold a part of the formula, and so the names that it looks up matter."""
        package = _package_of(file)
        if package == "torch":
            return file.startswith("torch.nn.modules.") and file != nn.Module.__module__
        return package == "transformers" or (package in self._own_packages and package not in _LIBRARIES)

    def _note_frame(self, frame: FrameType) -> None:
        """Notes each name in a function's code, in every place where the code may look it up."""
        code = frame.f_code
        names = code.co_names
        if code in self._functions:  # reloading a file in a notebook swaps the code of its functions in place
            self._add(self._functions[code][0], "__code__", code)
        for name in names:
            if name in frame.f_globals:
                self._note(frame.f_globals, name, name, names)
        for name in code.co_freevars:
            self._follow(frame.f_locals.get(name), name, names)
        for kind in self._classes:
            self._note_class(kind, names)
        for name in names:
            if callable(getattr(Tensor, name, None)):
                self._note(Tensor, name, f"Tensor.{name}", ())

    def _note_instance_attribute(self, name: str, value: object) -> None:
        """The guard watches a module's attributes themselves. This notes the code that they lead to."""
        self._note_functions(value, name)
        kind: type = type(value)
        if _package_of(kind.__module__) not in _LIBRARIES and not is_config(value) and kind not in self._classes:
            self._classes.append(kind)

    def _note_class(self, kind: type, names: tuple[str, ...]) -> None:
        for name in names:
            defining = [base for base in kind.__mro__ if name in vars(base) and base is not object]
            if name not in ("forward", "__call__") and defining == [nn.Module]:
                continue  # a method such as `to`, whose name the code uses for a tensor's
            # `super()` reaches the bases, and the class itself may be given a method that it now inherits.
            for owner in (kind, *(base for base in defining if base is not nn.Module)) if defining else ():
                self._note(owner, name, f"{owner.__name__}.{name}", ())

    def _note(self, place: object, name: str, label: str, names: tuple[str, ...]) -> None:
        """Notes one name, and the `names` that can be looked up in turn on its value."""
        lookup = _Lookup(place, name, None)
        value = lookup.read()
        # A descriptor may make a new object each time that it is read, which would never equal an earlier one.
        is_stable = value is lookup.read() or isinstance(value, MethodType)
        if isinstance(value, dict):
            if any(map(callable, dict.values(value))):
                self._add(place, name, dict(dict.items(value)))
        elif is_stable and (callable(value) or isinstance(value, (ModuleType, Mapping, property, *_CONSTANTS))):
            self._add(place, name, value)
        self._follow(value, label, names)

    def _follow(self, value: object, label: str, names: tuple[str, ...]) -> None:
        if isinstance(value, ModuleType):
            for name in (each for each in names if each in vars(value)):
                others = tuple(each for each in names if each != name)
                self._note(vars(value), name, f"{value.__name__}.{name}", others)
        elif isinstance(value, type):
            self._note_class(value, names)
        elif isinstance(value, dict):
            for key, entry in list(dict.items(value)):
                self._note_functions(entry, f"the registered function {key!r}")
        elif isinstance(value, Mapping) and self._is_model_code(type(value).__module__):
            self._note_registry(value, names)
        else:
            self._note_functions(value, label)

    def _note_registry(self, registry: Mapping[object, object], names: tuple[str, ...]) -> None:
        """A registry, such as `AttentionInterface`, keeps its functions in dicts on itself and on its class."""
        self._note_class(type(registry), (*names, "__getitem__"))
        for name, value in inspect.getmembers(registry, lambda each: isinstance(each, dict)):
            if not name.startswith("__"):
                self._add(registry, name, dict(value))
                self._follow(value, name, ())

    def _note_functions(self, value: object, label: str) -> None:
        for function in _unwrap(value):
            self._functions.setdefault(function.__code__, (function, label))

    def _add(self, place: object, name: str, value: object) -> None:
        self._lookups.setdefault((id(place), name), _Lookup(place, name, value))


def _collect(lookups: list[_Lookup]) -> Dependencies:
    dependencies = Dependencies()
    for place, name, value in sorted(lookups, key=lambda each: type(each.place) is dict):
        if type(place) is dict:
            dependencies.namespaces.append(place)
            dependencies.keys.append(name)
        else:
            dependencies.owners.append(place)
            dependencies.attributes.append(name)
        dependencies.values.append(value)
    return dependencies


def _unwrap(value: object) -> Iterator[FunctionType]:
    """Yields the Python functions that calling `value` runs: its own, and those that it wraps."""
    if isinstance(value, MethodType):
        yield from _unwrap(value.__func__)
    elif isinstance(value, partial):
        yield from _unwrap(value.func)
    elif isinstance(value, property):
        yield from _unwrap(value.fget)
    elif callable(value) and not isinstance(value, type):
        function = value.forward if isinstance(value, nn.Module) else value
        function = getattr(function, "__func__", function) if isinstance(function, MethodType) else function
        if not isinstance(function, FunctionType):
            function = type(value).__call__
        if isinstance(function, FunctionType):
            yield function
        yield from _unwrap(getattr(value, "__dict__", {}).get("__wrapped__"))


def _file_of(function: FunctionType) -> str:
    """Returns the name of the Python module that defines a function. `__module__` would do, but wrappers copy it."""
    return function.__globals__.get("__name__", "")


def _package_of(file: str) -> str:
    return file.partition(".")[0]


@cache
def _packages_imported_by(file: str) -> frozenset[str]:
    try:
        nodes = list(ast.walk(ast.parse(inspect.getsource(sys.modules[file]))))
    except (KeyError, OSError, SyntaxError, TypeError):  # it has no source, as in a notebook
        return frozenset()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return frozenset(map(_package_of, names))
