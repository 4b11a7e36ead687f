"""On a GPU: one launch for the layers of a module that share an input, whatever else its code does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..kernels import ops
from .calls import Call, Slots
from .probe import original_class


@dataclass(frozen=True)
class SharedInput:
    """The probe only suggests `layers`. Each call checks that they really are handed the same tensor."""

    layers: tuple[str, ...]

    def bind(self, module: nn.Module, call: Call) -> Callable[[Slots], Any]:
        layers = {name: module.get_submodule(name) for name in self.layers}
        return lambda slots: _run(slots["<self>"], layers, Call(slots, call.positional, call.roles))


def _run(module: nn.Module, layers: dict[str, Any], call: Call) -> Any:
    """Runs the module's own code on a shallow copy, made for this call, in which the layers are stand-ins."""
    del call.values["<self>"]
    waiting: dict[str, tuple[Tensor, Tensor]] = {}

    def product(name: str, x: Tensor) -> Tensor:
        if name in waiting and (ready := waiting.pop(name))[0] is x:
            return ready[1]
        biases = [layer.bias for layer in layers.values()]
        int8 = all(layer.quant.int8_activations for layer in layers.values())
        outputs = ops.linear_many(x, [layer.resident() for layer in layers.values()], biases, int8)
        waiting.update({each: (x, output) for each, output in zip(layers, outputs, strict=True)})
        return waiting.pop(name)[1]

    before = {**vars(module), **{name: _StandIn(name, layer, product) for name, layer in layers.items()}}
    copied = object.__new__(original_class(module))
    vars(copied).update(before)
    result = call.run(type(copied).forward.__get__(copied))
    vars(module).update({name: value for name, value in vars(copied).items() if before.get(name) is not value})
    return result


class _StandIn:
    def __init__(self, name: str, layer: nn.Module, product: Callable[[str, Tensor], Tensor]) -> None:
        self._name, self._layer, self._product = name, layer, product

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(self._name, x)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)
