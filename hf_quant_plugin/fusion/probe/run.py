"""Runs a copy of one module on made-up values, with stubs in place of its layers.

The model is never touched, and no real weight is read. Each module is run twice. The short run, on the CPU in fp32,
gives values to compare with formulas. The long run, a million tokens in and on the meta device in the model's dtype,
shows that the code does the same there.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ...nn.layer import QuantLayer
from ..calls import Call, NotFusable, Slots
from ..modules import join
from ..plan import index_slot
from .copies import AttributeSnapshot, Stub, copy_module, is_small, make_linear_stub
from .trace import Trace

BATCH = 2
LONG_CONTEXT = 1 << 20


class IndexNeeded(BaseException):
    """The module's code read its `layer_idx`. This is not an `Exception`, so that the code cannot catch it."""


class _OpaqueIndex:
    """A `layer_idx` that can only be passed on. A probe that succeeds with it holds for every layer."""

    def _refuse(self, *_: object) -> NoReturn:
        raise IndexNeeded

    __eq__ = __hash__ = __bool__ = __index__ = __lt__ = __le__ = __gt__ = __ge__ = __format__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __mod__ = __floordiv__ = __truediv__ = _refuse


class ProbeSettings(NamedTuple):
    dtype: torch.dtype  # the model's
    hides_index: bool  # whether `layer_idx` is replaced by an opaque one


class StubCall(NamedTuple):
    """One call that the module's code made of a stub."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any
    position: int  # how many steps the trace had by then

    @property
    def input(self) -> Tensor:
        return (*self.args, *self.kwargs.values())[0]


class Probe:
    """One run of a copy. `stub_calls` gets the calls of its stubs, and `trace` the operations between them."""

    def __init__(self, allowed_operations: Collection[str], settings: ProbeSettings, is_long: bool) -> None:
        self.settings, self.is_long = settings, is_long
        self.device = "meta" if is_long else "cpu"
        self.dtype = settings.dtype if is_long else torch.float32
        self.generator = torch.Generator().manual_seed(0)
        self.trace = Trace(allowed_operations)
        self.stub_calls: list[StubCall] = []
        self.indices: Slots = {}  # the opaque `layer_idx` of each submodule that has one

    def random(self, *shape: int) -> Tensor:
        if self.is_long:
            return torch.empty(shape, device="meta", dtype=self.dtype)
        return torch.randn(shape, generator=self.generator, device="cpu", dtype=self.dtype)

    def calls_of(self, *names: str) -> list[StubCall]:
        return [each for each in self.stub_calls if each.name in names]

    def call_order(self) -> list[str]:
        return [each.name for each in self.stub_calls]

    def record_calls(self, name: str, function: Callable[..., object]) -> Callable[..., object]:
        """Wraps a stub's function, so that its calls go into `stub_calls` and its operations stay out of the trace."""

        def recorded(*args: object, **kwargs: object) -> object:
            with self.trace.pause():
                output = function(*args, **kwargs)
                # Keep copies, since the module's code may go on to change these in place.
                kept_args = (*map(_clone_floats, args[:1]), *args[1:])
                self.stub_calls.append(StubCall(name, kept_args, kwargs, _clone_floats(output), len(self.trace.steps)))
            return output

        return recorded

    def stub_linear(
        self, name: str, layer: QuantLayer | nn.Linear, make_output: Callable[..., Tensor] | None = None
    ) -> Stub:
        """Returns a stub for a linear layer. `make_output` takes a shape, and gives random values by default."""
        out_features = layer.quant.out_features if isinstance(layer, QuantLayer) else len(layer.weight)
        make = make_output or self.random
        function = self.record_calls(name, lambda x: make(*x.shape[:-1], out_features))
        return make_linear_stub(layer, function, self.random())

    def copy(self, module: nn.Module, stubs: Mapping[str, nn.Module], path: str = "") -> nn.Module:
        """Copies a module with random values in all its floats, so that a formula which omits one cannot pass.

        `stubs` take the place of the submodules at their paths.
        """

        def make_up(real: Tensor) -> Tensor:
            if not real.is_floating_point():
                return torch.zeros((), dtype=real.dtype, device=self.device).expand(real.shape)
            return self.random(*real.shape) if is_small(real) else self.random().expand(real.shape)

        def copy_child(name: str, child: nn.Module) -> nn.Module:
            inner = join(path, name)
            return stubs[inner] if inner in stubs else self.copy(child, stubs, inner)

        copied = copy_module(module, make_up, copy_child)
        if self.settings.hides_index and type(getattr(module, "layer_idx", None)) is int:
            vars(copied)["layer_idx"] = self.indices[index_slot(path)] = _OpaqueIndex()
        return copied

    def stub_module(self, path: str, module: nn.Module, function: Callable[..., object]) -> nn.Module:
        """Returns a stub that is a copy, since the code around it may ask what kind of module it has."""
        stub = self.copy(module, {join(path, name): Stub(_refuse_call) for name in module._modules}, path)
        vars(stub)["forward"] = self.record_calls(path, function)
        return stub

    def run(self, copied: nn.Module, call: Call) -> object:
        """Runs the copy's own forward under the trace, and returns its result."""
        snapshot = AttributeSnapshot(copied)
        call = call.with_values({call.hidden_name: call.hidden.clone()})  # the code may change its input in place
        with self.trace:
            result = call.run(copied.forward)
        if snapshot.has_changed():
            raise NotFusable("it keeps state between calls")
        return result


def _refuse_call(*_: object, **__: object) -> NoReturn:
    raise NotFusable("it calls a layer inside one of its parts directly")


def _clone_floats(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) and value.is_floating_point() else value
