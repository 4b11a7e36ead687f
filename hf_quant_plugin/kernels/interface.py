"""What a back end declares. ops.py gives the meaning of each operation."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..tensor.weight import QuantWeight
from .resident import Layout, ResidentWeight, to_stream

# Takes an input, weights, their biases, and the name of an activation or None.
Products = Callable[[Tensor, Sequence[ResidentWeight], Sequence[Tensor | None], str | None], list[Tensor]]
BoundProducts = Callable[[Tensor], list[Tensor]]
BindProducts = Callable[[Tensor, Sequence[ResidentWeight], Sequence[Tensor | None], str | None], BoundProducts | None]


@dataclass(frozen=True)
class Backend:
    """The kernels for one kind of device."""

    device_type: str | None  # None is any device
    is_on_device: Callable[[Tensor], bool]  # the same test for a tensor, which is quicker than naming its device
    codebooks: Collection[str]
    name: Callable[[torch.device, ResidentWeight | None], str]  # for `report`

    linear: Callable[[Tensor, ResidentWeight, Tensor | None, bool], Tensor]
    input_grad: Callable[[Tensor, ResidentWeight], Tensor]
    rows: Callable[[ResidentWeight, Tensor], Tensor]
    expert_linear: Callable[[Tensor, ResidentWeight, Tensor, int, bool], Tensor]

    # The rest is optional.
    unavailable: Callable[[], str | None] = lambda: None  # a warning that says why it cannot run here
    takes_shared_scales: bool = False
    layouts: Collection[Layout] = ()  # those that it reads beside a checkpoint's
    to_resident: Callable[[QuantWeight], ResidentWeight] = to_stream
    products: Products | None = None  # several layers that share an input, in one launch
    bind_products: BindProducts | None = None  # see `ops.bind_products`
    dequantize: Callable[[ResidentWeight, torch.dtype], Tensor] | None = None

    def refusal(self, weight: QuantWeight | ResidentWeight) -> str | None:
        """Returns the warning that says why this back end does not run a weight, or None if it does."""
        if weight.codebook not in self.codebooks:
            return f"no {self.device_type} kernel runs the {weight.codebook!r} codebook; {SLOW_PATH}"
        if weight.shares_scales and not self.takes_shared_scales:
            return f"no kernel runs groups that lie across outputs (HQQ's axis=0); {SLOW_PATH}"
        return self.unavailable()


SLOW_PATH = "using plain torch, which is slow."


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on the tensor's device is being recorded in a CUDA graph, so that no result can be read."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def root_cause(error: BaseException) -> str:
    """Says in one line why a kernel failed."""
    while error.__cause__:
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]  # a compiler's error starts with the source
    return f"{type(error).__name__}: {last_line[:200]}"
