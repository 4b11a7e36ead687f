"""Repeats a GPU launch with little work on the host, which is what eager decoding waits for."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Parameter

from ..kernels import ops
from ..kernels.differentiation import is_transforming
from ..kernels.interface import BoundProducts

if TYPE_CHECKING:
    from .packed_module import PackedModule


class LastLaunch:
    """Remembers the last launch of some layers, and all that it depended on. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._last: tuple[list[object], BoundProducts | None] = ([], None)  # replaced whole, as threads share it

    def __reduce__(self) -> tuple[object, ...]:
        return LastLaunch, ()

    def run(self, x: Tensor, layers: Sequence["PackedModule"], activation: str | None = None) -> list[Tensor] | None:
        """Returns what `Backend.products` would, with each layer's `bias` parameter, or None if `ops` must do it.

        It is not for torch.compile to trace.
        """
        if type(x) is not Tensor or torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
            return None
        if torch._C._get_tracing_state() or is_transforming():
            return None
        key: list[object] = [x.shape, x.dtype, x.get_device(), activation]
        for layer in layers:
            key.append(layer.quant.gain)
            for tensor in layer._parameters.values():
                if tensor is None:
                    continue
                if type(tensor) is not Parameter:  # it is sharded, fake, or a replica's
                    return None
                key += (tensor.data_ptr(), tensor.nbytes, tensor.dtype)
        known, launch = self._last
        if key != known:
            launch = _bind(x, layers, activation)
            self._last = (key, launch)
        return launch(x) if launch else None


def _bind(x: Tensor, layers: Sequence["PackedModule"], activation: str | None) -> BoundProducts | None:
    biases: list[Tensor | None] = [layer._parameters.get("bias") for layer in layers]
    if not all(layer.is_plain for layer in layers):
        return None
    return ops.bind_products(x, [layer.resident() for layer in layers], biases, activation)
