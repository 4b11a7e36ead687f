"""Works out which dense tensors a checkpoint of our own must hold.

It was saved from a whole model, so more can be asked of it than of a published one, which may leave tensors out.
"""

import copy
import inspect
import re
from collections.abc import Collection, Mapping
from functools import cache, partial

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..compat.declarations import may_be_absent
from ..structure.roles import in_task_head
from .checks import missing_tensor


def check_complete(
    model: PreTrainedModel, declared: Mapping[str, Tensor], found: Collection[str], tied: Mapping[str, list[str]]
) -> None:
    """Raises if a parameter or a saved buffer is not `found`, and the checkpoint shows that it was once there."""
    in_saved_class = cache(partial(_tensors_of_saved_class, model))
    found_in_any_block = {_without_numbers(name) for name in found}
    is_same_release = getattr(model.config, "transformers_version", None) == transformers.__version__
    for name, tensor in declared.items():
        if not isinstance(tensor, Tensor) or any(alias in found for alias in tied.get(name, [name])):
            continue
        if may_be_absent(model, name):
            continue
        if _without_numbers(name) in found_in_any_block and not in_task_head(model, name):
            raise missing_tensor(name)
        if not isinstance(tensor, nn.Parameter) and not is_same_release:
            continue  # the release that saved it may not have saved this buffer
        if _rest_of_layer_is_found(model, name, found) or name in in_saved_class():
            raise missing_tensor(name)


def _without_numbers(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def _rest_of_layer_is_found(model: PreTrainedModel, name: str, found: Collection[str]) -> bool:
    """Whether the checkpoint has the weight or bias of this tensor's layer. A new task's head may share a name with
    the old one's and still differ from it, so heads do not count."""
    layer = name.rpartition(".")[0]
    return not in_task_head(model, name) and (f"{layer}.weight" in found or f"{layer}.bias" in found)


def _tensors_of_saved_class(model: PreTrainedModel) -> set[str]:
    """The names of the model's tensors that the class which saved the checkpoint has too. Empty if that is unknown."""
    saved_as = (model.config.architectures or [""])[0]
    if saved_as == type(model).__name__:
        return set(model.state_dict()) if _is_built_from_config_alone(type(model)) else set()
    saved_class = getattr(transformers, saved_as, None)
    if getattr(saved_class, "config_class", None) is not type(model.config):
        return set()
    if saved_class is None or not _is_built_from_config_alone(saved_class):
        return set()
    with torch.device("meta"):
        saved = saved_class(copy.deepcopy(model.config))
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    return {prefix + name for name in saved.base_model.state_dict()}


def _is_built_from_config_alone(model_class: type) -> bool:
    """Other arguments, such as `add_pooling_layer`, are not saved, and may add or remove tensors."""
    parameters = inspect.signature(model_class).parameters.values()
    return sum(each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters) == 1
