"""On a GPU, runs the layers of a module that share an input in one launch, whatever else the module's code does."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from ...kernels import ops
from ...nn.layer import QuantLayer
from ..calls import Call, Slots
from ..modules import original_class
from ..plan import SharedInputPlan
from .runner import Runner


def bind_shared_input(plan: SharedInputPlan, module: nn.Module, call: Call) -> Runner:
    layers = {name: getattr(module, name) for name in plan.layers}
    positional, roles = call.positional, call.roles

    def run(slots: Slots) -> object:
        # The module comes with the call. Keeping it here would make a cycle, and delay freeing a deleted model.
        owner = slots.pop("<self>")
        return _run_with_stand_ins(owner, layers, Call(slots, positional, roles))

    return run


def _run_with_stand_ins(module: nn.Module, layers: Mapping[str, QuantLayer], call: Call) -> object:
    """Runs the module's own code on a shallow copy, made for this call, in which the layers are stand-ins."""
    computed: dict[str, tuple[Tensor, Tensor]] = {}  # the input and output of each layer that has yet to be called

    def multiply(name: str, x: Tensor) -> Tensor:
        if name in computed:
            given, output = computed.pop(name)
            if given is x:
                return output
        biases = [layer.bias for layer in layers.values()]
        int8 = all(layer.quant.int8_activations for layer in layers.values())
        outputs = ops.linear_many(x, [layer.resident() for layer in layers.values()], biases, int8)
        computed.update({each: (x, output) for each, output in zip(layers, outputs, strict=True)})
        return computed.pop(name)[1]

    before = {**vars(module), **{name: _StandIn(name, layer, multiply) for name, layer in layers.items()}}
    copied = object.__new__(original_class(module))
    vars(copied).update(before)
    result = call.run(type(copied).forward.__get__(copied))
    # Any attribute that the code set on the copy belongs on the module.
    vars(module).update({name: value for name, value in vars(copied).items() if before.get(name) is not value})
    return result


class _StandIn:
    """Has a layer's attributes, but sends its calls to `multiply`."""

    def __init__(self, name: str, layer: nn.Module, multiply: Callable[[str, Tensor], Tensor]) -> None:
        self._name, self._layer, self._multiply = name, layer, multiply

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(self._name, x)

    def __getattr__(self, name: str) -> object:
        return getattr(self._layer, name)
