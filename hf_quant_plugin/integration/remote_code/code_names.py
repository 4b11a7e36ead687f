"""Tells which release of transformers some code was written for, by the names that it uses."""

import inspect
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType

from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.dynamic_module_utils import get_relative_import_files


def is_custom(definition: object) -> bool:
    """Whether a class or function was defined outside transformers, torch and this package."""
    package = str(getattr(definition, "__module__", "")).partition(".")[0]
    return package not in ("transformers", "torch", "builtins", "abc", "typing", __name__.partition(".")[0])


def find_own_method(cls: type, name: str) -> object | None:
    """The method of that name that custom code defines for `cls`, or None if it has only transformers'."""
    owners = (base for base in cls.__mro__ if name in vars(base) and "_original_class" not in vars(base))
    owner = next((base for base in owners if not base.__module__.startswith(__package__ or "")), None)
    return getattr(owner, name) if owner is not None and is_custom(owner) else None


def parameter_names(function: object) -> frozenset[str]:
    """The names of a function's parameters, or none if it is not a function."""
    return frozenset(inspect.signature(function).parameters) if callable(function) else frozenset()


def names_in_function(function: object) -> set[str]:
    """The variables, attributes and strings that a function mentions. Comments do not count."""
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    return set() if code is None else set(_names_in_code(code))


def names_in_file(file: Path) -> frozenset[str]:
    """The same for a source file, and the files that it imports from its own folder."""
    files = [file, *map(Path, get_relative_import_files(file))]
    return frozenset().union(*(_names_in_source(each.read_bytes()) for each in files if each.is_file()))


def names_in_class(cls: type) -> frozenset[str]:
    """The same for the modules that define the custom part of a class."""
    names: set[str] = set()
    for base in filter(is_custom, cls.__mro__):
        if file := _source_file(base):
            names |= _names_in_source(file.read_bytes())
        else:
            names.update(*map(names_in_function, vars(base).values()))
    return frozenset(names)


def names_in_calls(model: nn.Module) -> set[str]:
    """The same for the methods that run when this very model generates, apart from the library's submodules."""
    classes = {base for module in model.modules() if is_custom(type(module)) for base in type(module).__mro__}
    classes -= {*PreTrainedModel.__mro__, GenerationMixin}
    own = (cls for cls in classes if not cls.__module__.startswith(__package__ or ""))
    methods = (vars(cls).get(name) for cls in own for name in ("forward", "prepare_inputs_for_generation"))
    return set().union(*map(names_in_function, methods))


def settings_read_by(cls: type) -> set[str]:
    """The attributes of `config` that the modules of a class read."""
    sources = (file.read_bytes() for base in filter(is_custom, cls.__mro__) if (file := _source_file(base)))
    return {name.decode() for source in sources for name in re.findall(rb"\bconfig\.(\w+)", source)}


def _source_file(cls: type) -> Path | None:
    """None for a class that was defined in a notebook."""
    file = Path(getattr(sys.modules.get(cls.__module__), "__file__", None) or "")
    return file if file.suffix == ".py" and file.is_file() else None


@cache
def _names_in_source(source: bytes) -> frozenset[str]:
    return frozenset(_names_in_code(compile(source, "<remote code>", "exec", dont_inherit=True)))


def _names_in_code(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_varnames)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in_code(constant)
        else:  # the keywords of a call are one tuple
            strings = constant if isinstance(constant, tuple) else [constant]
            yield from (string for string in strings if isinstance(string, str) and string.isidentifier())
