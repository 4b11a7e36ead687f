"""Finds the files beside a model that transformers does not look for."""

import os
from pathlib import Path, PurePosixPath

from huggingface_hub import list_repo_files
from transformers.utils import cached_file

from ..compat.call import Request
from ..formats.foreign import SIDE_FILES
from ..formats.settings import Foreign, Settings, read_settings

_INDEX = ".safetensors.index.json"
_QUIETLY = {f"_raise_exceptions_for_{fault}": False for fault in ("missing_entries", "connection_errors", "gated_repo")}


def find(source: str | os.PathLike[str], name: str, **hub_options: object) -> Path | None:
    """The file called `name` in a folder or a Hub repository, if it has one."""
    path = cached_file(str(source), name, **hub_options, **_QUIETLY)
    return None if path is None else Path(path)


def _find_beside_model(request: Request, name: str) -> Path | None:
    if request.source is None or os.path.isfile(request.source):
        return None
    options = {option: value for option, value in request.hub_options.items() if option != "trust_remote_code"}
    return find(request.source, name, **options)


def source_options(request: Request) -> dict[str, str | bool]:
    """The options that will find the model's other files later. The model keeps them, so the token is left out."""
    given = request.hub_options
    paths: dict[str, str] = {
        option: str(given[option]) for option in ("revision", "cache_dir", "subfolder") if option in given
    }
    flags = {flag: True for flag in ("local_files_only", "trust_remote_code") if given.get(flag) is True}
    return {**paths, **flags}


def side_settings(request: Request) -> Settings | None:
    """The settings that another library has saved in a file of its own, beside config.json."""
    for name in SIDE_FILES:
        if path := _find_beside_model(request, name):
            return read_settings(path)
    return None


def other_weights(request: Request, foreign: Foreign) -> Path | None:
    """The weights file, or the index of several, of a checkpoint that does not use transformers' file names."""
    config = _find_beside_model(request, "config.json")
    if config is None or request.source is None:
        return None
    name = _choose_weights_file(os.listdir(config.parent), foreign)
    options = request.hub_options
    if name is None and not os.path.isdir(request.source) and not options.get("local_files_only"):
        listed = list_repo_files(request.source, revision=options.get("revision"), token=options.get("token"))
        folder = PurePosixPath(options.get("subfolder", ""))
        name = _choose_weights_file(
            [path.name for path in map(PurePosixPath, listed) if path.parent == folder], foreign
        )
    return None if name is None else _find_beside_model(request, name)


def _choose_weights_file(names: list[str], foreign: Foreign) -> str | None:
    """Prefers the name that the settings give, then AutoGPTQ's default name, and then the only candidate."""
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
