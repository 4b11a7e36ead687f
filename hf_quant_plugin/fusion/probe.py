"""Runs a copy of one module on made-up values, with stubs in place of its layers.

The model is never touched, and no real weight is read. Each probe runs twice: short, on the CPU in fp32, for
the values; and a million tokens in, on the meta device in the model's dtype, to show that it does the same.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..nn.convert import QuantConv1D, QuantLinear
from ..nn.experts import QuantExperts
from .calls import Call, Unverified
from .trace import Trace

BATCH = 2
_SHORT_TOKENS, _SHORT_PAST, _LONG = 3, 11, 1 << 20
_LARGEST_COPY = 1 << 16  # a larger tensor is stood in for by one value
_EMPTY_MODULE = vars(nn.Module())
# Attributes that wrap a module's forward, and so play no part inside it.
WRAPPING = frozenset({"forward", "_old_forward", "_hf_hook", "_gradient_checkpointing_func", "_fusion"})


def original_class(module: nn.Module) -> Any:
    return getattr(type(module), "_unfused", type(module))


def is_linear(module: nn.Module | None) -> bool:
    """Whether the module is a packed linear layer and nothing more."""
    return getattr(type(module), "forward", None) in (QuantLinear.forward, QuantConv1D.forward)


def is_packed(module: nn.Module | None) -> bool:
    return is_linear(module) or type(module) is QuantExperts


def own_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _EMPTY_MODULE and name not in WRAPPING}


def copy_module(
    module: nn.Module, tensor: Callable[[Tensor], Tensor], child: Callable[[str, nn.Module], nn.Module]
) -> Any:
    """A module of the same class, in eval mode and with no hooks, that shares no tensor with `module`."""

    def attribute(value: Any) -> Any:
        if isinstance(value, Tensor):
            return tensor(value)
        return copy.copy(value) if isinstance(value, list | dict | set) else value

    copied = object.__new__(original_class(module))
    nn.Module.__init__(copied)
    vars(copied).update({name: attribute(value) for name, value in own_attributes(module).items()}, training=False)
    copied._parameters = {name: attribute(value) for name, value in module._parameters.items()}
    copied._buffers = {name: attribute(value) for name, value in module._buffers.items()}
    copied._modules = {name: each if each is None else child(name, each) for name, each in module._modules.items()}
    return copied


def is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= _LARGEST_COPY


class Stub(nn.Module):
    def __init__(self, function: Callable[..., Any], **attributes: Any) -> None:
        super().__init__()
        vars(self).update(attributes, forward=function)


def linear_stub(layer: Any, function: Callable[..., Any], one: Tensor) -> Stub:
    """Code may look at a layer's sizes and dtype. `one` has the dtype."""
    out_features, in_features = layer.weight.shape[:: -1 if getattr(layer, "transposed", False) else 1]
    weight = one.expand(layer.weight.shape)
    return Stub(function, weight=weight, bias=None, in_features=in_features, out_features=out_features)


class Seen(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any

    @property
    def input(self) -> Any:
        return (*self.args, *self.kwargs.values())[0]


class IndexNeeded(BaseException):
    """Not an Exception, so that the model's code cannot catch it."""


class _AnyIndex:
    """A `layer_idx` that can only be passed on. A probe that succeeds with it holds for every layer."""

    def _refuse(self, *_: Any) -> Any:
        raise IndexNeeded

    __eq__ = __hash__ = __bool__ = __index__ = __lt__ = __le__ = __gt__ = __ge__ = __format__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __mod__ = __floordiv__ = __truediv__ = _refuse


ANY_INDEX = _AnyIndex()


class Conditions(NamedTuple):
    dtype: torch.dtype  # the model's
    any_index: bool


class Probe:
    """One run. `seen` gets the calls of its stubs, and `trace` the operations between them."""

    def __init__(self, allowed: Collection[str], conditions: Conditions, is_long: bool) -> None:
        self.conditions, self.is_long = conditions, is_long
        self.device, self.dtype = ("meta", conditions.dtype) if is_long else ("cpu", torch.float32)
        self.generator = torch.Generator().manual_seed(0)
        self.trace = Trace(allowed)
        self.seen: list[Seen] = []

    def random(self, *shape: int) -> Tensor:
        if self.is_long:
            return torch.empty(shape, device="meta", dtype=self.dtype)
        return torch.randn(shape, generator=self.generator, device="cpu", dtype=self.dtype)

    def stub(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            with self.trace.paused():
                output = function(*args, **kwargs)
                # Copies, since code may go on to change these in place.
                keep = [each.clone() if _is_float(each) else each for each in (output, *args[:1])]
                self.seen.append(Seen(name, (*keep[1:], *args[1:]), kwargs, keep[0]))
            return output

        return recorded

    def linear(self, name: str, layer: Any, make: Callable[..., Tensor] | None = None) -> Stub:
        width, make = layer.quant.out_features, make or self.random
        return linear_stub(layer, self.stub(name, lambda x: make(*x.shape[:-1], width)), self.random())

    def copy(self, module: nn.Module, stubs: Mapping[str, nn.Module]) -> Any:
        """Its floats are all random, so that a formula which leaves one out cannot pass."""

        def tensor(real: Tensor) -> Tensor:
            if not real.is_floating_point():
                return torch.zeros((), dtype=real.dtype, device=self.device).expand(real.shape)
            return self.random(*real.shape) if is_small(real) else self.random().expand(real.shape)

        copied = copy_module(module, tensor, lambda name, child: stubs.get(name) or self.copy(child, {}))
        if self.conditions.any_index and type(getattr(module, "layer_idx", None)) is int:
            copied.layer_idx = ANY_INDEX
        return copied

    def run(self, copied: nn.Module, call: Call) -> Any:
        before = dict(vars(copied))
        inputs = replace(call, values={**call.values, call.name_of("hidden") or "": call.get("hidden").clone()})
        with self.trace:
            result = inputs.run(copied.forward)
        if len(before) != len(vars(copied)) or any(vars(copied)[name] is not value for name, value in before.items()):
            raise Unverified("it keeps state between calls")
        return result

    def made_up(self, module: nn.Module, call: Call, spare_keys: int = 0) -> Call:
        """A call of the same form. Its mask has `spare_keys` more columns than there are keys."""
        hidden, mask, index = call.get("hidden"), call.get("mask"), getattr(module, "layer_idx", None)
        if hidden.dim() != 3:
            raise Unverified("its input is not [batch, tokens, width]")
        self.tokens = 1 if hidden.shape[1] == 1 else _LONG if self.is_long else _SHORT_TOKENS
        self.past = 0 if call.get("cache") is None else _LONG if self.is_long else _SHORT_PAST
        if self.past and index in (self.past, self.past + self.tokens):  # or a template could not tell them apart
            self.past *= 2
        self.total = self.past + self.tokens
        values = dict(call.values)
        for name, role in call.roles.items():
            value = values[name]
            if role == "hidden":
                values[name] = self.random(BATCH, self.tokens, hidden.shape[2])
            elif role == "mask":
                values[name] = self._mask(mask, hidden.shape[1], self.total + spare_keys)
            elif role == "rotary":
                if type(value) is not tuple or [getattr(each, "ndim", 0) for each in value] != [3, 3]:
                    raise Unverified(f"{name} is not a pair of [batch, tokens, width] tables")
                values[name] = tuple(self.random(BATCH, self.tokens, each.shape[-1]) for each in value)
            elif role == "cache":
                values[name] = self._cache(value)
            elif role != "flag":
                if type(value) is not Tensor or value.dim() != (1 if role == "cache_position" else 2):
                    raise Unverified(f"{name} has an unknown shape")
                values[name] = self._positions(role).to(value.dtype)
        return replace(call, values=values)

    def _positions(self, role: str) -> Tensor:
        last = torch.arange(self.past, self.total, device=self.device)
        if role == "positions":
            return torch.stack([last, last.flip(0) // 2])
        return last if role == "cache_position" else last.new_ones(BATCH, self.total)

    def _mask(self, real: Any, real_tokens: int, keys: int) -> Tensor:
        if type(real) is not Tensor or real.dim() != 4 or not (real.is_floating_point() or real.dtype == torch.bool):
            raise Unverified("its mask is not a 4-D tensor of floats or booleans")
        values = self.random(BATCH, 1, keys + 1 if real.shape[2] > real_tokens else self.tokens, keys)
        if self.is_long:
            return values.to(real.dtype) if real.dtype == torch.bool else values
        values[..., 0] = 1
        return values > -0.5 if real.dtype == torch.bool else values.masked_fill(values < -0.5, -1e38)

    def _cache(self, real: Any) -> Any:
        if type(real) is tuple and [getattr(each, "ndim", 0) for each in real] == [4, 4]:
            return tuple(self.random(BATCH, each.shape[1], self.past, each.shape[3]) for each in real)
        kind: Any = getattr(type(real), "_stands_for", type(real))
        if not hasattr(kind, "update") or isinstance(real, Mapping):
            raise Unverified("its cache is of an unknown kind")
        methods: dict[str, Any] = {
            "update": self._update,
            "get_seq_length": self._length,
            "get_usable_length": self._length,
        }
        stubs = {name: self.stub(f"<{name}>", method) for name, method in methods.items() if hasattr(kind, name)}
        return _cache_class(kind)(stubs)

    def _length(self, *_: Any, **__: Any) -> int:
        return self.past

    def _update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        if key.dim() != 4 or key.shape != value.shape or key.shape[2] != self.tokens:
            raise Unverified("it caches something other than its keys and values")
        return tuple(self.random(*key.shape[:2], self.total, key.shape[3]) for _ in range(2))


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


@cache
def _cache_class(kind: type) -> Any:
    """Passes for a cache of this kind, as code may test for one, but has only the methods that it is given."""

    def get(self: Any, name: str) -> Any:
        if name.startswith("__"):
            return object.__getattribute__(self, name)
        if name not in vars(self):
            raise Unverified(f"it reads {name} from the cache")
        return vars(self)[name]

    def init(self: Any, stubs: Mapping[str, Any]) -> None:
        vars(self).update(stubs)

    return type(kind.__name__, (kind,), {"__init__": init, "__getattribute__": get, "_stands_for": kind})
