"""Puts off transformers' sharding of a model until its weights are loaded and packed.

transformers shards the empty model, so a quantizer would see one rank's slice of each weight. That is too little
for calibration, or for a method that needs the whole matrix, and it is cut without regard to groups.
"""

import re
from collections.abc import Callable
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel

from ..compat import patches
from ..nn.shards import gather_shards

CAN_DEFER = patches.is_present("defer_sharding")
_DEFERRED = "_hf_quant_plugin_sharding"  # an attribute of the model, which holds the call that was put off


def register() -> None:
    patches.wrap("defer_sharding", _shard_unless_deferred)


def _shard_unless_deferred(
    original: Callable[..., PreTrainedModel], cls: type, model: PreTrainedModel, *args: object, **kwargs: object
) -> PreTrainedModel:
    if _DEFERRED not in vars(model):
        return original(cls, model, *args, **kwargs)
    vars(model)[_DEFERRED] = partial(original, cls, model, *args, **kwargs)
    return model


def defer_sharding(model: PreTrainedModel) -> None:
    """Marks a model, so that transformers' call to shard it is kept and not run."""
    vars(model)[_DEFERRED] = None


def take_deferred_sharding(model: PreTrainedModel) -> Callable[[], object]:
    """Removes the mark, and gives the call that was put off."""
    return vars(model).pop(_DEFERRED)


def requested_sizes(model: PreTrainedModel) -> dict[str, int]:
    """The number of ranks for each kind of parallelism that was asked for, by the name of its option."""
    settings = vars(model.config.distributed_config)
    sizes = {name: size for name, size in settings.items() if name.endswith("_size") and (size or 1) > 1}
    if settings.get("enable_expert_parallel"):
        sizes["ep_size"] = sizes.get("tp_size", 1)
    return sizes


def style_of(model: PreTrainedModel, name: str) -> str | None:
    """The tensor-parallel plan's rule for the module called `name`."""
    return model.tp_plan.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name))


def keep_descriptors_on_save(model: PreTrainedModel) -> None:
    """Has `save_pretrained` gather the quantizer's state dict. Under FSDP2 it would take a fresh one."""
    model.gather_sharded_state_dict_for_save = _gather_state_dict


def _gather_state_dict(
    model: PreTrainedModel, tensors: dict[str, Tensor], *args: object, save_on_this_rank: bool = True
) -> dict[str, Tensor]:
    gathered = ((name, gather_shards(tensor)) for name, tensor in tensors.items())  # every rank takes part
    return {name: tensor.cpu() for name, tensor in gathered if save_on_this_rank}
