"""Imports a private copy of a model's files, for which transformers still has its old names.

The copy lives under a package name of its own, and only its import statements are changed. transformers is left
as it is, and so is the copy that a load without this package gets.
"""

import ast
import builtins
import hashlib
import importlib
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import CodeType, ModuleType

from transformers.dynamic_module_utils import get_relative_import_files

from . import old_names
from .caches import REMOVED_CACHE_MEMBERS
from .code_names import names_in_file

_PREFIX = "transformers_modules_repaired_"
# Only code from before transformers 5.3 or so mentions any of these.
_SIGNS_OF_AGE = frozenset(
    {"cache_position", "rope_scaling", "rope_theta", "get_max_length", "_unmask_unattended", *REMOVED_CACHE_MEMBERS}
)
_supplied: dict[str, set[str]] = defaultdict(set)  # the old names that each private package was given


def needs_old_names(file: Path) -> bool:
    """Whether the file, or one that it imports, mentions a name that transformers has removed or changed."""
    names = names_in_file(file)
    if names & (old_names.REMOVED_NAMES | old_names.REMOVED_MODULES):
        return True
    return bool(names & _SIGNS_OF_AGE and names & old_names.changed_names().keys())


def import_with_old_names(file: Path) -> ModuleType:
    """Imports `file` as a module of a private package. Edited files are imported afresh."""
    sources = [file, *sorted(map(Path, get_relative_import_files(file)))]
    digest = hashlib.sha256(b"".join(bytes(source) + source.read_bytes() for source in sources))
    package = _PREFIX + digest.hexdigest()[:16]
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if package not in sys.modules:
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(file.parent)]
        sys.modules[package] = module_from_spec(spec)
    return importlib.import_module(f"{package}.{file.stem}")


def find_packages_imported_at_once(file: Path) -> set[str]:
    """The packages that a file imports as it is loaded, and not only inside its functions."""
    packages, nodes = set[str](), list[ast.AST]([ast.parse(file.read_bytes())])
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Import):
            packages.update(alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            packages.add((node.module or "").partition(".")[0])
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            nodes.extend(ast.iter_child_nodes(node))
    return packages


def supplied_names(cls: type) -> set[str]:
    """The old names that the files of a class have imported."""
    return _supplied.get(cls.__module__.partition(".")[0], set())


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_PREFIX) else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Skips the bytecode cache, which misses an edit that keeps a file's size within one second."""
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        supplied = _supplied[self.name.partition(".")[0]]
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": partial(_import, supplied)}
        super().exec_module(module)


def _import(
    supplied: set[str],
    name: str,
    globals: Mapping[str, object] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> ModuleType:
    if level or name.partition(".")[0] != "transformers":
        return builtins.__import__(name, globals, locals, fromlist, level)
    view = OldModule(name, supplied)
    return view if fromlist else OldModule("transformers", supplied)


class OldModule(ModuleType):
    """A module of transformers, with its old names as well as its present ones."""

    _module: ModuleType
    _supplied: set[str]

    def __init__(self, name: str, supplied: set[str]) -> None:
        super().__init__(name)
        try:
            module = importlib.import_module(name)
        except ImportError:
            if name not in old_names.REMOVED_MODULES:
                raise
            module = ModuleType(name)
        vars(self).update(_module=module, _supplied=supplied)

    def __getattr__(self, name: str) -> object:
        if name == "__all__":
            return getattr(self._module, name, [each for each in vars(self._module) if not each.startswith("_")])
        if name in old_names.changed_names():
            self._supplied.add(name)
            return old_names.changed_names()[name]
        if hasattr(self._module, name) or name.startswith("__"):
            found = getattr(self._module, name)
            is_submodule = isinstance(found, ModuleType) and found.__name__ == f"{self.__name__}.{name}"
            return OldModule(found.__name__, self._supplied) if is_submodule else found
        with suppress(ImportError):
            return OldModule(f"{self.__name__}.{name}", self._supplied)
        replacement = old_names.find_replacement(name)
        self._supplied.add(name)
        return replacement

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._module, name, value)
