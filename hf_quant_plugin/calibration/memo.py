"""Saves GPTQ from repeating work, as it runs the start of a block once for each stage."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..nn.layer import QuantLayer, multiplying_with
from .store import Store, Stored


class _Result(NamedTuple):
    values: Stored  # permuted to be contiguous
    dim_order: tuple[int, ...]  # the original's layout, which the model's code may count on


class Memo(TorchFunctionMode):
    """Caches the outputs of attention and packed layers, keyed by a hash of their inputs.

    Clear `results` when a packed layer's weight changes.
    """

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.store = store
        self.results: dict[Hashable, _Result] = {}

    @contextmanager
    def serving(self, layers: Iterable[nn.Module]) -> Iterator[None]:
        """Uses the cache for attention, and for those of `layers` that are packed."""

        def multiply(layer: QuantLayer, x: Tensor, bias: Tensor | None) -> Tensor:
            return self._call_cached(type(layer).multiply, layer, x, bias)

        packed = [layer for layer in layers if isinstance(layer, QuantLayer)]
        with self, multiplying_with({layer: partial(multiply, layer) for layer in packed}):
            yield

    def __torch_function__(
        self,
        function: Callable[..., Tensor],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Tensor:
        if function is nn.functional.scaled_dot_product_attention:
            return self._call_cached(function, *args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))

    def _call_cached(self, function: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        values = (*args, *kwargs.values())
        if not all(value.is_cpu for value in values if isinstance(value, Tensor)):
            return function(*args, **kwargs)  # a GPU computes the result sooner than it could copy it
        key = (function, *kwargs, *(_hash_values(value) if isinstance(value, Tensor) else value for value in values))
        if key not in self.results:
            result = function(*args, **kwargs)
            order = result.dim_order()
            self.results[key] = _Result(Stored(self.store, result.permute(order)), order)
            return result
        held, order = self.results[key]
        return held.load(torch.device("cpu")).permute([order.index(dim) for dim in range(len(order))])


def _hash_values(tensor: Tensor) -> Hashable:
    """Hashes a weighted sum of each row, which is quicker than hashing every value and changes with any of them."""
    weights = torch.arange(1, tensor.shape[-1] + 1, dtype=torch.float32, device="cpu").sin_()
    values = tensor.float()
    sums = values @ weights
    hashed = sums if sums.isfinite().all() else values  # the sums of a mask overflow
    return tensor.shape, hashlib.sha256(hashed.contiguous().numpy().tobytes()).digest()
