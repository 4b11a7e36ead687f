"""The base of every quantized layer. It makes a packed module answer as a dense one to torch and accelerate."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..kernels.resident import Layout, aligned, layout_of
from ..tensor.weight import TENSOR_NAMES
from . import editing, offload, state_dict
from .lazy_weight import LazyWeight
from .model_code import ModelCode
from .packed_module import PackedModule
from .shards import is_sharded

_REPLICA_ANCHOR = "replica_dtype_anchor"


class QuantLayer(PackedModule):
    """`convert.quantize_layer` mixes this into a dense layer's class."""

    @property
    def weight(self) -> Tensor:
        return LazyWeight.of(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._assign_weight(value)
            return
        if name in TENSOR_NAMES and vars(self).get("_is_replica"):
            self._hold_in_replica(name, value)
            return
        super().__setattr__(name, value)
        if name == offload.HOOK:
            self._adapt_to_hook(value)
        elif name == "qweight" and is_sharded(value) and layout_of(value) is Layout.TILES and not value.is_cpu:
            raise RuntimeError("Move a quantized model to its device with model.to(...) before fully_shard.")

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == offload.HOOK and not self.quant.loading:
            self.store(self.stored())

    def _hold_in_replica(self, name: str, value: Tensor) -> None:
        """DataParallel would make a plain attribute of it. It cuts its copies from one buffer, at any offset."""
        held: dict[str, Any] = {**self._parameters, name: aligned(value)}
        if name == "qweight":  # a replica lists no other parameter, so this would pass for the model's dtype
            held = {_REPLICA_ANCHOR: value.new_empty(0, dtype=self.quant.dtype), **held}
        self._parameters = held

    def _assign_weight(self, value: Tensor) -> None:
        """Another layer's weight ties the two, as it would dense layers. Any other value is an edit."""
        if isinstance(value, LazyWeight) and value.is_whole() and value.layer.transposed == self.transposed:
            self.tie_to(value.layer)
        else:
            editing.write(self, value)

    def _adapt_to_hook(self, hook: object) -> None:
        """Repacks the tensors, which accelerate has just moved or offloaded, for where they are now."""
        qweight = self.resident().qweight
        if self.quant.loading or qweight.is_cpu or offload.keeps_own_copies(hook):
            return
        self.store(self.stored())
        if qweight.is_meta:
            self.anchor(self.quant.dtype)  # its scales are floats now, and must not pass for the model's dtype

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        state_dict.save(self, destination, prefix)

    def _load_from_state_dict(self, tensors: dict[str, Tensor], prefix: str, *args: Any) -> None:
        copy_in = partial(super()._load_from_state_dict, tensors, prefix, *args)
        if self.quant.loading:
            copy_in()
        else:
            *_, errors = args
            state_dict.load(self, tensors, prefix, copy_in, errors)


def note_model_code(model: nn.Module) -> None:
    """Tells the packed layers which code is their model's own, before anyone wraps or extends the model."""
    code = ModelCode.of(model)
    for layer in model.modules():
        if isinstance(layer, QuantLayer):
            layer.quant.model_code = code


@contextmanager
def multiplying_with(products: Mapping[Any, Callable[[Tensor, Tensor | None], Tensor]]) -> Iterator[None]:
    """Makes each packed layer in `products` multiply with the given function, in place of its kernel."""
    for layer, product in products.items():
        vars(layer)["multiply"] = product
    try:
        yield
    finally:
        for layer in products:
            del vars(layer)["multiply"]
