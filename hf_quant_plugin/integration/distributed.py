"""Puts off transformers' sharding of a model until its weights are loaded and packed.

transformers shards the empty model, so a quantizer would see one rank's slice of each weight: too little for a
method that needs the whole matrix, or for calibration, and cut without regard to groups.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ..compat.call import current_call
from ..nn.shards import gather_shards

CAN_DEFER = hasattr(PreTrainedModel, "maybe_distribute_model")
_DEFERRED = "_hf_quant_plugin_sharding"


def register() -> None:
    if not CAN_DEFER:
        return
    stock = PreTrainedModel.maybe_distribute_model.__func__

    def maybe_distribute_model(cls: type, model: Any, *args: Any, **kwargs: Any) -> Any:
        if _DEFERRED not in vars(model):
            return stock(cls, model, *args, **kwargs)
        vars(model)[_DEFERRED] = partial(stock, cls, model, *args, **kwargs)
        return model

    PreTrainedModel.maybe_distribute_model = classmethod(maybe_distribute_model)


def is_requested() -> bool:
    """Whether the `from_pretrained` call in progress shards the model. It does not tell the quantizer."""
    return current_call().get("device_mesh") is not None


def defer(model: Any) -> None:
    vars(model)[_DEFERRED] = None


def deferred(model: Any) -> Callable[[], Any]:
    """The call that was put off."""
    return vars(model).pop(_DEFERRED)


def sizes(model: Any) -> dict[str, int]:
    """Each kind of parallelism that was asked for, by its option's name."""
    settings = vars(model.config.distributed_config)
    found = {name: size for name, size in settings.items() if name.endswith("_size") and (size or 1) > 1}
    return found | ({"ep_size": found.get("tp_size", 1)} if settings.get("enable_expert_parallel") else {})


def style_of(model: Any, name: str) -> str | None:
    """The tensor-parallel plan's rule for a module."""
    return model.tp_plan.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name))


def save_what_the_quantizer_gives(model: Any) -> None:
    """For FSDP, `save_pretrained` would take the state dict afresh, and so lose the layers' descriptors."""
    model.gather_sharded_state_dict_for_save = _gathered


def _gathered(model: Any, tensors: dict[str, Tensor], *args: Any, save_on_this_rank: bool = True) -> dict[str, Tensor]:
    gathered = ((name, gather_shards(tensor)) for name, tensor in tensors.items())
    return {name: tensor.cpu() for name, tensor in gathered if save_on_this_rank}
