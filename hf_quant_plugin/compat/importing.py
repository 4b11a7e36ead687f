"""Runs a function once another package is imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


class _ImportWatcher:
    """An entry of `sys.meta_path`. It lets the other finders find one module, and runs an action after it loads."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name = name
        self.action = action
        self.is_searching = False

    def find_spec(self, name: str, *args: object, **kwargs: object) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True  # the search below comes back to this finder
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve other modules too
                    self.action()

            spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Runs `action` now if the package is already imported, and otherwise as soon as it is."""
    if sys.modules.get(name) is not None:
        action()
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, action))
