"""Checks that a block may call its mixture of experts as a plain function of the hidden states."""

import torch
from torch import Tensor, nn

from ..calls import Call, NotFusable
from ..plan import MixturePlan
from .copies import AttributeSnapshot
from .run import ProbeSettings
from .survey import copy_without_weights


def find_mixture(module: nn.Module, call: Call, settings: ProbeSettings) -> MixturePlan:
    if len(call.values) > 1:
        raise NotFusable("its mixture of experts takes more than the hidden states")
    copied, shape = copy_without_weights(module, settings.dtype), call.hidden.shape
    snapshot = AttributeSnapshot(copied)
    with torch.random.fork_rng([]):
        result = copied(torch.zeros(shape, dtype=settings.dtype))
    if snapshot.has_changed():
        raise NotFusable("its router keeps state between calls")
    output = result[0] if type(result) is tuple else result
    if type(output) is not Tensor or output.shape != shape:
        raise NotFusable("its mixture of experts changes the shape of the hidden states")
    return MixturePlan(len(result) if type(result) is tuple else None)
