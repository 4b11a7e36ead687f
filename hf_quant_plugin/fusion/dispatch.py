"""Sends each call of a fused module to a verified fast path, or else to its original forward."""

from collections.abc import Callable, Hashable
from functools import cache, wraps
from typing import Any

from torch import Tensor, nn

from ..kernels.cpu import fused
from ..log import warn_once
from . import head
from .attention import DECLINED
from .calls import Call, Unverified, form
from .guard import Guard, fingerprint, obstacle, runs_plainly
from .probe import Conditions, IndexNeeded, is_packed, original_class
from .shared_input import SharedInput

Finder = Callable[[nn.Module, Call, Conditions], Any]
_MOST_KEPT = 256
_found: dict[Hashable, Any] = {}  # a spec, the reason that there is none, or None where each layer differs


def verified(find: Finder, module: nn.Module, call: Call, call_form: Hashable) -> Any:
    """What `find` makes of the module. Layers that differ only in their index are probed once."""
    for any_index in (True, False):
        key = (find, call_form, fingerprint(module, any_index), call.widths())
        if (outcome := _found.get(key, DECLINED)) is DECLINED:
            try:
                outcome = find(module, call, Conditions(call.get("hidden").dtype, any_index))
            except Unverified as error:
                outcome = str(error)
            except (Exception, IndexNeeded) as error:  # the model's own code may raise anything on made-up values
                outcome = None if any_index else f"probing it raised {type(error).__name__}: {error!s:.80}"
            if len(_found) >= _MOST_KEPT:
                _found.clear()
            _found[key] = outcome
        if isinstance(outcome, str):
            raise Unverified(outcome)
        if outcome is not None:
            break
    return outcome


class Fusion:
    """A fused module's `_fusion`. A copy of the module gets a blank one, and probes again."""

    def __init__(self, find: Finder | None, layers: tuple[str, ...], shared: tuple[str, ...]) -> None:
        self.find, self.layers, self.shared = find, layers, shared
        self.current: tuple[Guard, dict[Hashable, Any]] | None = None  # replaced whole, as threads share it

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, (self.find, self.layers, self.shared)

    def obstacle(self, module: nn.Module) -> str | None:
        inside = dict(module.named_modules())
        replaced = (f"{name} was wrapped or replaced" for name in self.layers if not is_packed(inside.get(name)))
        return next(replaced, None) or obstacle(module)

    def handler(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        current = self.current
        if current is None or not current[0].holds(module):
            current = self.current = (Guard(module), {})
        call_form = form(args, kwargs)
        if (handler := current[1].get(call_form, DECLINED)) is DECLINED:
            handler = current[1][call_form] = self._new_handler(module, args, kwargs, call_form)
        return handler

    def _new_handler(self, module: nn.Module, args: Any, kwargs: Any, call_form: Hashable) -> Any:
        hidden = args[0] if args else kwargs.get("hidden_states", next(iter(kwargs.values()), None))
        if self.obstacle(module) or not _has_kernel(module, hidden):
            return None
        merges = self.find is None or (bool(self.shared) and not hidden.is_cpu)
        if merges and not (launches_cost(hidden) and all(getattr(module, name).is_plain for name in self.shared)):
            return None
        try:
            call = Call.bind(original_class(module).forward, args, kwargs, strict=not merges)
            spec = SharedInput(self.shared) if merges else verified(self.find, module, call, call_form)  # type: ignore[arg-type]
        except Unverified as error:
            if hidden.is_cpu:
                warn_once(f"some calls of {type(module).__name__} run unfused, which is slower, as {error}.")
            return None
        run = spec.bind(module, call)
        return run and (tuple(call.values), run)


def _has_kernel(module: Any, hidden: Any) -> bool:
    """Not for weights that are sharded, offloaded or on the plain-torch path."""
    if type(hidden) is not Tensor or hidden.dtype not in fused.DTYPES or hidden.is_meta:
        return False
    tensors = (each for inner in module.modules() for each in inner._parameters.values() if each is not None)
    if not all(type(each) is nn.Parameter and each.device == hidden.device for each in tensors):
        return False
    return not hidden.is_cpu or all(each.resident().is_tiled for each in module.modules() if is_packed(each))


def launches_cost(tensor: Any) -> bool:
    return not tensor.is_cpu


def _subclass(original: Any, forward: Callable[..., Any]) -> type:
    """Under the same name, which is how device maps and FSDP know a block."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (original,), self.__getstate__()  # pickle cannot find this class by name

    members = {"forward": wraps(original.forward)(forward), "__reduce_ex__": reduce, "_unfused": original}
    return type(original.__name__, (original,), {**members, "__module__": original.__module__})


def _blank(original: type) -> Any:
    return object.__new__(fused_class(original))


@cache
def fused_class(original: Any) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.training and runs_plainly() and (handler := self._fusion.handler(self, args, kwargs)):
            slots = dict(zip(handler[0], (*args, *kwargs.values()), strict=True))
            slots["<self>"] = self
            if (result := handler[1](slots)) is not DECLINED:
                return result
        return original.forward(self, *args, **kwargs)

    def head_forward(self: Any, input: Any) -> Any:
        result = head.product(input, self.weight, self.bias) if runs_plainly() else None
        return original.forward(self, input) if result is None else result

    return _subclass(original, head_forward if original is nn.Linear else forward)
