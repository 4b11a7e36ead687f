"""The patches that let a repair come before the model is built. Each is a row of the table in `compat/patches.py`.

A load is repaired if it passes a `QuantConfig`, or reads a checkpoint that this package wrote.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path

from transformers import PretrainedConfig, PreTrainedModel, dynamic_module_utils
from transformers.models.auto import modeling_auto

from ...compat import patches
from ...config import QUANT_METHOD
from . import configs, imports, models
from .code_names import is_custom

_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder")
# Whether the file that transformers is about to import holds a config or a model that is to be repaired.
_is_wanted_repaired: ContextVar[bool] = ContextVar("is_wanted_repaired", default=False)


def register() -> None:
    for auto_class in vars(modeling_auto).values():  # each has a copy of the base class's method
        if (
            isinstance(auto_class, type)
            and hasattr(auto_class, "_model_mapping")
            and "from_pretrained" in vars(auto_class)
        ):
            patches.wrap("remote_auto_load", _load_with_auto_class, owner=auto_class)
    patches.wrap("remote_config_class", _fetch_class)
    patches.wrap("remote_model_class", _fetch_class)
    patches.wrap("remote_registration", _register_unless_repaired)
    patches.wrap("remote_requirements", _list_requirements)
    patches.wrap("remote_import", _import_class)
    patches.wrap("remote_direct_load", _load_with_model_class)
    patches.wrap("remote_submodel", _init_model)
    patches.wrap("remote_subconfig", configs.init_config)


def _load_with_auto_class(load: Callable[..., object], cls: type, *args: object, **kwargs: object) -> object:
    """The config's code is fetched first, by a call that is not shown `quantization_config`."""
    with models.repairing() if _passes_our_config(kwargs) else nullcontext():
        return load(cls, *args, **kwargs)


def _fetch_class(fetch: Callable[..., type], reference: str, source: object, *args: object, **kwargs: object) -> type:
    if not (models.is_repairing.get() or _is_our_checkpoint(source, kwargs)):
        return fetch(reference, source, *args, **kwargs)
    token = _is_wanted_repaired.set(True)
    try:
        cls = fetch(reference, source, *args, **kwargs)
    finally:
        _is_wanted_repaired.reset(token)
    if issubclass(cls, PreTrainedModel) and is_custom(cls):
        return models.repair_model_class(cls)
    return configs.repair_config_class(cls) if issubclass(cls, PretrainedConfig) else cls


def _register_unless_repaired(
    register: Callable[..., None], mapping: object, key: type, value: object, *args: object, **kwargs: object
) -> None:
    if not models.is_repaired(value):
        register(mapping, key, value, *args, **kwargs)


def _list_requirements(list_imports: Callable[[str], list[str]], filename: str) -> list[str]:
    """Leaves out a package that only some function imports. It may not work with this transformers at all."""
    packages = list_imports(filename)
    if not _is_wanted_repaired.get():
        return packages
    needed = imports.find_packages_imported_at_once(Path(filename))
    return [package for package in packages if package in needed]


def _import_class(import_as_usual: Callable[..., type], name: str, module_path: str, **options: object) -> type:
    """Gives a file its old names if its class is to be repaired, or if it is no model and cannot be imported without.

    A model is left to fail in that case, because without the other repairs it could give wrong numbers.
    """
    file = Path(dynamic_module_utils.HF_MODULES_CACHE, module_path)
    is_wanted = _is_wanted_repaired.get()
    if is_wanted and imports.needs_old_names(file):
        return getattr(imports.import_with_old_names(file), name)
    try:
        return import_as_usual(name, module_path, **options)
    except ImportError as error:
        if not (error.name or "").startswith("transformers"):
            raise
        cls = getattr(imports.import_with_old_names(file), name)
        if is_wanted or not issubclass(cls, PreTrainedModel):
            return cls
        raise


def _load_with_model_class(load: Callable[..., object], cls: type, *args: object, **kwargs: object) -> object:
    """Serves a custom class that the user has imported, or that an Auto class has met before."""
    if not is_custom(cls):
        return load(cls, *args, **kwargs)
    was_repaired = models.is_repaired(cls)
    if not was_repaired:
        source = args[0] if args else kwargs.get("pretrained_model_name_or_path")
        has_config = isinstance(kwargs.get("config"), PretrainedConfig)
        if not (_passes_our_config(kwargs) or (not has_config and _is_our_checkpoint(source, kwargs, may_fetch=True))):
            return load(cls, *args, **kwargs)
    patches.require("remote_build")
    patches.require("remote_unsaved_tensors")
    patches.require("remote_unsaved_tensors_4")
    return load(cls if was_repaired else _repair_known_class(cls), *args, **kwargs)


def _repair_known_class(cls: type[PreTrainedModel]) -> type[PreTrainedModel]:
    """Remote code that an earlier load has imported without its old names is imported again, with them."""
    if cls.__module__.partition(".")[0] == "transformers_modules":
        file = Path(inspect.getfile(cls))
        if imports.needs_old_names(file):
            repaired = models.repair_model_class(getattr(imports.import_with_old_names(file), cls.__name__))
            repaired._auto_class = cls._auto_class
            return repaired
    return models.repair_model_class(cls)


def _init_model(init: Callable[..., None], model: PreTrainedModel, *args: object, **kwargs: object) -> None:
    models.adopt_submodel(model, args[0] if args else kwargs.get("config"))
    init(model, *args, **kwargs)


def _passes_our_config(kwargs: Mapping[str, object]) -> bool:
    stored = getattr(kwargs.get("config"), "quantization_config", None)
    return _is_ours(kwargs.get("quantization_config")) or _is_ours(stored)


def _is_our_checkpoint(source: object, kwargs: Mapping[str, object], may_fetch: bool = False) -> bool:
    """Whether config.json names this package. If it cannot be read, transformers is left to say why."""
    options = {name: kwargs[name] for name in _HUB_OPTIONS if kwargs.get(name)}
    is_local = not may_fetch or bool(kwargs.get("local_files_only"))
    with suppress(OSError, ValueError):
        settings = PretrainedConfig.get_config_dict(source, local_files_only=is_local, **options)[0] if source else {}
        return _is_ours(settings.get("quantization_config"))
    return False


def _is_ours(settings: object) -> bool:
    method = settings.get("quant_method") if isinstance(settings, dict) else getattr(settings, "quant_method", None)
    return getattr(method, "value", method) == QUANT_METHOD
