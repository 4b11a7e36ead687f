"""Keeps the results of attention and of packed layers, as GPTQ runs the start of a block once for each stage."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..nn.layer import multiplying_with
from .store import Store, Stored


class Memo(TorchFunctionMode):
    """Both are pure functions, and are known by their arguments' values. A layer's weight must stay as it is."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.store = store
        self.results: dict[Hashable, tuple[Stored, tuple[int, ...]]] = {}

    @contextmanager
    def serving(self, layers: Iterable[Any]) -> Iterator[None]:
        def product(layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
            return self._result(type(layer).multiply, layer, x, bias)

        with self, multiplying_with({layer: partial(product, layer) for layer in layers}):
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.scaled_dot_product_attention:
            return self._result(function, *args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))

    def _result(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        values = (*args, *kwargs.values())
        if not all(value.is_cpu for value in values if isinstance(value, Tensor)):  # a GPU computes sooner than copies
            return function(*args, **kwargs)
        key = (function, *kwargs, *(_summary(value) if isinstance(value, Tensor) else value for value in values))
        if key not in self.results:
            result = function(*args, **kwargs)
            order = result.dim_order()  # the model's code may count on the layout
            self.results[key] = Stored(self.store, result.permute(order)), order
            return result
        held, order = self.results[key]
        return held.load(torch.device("cpu")).permute([order.index(dim) for dim in range(len(order))])


def _summary(tensor: Tensor) -> Hashable:
    """One sum of each row, with a weight of its own for each column, changes with any of the values."""
    weights = torch.arange(1, tensor.shape[-1] + 1, dtype=torch.float32, device="cpu").sin_()
    values = tensor.float()
    if not (sums := values @ weights).isfinite().all():  # as with a mask
        sums = values
    return tensor.shape, hashlib.sha256(sums.contiguous().numpy().tobytes()).digest()
