"""Reads the arguments of the `from_pretrained` or `save_pretrained` call in progress.

No release gives a quantizer these arguments, and transformers 4 does not give it the checkpoint's files either.
A checkpoint has to be checked before memory is allocated for it, so they are read from the caller's stack frame.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor

from ..log import warn_once
from . import patches

_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "trust_remote_code")


@dataclass(frozen=True)
class Request:
    """The arguments of one call of `from_pretrained`."""

    source: str | None = None  # the folder or repository
    files: Sequence[str] = ()
    state_dict: Mapping[str, Tensor] | None = None  # given in place of files
    key_mapping: dict[str, str] | None = None
    ignore_mismatched_sizes: bool = False
    is_distributed: bool = False
    max_memory: Mapping[int | str, int | str] | None = None
    offload_folder: str | os.PathLike[str] | None = None
    hub_options: dict[str, Any] = field(default_factory=dict)  # for finding other files beside the model


def _running_calls(function: str) -> Iterator[FrameType]:
    """The frames of this thread's running calls of any function with that name, from the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_name == function:
            yield frame
        frame = frame.f_back


def _find_call(key: str) -> Mapping[str, Any] | None:
    """The variables of the innermost running call of a patch's target, if it has all those that the patch lists."""
    patch = patches.PATCHES[key]
    for frame in _running_calls(patch.target.rpartition(".")[2]):
        if {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}.issuperset(patch.names):
            return frame.f_locals
    return None


def current_call() -> Mapping[str, Any] | None:
    """The variables of the model's `from_pretrained` call in progress, or None if there is none to be found."""
    return _find_call("load_arguments")


def require_call() -> None:
    """Raises if the call's arguments cannot be read. This is for a load that would otherwise ignore one of them."""
    if current_call() is None:
        raise RuntimeError(patches.describe_loss("load_arguments"))


def current_request(files: Sequence[str] | None = None) -> Request:
    """The arguments of the call in progress. `files` are those that transformers 5 passes to the quantizer."""
    call = current_call()
    if call is None:
        warn_once(patches.describe_loss("load_arguments"))
        return Request(files=files or (), hub_options={"local_files_only": True})  # as the caller may have asked
    source = call.get("pretrained_model_name_or_path")
    return Request(
        source=None if source is None else str(source),
        files=files or call.get("checkpoint_files") or (),
        state_dict=call.get("state_dict"),
        key_mapping=call.get("key_mapping"),
        ignore_mismatched_sizes=bool(call.get("ignore_mismatched_sizes")),
        is_distributed=call.get("device_mesh") is not None,
        max_memory=call.get("max_memory"),
        offload_folder=call.get("offload_folder"),
        hub_options={name: call[name] for name in _HUB_OPTIONS if call.get(name)},
    )


def auto_class_options() -> Mapping[str, object]:
    """The keyword arguments of the auto class's `from_pretrained` call in progress, if there is one."""
    return (_find_call("auto_arguments") or {}).get("kwargs_orig", {})


def passed_quantization_configs() -> list[object]:
    """The `quantization_config` that a model's `from_pretrained` call in progress was given, and that of an auto
    class's. Both hide it from the config while they build that."""
    of_model = current_call() or {}
    of_auto_class = auto_class_options()
    return [of_model.get("quantization_config"), of_auto_class.get("quantization_config")]


def adapter_being_loaded() -> str | None:
    """The folder or repository of the adapter for which the model's `from_pretrained` call loads a base."""
    call = _find_call("adapter_folder") if patches.check("adapter_folder") else None
    return (call or {}).get("_adapter_model_path")


def peft_config_being_loaded() -> object:
    """The config of the adapter for which a call of `AutoPeftModel.from_pretrained` loads a base."""
    call = _find_call("peft_auto_base") if "peft.auto" in sys.modules and patches.check("peft_auto_base") else None
    return (call or {}).get("peft_config")


def folder_being_saved() -> str | None:
    """The folder that the `save_pretrained` call in progress writes to. Warns if it cannot be found."""
    call = _find_call("save_folder")
    if call is None:
        warn_once(patches.describe_loss("save_folder"))
        return None
    return os.fspath(call["save_directory"])
