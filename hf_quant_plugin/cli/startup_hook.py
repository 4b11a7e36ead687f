"""Imports hf_quant_plugin once transformers or PEFT reads a config that names it.

`hf-quant enable` copies this file into site-packages, where every Python process imports it as it starts.
`hf-quant enable --undo` removes it. So does deleting it together with the .pth file of the same name.
It imports nothing at start-up, and does nothing if the package is gone.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PACKAGE = "hf_quant_plugin"


def _import_if_named(settings: object) -> None:
    if _PACKAGE in sys.modules or _PACKAGE not in repr(settings):
        return
    import importlib.util

    if importlib.util.find_spec(_PACKAGE):
        importlib.import_module(_PACKAGE)


def _read_text(path: "str | None") -> str:
    try:
        with open(path or "", encoding="utf-8") as file:
            return file.read()
    except (OSError, ValueError):  # its own reader will say what is wrong
        return ""


def _watch(owner: object, name: str, read: "Callable[[Any], object]") -> None:
    """Looks at what a function or a method returns. One that a later release has renamed is left alone."""
    import functools

    member = vars(owner).get(name) if owner else None
    kind = type(member) if isinstance(member, classmethod | staticmethod) else None
    original: Any = getattr(member, "__func__", member)
    if not callable(original):
        return

    @functools.wraps(original)
    def watched(*args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        _import_if_named(read(result))
        return result

    setattr(owner, name, kind(watched) if kind else watched)


# For each module: the class that reads a config, if it is a class, its function, and how to read that one's result.
_READERS: "dict[str, tuple[str | None, str, Callable[[Any], object]]]" = {
    "transformers.configuration_utils": ("PretrainedConfig", "_dict_from_json_file", lambda settings: settings),
    "transformers.utils.peft_utils": (None, "find_adapter_config_file", _read_text),
    "peft.config": ("PeftConfigMixin", "from_json_file", lambda settings: settings),
}


class _Finder:
    """An entry of `sys.meta_path`. It has the other finders find a module, and watches its reader once it loads."""

    def find_spec(self, name: str, *args: "Any") -> "Any":
        if name not in _READERS:
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _Finder) and hasattr(each, "find_spec"))
        spec: Any = next(filter(None, (each.find_spec(name, *args) for each in others)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def execute_then_watch(module: "Any") -> None:
                execute(module)
                if module.__name__ == name:
                    owner, function, read = _READERS[name]
                    _watch(getattr(module, owner, None) if owner else module, function, read)

            spec.loader.exec_module = execute_then_watch
        return spec


def install() -> None:
    if not any(isinstance(each, _Finder) for each in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
