"""Finds the files of another library's checkpoint that transformers does not look for."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import list_repo_files
from transformers.utils import cached_file

from ..compat.call import current_call
from ..formats.foreign import SIDE_FILES, Foreign, Settings, read_settings

_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")
_INDEX = ".safetensors.index.json"


def find(source: Any, name: str, **options: Any) -> Path | None:
    """A file of a folder or a Hub repository, if it has one."""
    quiet = dict.fromkeys(
        (f"_raise_exceptions_for_{fault}" for fault in ("missing_entries", "connection_errors", "gated_repo")), False
    )
    path = cached_file(str(source), name, **options, **quiet)
    return None if path is None else Path(path)


def _beside_model(call: Mapping[str, Any], name: str) -> Path | None:
    source = call.get("pretrained_model_name_or_path")
    if source is None or os.path.isfile(source):
        return None
    return find(source, name, **{option: call[option] for option in _OPTIONS if call.get(option)})


def source_options() -> dict[str, Any]:
    """What finds the model's other files later. The token is left out, as the model keeps these."""
    call = current_call()
    paths = {option: str(call[option]) for option in ("revision", "cache_dir", "subfolder") if call.get(option)}
    return {**paths, **{flag: True for flag in ("local_files_only", "trust_remote_code") if call.get(flag) is True}}


def side_settings() -> Settings | None:
    call = current_call()
    path = next(filter(None, (_beside_model(call, name) for name in SIDE_FILES)), None)
    return None if path is None else read_settings(path)


def _weights_among(names: list[str], foreign: Foreign) -> str | None:
    stems = (foreign.weights_name, f"gptq_model-{foreign.bits}bit-{foreign.group_size}g")
    expected = [f"{stem}{ending}" for ending in (_INDEX, ".safetensors", ".bin") for stem in stems if stem]
    if name := next((name for name in expected if name in names), None):
        return name
    indexes = [name for name in names if name.endswith(_INDEX)]
    choices = indexes or [name for name in names if name.endswith(".safetensors") and not name.startswith("adapter")]
    if len(choices) > 1:
        raise ValueError(
            f"This checkpoint has no model.safetensors, and several other weights files: {', '.join(sorted(choices))}. "
            'Name the right one as "transformers_weights" in config.json.'
        )
    return choices[0] if choices else None


def other_weights(foreign: Foreign) -> Path | None:
    """The weights file, or the index of several, of a checkpoint that does not use transformers' names."""
    call = current_call()
    if (config := _beside_model(call, "config.json")) is None:
        return None
    source = str(call["pretrained_model_name_or_path"])
    name = _weights_among(os.listdir(config.parent), foreign)
    if name is None and not os.path.isdir(source) and not call.get("local_files_only"):
        paths = map(PurePosixPath, list_repo_files(source, revision=call.get("revision"), token=call.get("token")))
        folder = PurePosixPath(call.get("subfolder") or "")
        name = _weights_among([path.name for path in paths if path.parent == folder], foreign)
    return None if name is None else _beside_model(call, name)
