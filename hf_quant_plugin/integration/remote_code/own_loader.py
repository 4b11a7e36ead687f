"""Loads a model whose class has a `from_pretrained` of its own.

Such a method was written before this package. It may take any `quantization_config` for its own, or build the
model and read the weights itself, in which case no quantizer would ever run.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial

from transformers import PretrainedConfig, PreTrainedModel

_SETTINGS = "quantization_config"
_LOADER_OPTIONS = ("dtype", "torch_dtype", "device_map", "max_memory", "offload_folder")
_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "trust_remote_code")


@dataclass
class _Call:
    """One call of the model's own loader, with the settings that it is not shown."""

    cls: type
    source: object
    passed: object  # the `quantization_config` argument
    stored: object  # that of the checkpoint
    reached_library: bool = False
    init_args: tuple[object, ...] = ()
    init_kwargs: Mapping[str, object] = field(default_factory=dict)


class _ReadsPackedFile(BaseException):
    """Stops a loader that is about to read a quantized checkpoint itself. Its `except Exception` must not catch it."""


_current: ContextVar[_Call | None] = ContextVar("own_loader_call", default=None)


def load_with_own_loader(
    cls: type[PreTrainedModel], loader: Callable[..., object], source: object, *args: object, **kwargs: object
) -> object:
    """Calls `loader` as if nothing were quantized. If it does not go on to the library's loader, this does."""
    passed, stored = kwargs.pop(_SETTINGS, None), None
    if isinstance(config := kwargs.get("config"), PretrainedConfig):
        kwargs["config"] = copy.deepcopy(config)
        stored = vars(kwargs["config"]).pop(_SETTINGS, None)
    call = _Call(cls, source, passed, stored)
    token = _current.set(call)
    try:
        model = None
        with suppress(_ReadsPackedFile):
            model = loader(source, *args, **kwargs)
        if call.reached_library or (passed is None and stored is None):
            return model
        return _load_with_library(call, model, kwargs)
    finally:
        _current.reset(token)


def _load_with_library(call: _Call, model: object, kwargs: Mapping[str, object]) -> object:
    """Builds the model as its own loader did. The weights are those of `model`, or else those of the checkpoint."""
    call.reached_library = True
    options = {name: kwargs[name] for name in (*_LOADER_OPTIONS, *_HUB_OPTIONS) if name in kwargs}
    options |= {_SETTINGS: call.passed, **call.init_kwargs}
    config = options.pop("config", None) or call.init_args[0]
    load = partial(PreTrainedModel.from_pretrained.__func__, call.cls, config=config, **options)
    if isinstance(model, PreTrainedModel):
        return load(None, *call.init_args[1:], state_dict=model.state_dict())
    vars(config)[_SETTINGS] = call.stored
    return load(call.source, *call.init_args[1:])


def restore_hidden_settings(cls: type, kwargs: dict[str, object]) -> None:
    """Puts the settings back into the arguments with which the model's loader has called the library's."""
    call = _current.get()
    if call is None or call.reached_library or cls is not call.cls:
        return
    call.reached_library = True
    if call.passed is not None:
        kwargs[_SETTINGS] = call.passed
    if call.stored is not None and isinstance(kwargs.get("config"), PretrainedConfig):
        vars(kwargs["config"])[_SETTINGS] = call.stored


def note_construction(cls: type, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
    """Records how the model's loader builds the model, if it does so itself."""
    call = _current.get()
    if call is None or cls is not call.cls:
        return
    if call.reached_library:
        if call.init_args:  # a load from tensors has no name, and the tokenizer is found by that name
            args[0].name_or_path = call.source  # type: ignore[attr-defined]
        return
    call.init_args, call.init_kwargs = args, kwargs
    if call.stored is not None:
        raise _ReadsPackedFile
