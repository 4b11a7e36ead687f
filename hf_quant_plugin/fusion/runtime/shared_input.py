"""On a GPU, runs the layers of a module that share an input in one launch, whatever else the module's code does.

That code still calls each layer. The first call computes all the results, and the others pick theirs up.
So there is nothing to guard, and torch.compile can trace it.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...kernels import ops
from ...nn.last_launch import LastLaunch
from ...nn.layer import QuantLayer
from ..modules import is_linear


def launches_are_costly(tensor: Tensor) -> bool:
    """Whether the tensor's device has kernels that merge launches."""
    return tensor.is_cuda


def find_mergeable(module: nn.Module, names: Sequence[str]) -> list[QuantLayer]:
    """Returns the named layers if they can all run before their turn, and none otherwise."""
    layers = []
    for name in names:
        layer = module._modules.get(name)
        if not is_linear(layer) or layer._forward_hooks or layer._forward_pre_hooks:
            return []
        codes = layer._parameters["qweight"]  # which is elsewhere if it is offloaded, and no parameter if sharded
        if type(codes) is not nn.Parameter or not launches_are_costly(codes):
            return []
        if layer.order is not None or layer.quant.margins is not None or "bias" not in layer._parameters:
            return []
        layers.append(layer)
    return layers


def run_merged(forward: Callable[[], object], layers: list[QuantLayer], last_launch: LastLaunch) -> object:
    products = _SharedProducts(layers, last_launch)
    for layer in layers:
        layer.quant.shared_products = products
    try:
        return forward()
    finally:
        for layer in layers:
            layer.quant.shared_products = None


class _SharedProducts:
    """Another thread may call it too, so a result is only handed out for the very input that gave it."""

    def __init__(self, layers: list[QuantLayer], last_launch: LastLaunch) -> None:
        self.layers, self.last_launch = layers, last_launch
        self.waiting: dict[int, tuple[Tensor, Tensor]] = {}  # an input and its result, by the layer's place

    def __call__(self, layer: nn.Module, x: Tensor) -> Tensor | None:
        places = [place for place, each in enumerate(self.layers) if each is layer]
        if not places:  # it is only tied to one of them
            return None
        given, result = self.waiting.pop(places[0], (None, None))
        if given is x:
            return result
        results = self._multiply_all(x)
        self.waiting = {place: (x, each) for place, each in enumerate(results) if place != places[0]}
        return results[places[0]]

    def _multiply_all(self, x: Tensor) -> list[Tensor]:
        layers = self.layers
        if not torch.compiler.is_compiling() and (results := self.last_launch.run(x, layers)):
            return results
        int8 = all(layer.quant.int8_activations and not layer.training for layer in layers)
        return ops.linear_many(x, [layer.resident() for layer in layers], [layer.bias for layer in layers], int8)
