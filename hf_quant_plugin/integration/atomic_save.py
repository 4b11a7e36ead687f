"""Makes `save_pretrained` all or nothing, for a quantized model and for an adapter on one.

transformers and PEFT write their files one at a time, and the config is not the last. So they are given a hidden
draft to write to, which is then published in one step. Saves of other models pass through.
"""

import math
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from inspect import BoundArguments, signature
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import PreTrainedModel

from .. import atomic
from ..compat import patches
from ..config import QuantConfig
from ..formats.foreign import read_settings
from ..log import warn_once
from ..nn.layer import QuantLayer
from . import instructions
from .remote_code import copy_remote_code

if TYPE_CHECKING:
    from peft import PeftModel

# Files whose names match one pattern, with the same text in its group, are forms of the same weights.
_MODEL_WEIGHTS = (
    re.compile(r"model(\.[^/]+?|)(?:-\d{5}-of-\d{5})?\.safetensors"),  # the group is the variant
    re.compile(r"model\.safetensors\.index(\.[^/]+|)\.json"),
)
_ADAPTER_WEIGHTS = re.compile(r"(.*/|)adapter_model\.(?:safetensors|bin)")  # the group is the adapter's folder


def register() -> None:
    patches.wrap("atomic_save", save_model)


def save_model(original: Callable[..., None], model: PreTrainedModel, *args: object, **kwargs: object) -> None:
    """Stands in for `PreTrainedModel.save_pretrained`."""
    quantizer = getattr(model, "hf_quantizer", None)
    if not isinstance(getattr(quantizer, "quantization_config", None), QuantConfig):
        return original(model, *args, **kwargs)
    call = signature(original).bind(model, *args, **kwargs)
    if os.path.isfile(call.arguments["save_directory"]):
        return original(model, *args, **kwargs)  # for its message
    if call.arguments.get("distributed_checkpoint"):
        raise ValueError("A distributed checkpoint cannot describe packed layers. Leave out distributed_checkpoint.")

    is_main_process = call.arguments.get("is_main_process", True)
    knows_ranks = hasattr(model, "should_save_on_this_rank")
    if model.should_save_on_this_rank(is_main_process) if knows_ranks else is_main_process:
        _save_through_draft(original, call, model)
    elif knows_ranks:
        original(model, *args, **kwargs)  # it takes part in gathering the weights, and writes no file
    else:
        # transformers 4 would write the weights from this rank too, straight into the folder.
        model.hf_quantizer.get_state_dict_and_metadata(model)
    if hasattr(model, "barrier_after_gathered_checkpoint_save"):
        # The ranks have met once already, but that was before the draft was published.
        model.barrier_after_gathered_checkpoint_save(getattr(model.config, "distributed_config", None))
    return None


def save_adapters(original: Callable[..., None], model: "PeftModel", *args: object, **kwargs: object) -> None:
    """Stands in for `PeftModel.save_pretrained`."""
    if not any(isinstance(module, QuantLayer) for module in model.modules()):
        return original(model, *args, **kwargs)
    call = signature(original).bind(model, *args, **kwargs)
    folder = Path(call.arguments["save_directory"])
    if folder.is_file() or not call.arguments.get("is_main_process", True):
        return original(model, *args, **kwargs)  # it writes no file
    with atomic.drafting(folder) as draft:
        with suppress(FileNotFoundError):  # PEFT adds to a card that it finds
            shutil.copyfile(folder / "README.md", draft / "README.md")
        call.arguments["save_directory"] = str(draft)
        original(*call.args, **call.kwargs)
        instructions.add_to_card(draft, instructions.adapter_loader_of(model.active_peft_config))
        _publish(draft, folder)
    return None


def find_superseded(written: Collection[str], present: Iterable[str]) -> list[str]:
    """Returns the files in `present` that are another form of weights in `written`: sharded otherwise, or not at all.

    If they stayed, a loader could prefer them.
    """
    replaced = {_identify_weights(name) for name in written} - {None}
    return [name for name in present if name not in written and _identify_weights(name) in replaced]


def _identify_weights(name: str) -> str | None:
    """Returns the same name for all the files of one set of weights, and None for any other file."""
    if match := _ADAPTER_WEIGHTS.fullmatch(name):
        return f"{match[1]}adapter"
    for pattern in _MODEL_WEIGHTS:
        if match := pattern.fullmatch(name):
            return f"model{match[1]}"
    return None


def _save_through_draft(original: Callable[..., None], call: BoundArguments, model: PreTrainedModel) -> None:
    given = os.fspath(call.arguments["save_directory"])
    folder = Path(given)
    with atomic.drafting(folder) as draft:
        call.arguments["save_directory"] = str(draft)
        copy_remote_code(model, draft)
        instructions.add_to_card(draft, _loader_of(model), earlier=folder)
        if call.arguments.get("push_to_hub"):
            with _publishing_before_upload(model, draft, folder):
                original(*call.args, **{"repo_id": given.split(os.sep)[-1], **call.kwargs})
        else:
            original(*call.args, **call.kwargs)
        if draft.exists():
            _publish(draft, folder)


def _loader_of(model: PreTrainedModel) -> dict[str, object]:
    """A model that was given an adapter by transformers saves only that."""
    if getattr(model, "_hf_peft_config_loaded", False):
        return instructions.adapter_loader_of(model.peft_config[model.active_adapters()[0]])
    return instructions.loader_of(model)


@contextmanager
def _publishing_before_upload(model: PreTrainedModel, draft: Path, folder: Path) -> Iterator[None]:
    """An upload is slow and may fail, which must not cost the local save."""
    upload, had_own = getattr(model, "_upload_modified_files", None), "_upload_modified_files" in vars(model)
    if upload is None:  # the draft is uploaded as it is, and published afterwards
        yield
        return

    def publish_and_upload(_: str, repo_id: str, timestamps: object, **options: object) -> object:
        written = os.listdir(draft)
        _publish(draft, folder)
        # A file is uploaded if it is newer than its entry here.
        not_to_upload = {name: math.inf for name in os.listdir(folder) if name not in written}
        return upload(str(folder), repo_id, not_to_upload, **options)

    model._upload_modified_files = publish_and_upload
    try:
        yield
    finally:
        del model._upload_modified_files
        if had_own:
            model._upload_modified_files = upload


def _publish(draft: Path, folder: Path) -> None:
    atomic.publish(draft, folder, partial(_find_obsolete, draft, folder))


def _find_obsolete(draft: Path, folder: Path) -> list[str]:
    written = atomic.list_files(draft)
    present = os.listdir(folder)
    for subfolder in {os.path.dirname(name) for name in written} - {""}:  # each adapter but the default has one
        present += [f"{subfolder}/{path.name}" for path in (folder / subfolder).glob("*")]
    obsolete = find_superseded(written, present)
    if "config.json" in written:
        _warn_of_other_weights(draft, folder, sorted(set(present) - {*written, *obsolete}))
    return obsolete


def _warn_of_other_weights(draft: Path, folder: Path, staying: Collection[str]) -> None:
    """Weights that are not ours to remove may share the config that is about to be replaced."""
    if "adapter_config.json" in staying:
        warn_once(
            f"{folder} also holds an adapter, which from_pretrained will apply to the model saved there. "
            "If that is not wanted, move adapter_config.json away."
        )
    others = [
        name
        for name in staying
        if name.startswith("pytorch_model") or any(pattern.fullmatch(name) for pattern in _MODEL_WEIGHTS)
    ]
    if others and _read_quantization(folder) != _read_quantization(draft):
        warn_once(
            f"{folder} also holds {others[0]}, which will no longer load: all the weights in a folder share one "
            "config.json, and this save changes its quantization_config. Keep each model in a folder of its own."
        )


def _read_quantization(folder: Path) -> object:
    try:
        return (read_settings(folder / "config.json") or {}).get("quantization_config")
    except ValueError:  # a damaged config is no reason to refuse the save that replaces it
        return None
