"""Sends each call of a fused module to a verified fast path, or else to its original forward."""

from collections.abc import Callable, Hashable
from functools import cache, wraps
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..log import warn_once
from .calls import Call, NotFusable, classify_call
from .modules import is_packed, original_class
from .plan import Part, Plan, SharedInputPlan
from .probe.plans import find_plan
from .runtime.binding import bind_plan
from .runtime.guard import Guard
from .runtime.head import multiply_dense_head
from .runtime.obstacles import find_obstacle, has_kernel_for, is_plain_inference
from .runtime.runner import DECLINED, Runner


class FastPath(NamedTuple):
    """Runs one kind of call of one module."""

    argument_names: tuple[str, ...]
    run: Runner


class FusionState:
    """What a fused module keeps, as its `_fusion`. A copy of the module gets a blank one, and probes again."""

    def __init__(self, part: Part | None, layers: tuple[str, ...], sharing_input: tuple[str, ...]) -> None:
        self.part = part  # None if only the layers that share an input can be merged
        self.layers = layers
        self.sharing_input = sharing_input
        # A guard, and the paths that are valid while it holds. Threads share the pair, so it is replaced whole.
        self._current: tuple[Guard, dict[Hashable, FastPath | None]] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return FusionState, (self.part, self.layers, self.sharing_input)

    def find_obstacle(self, module: nn.Module) -> str | None:
        """Returns the reason that the module cannot run fused as it now is, if there is one."""
        inside = dict(module.named_modules())
        for name in self.layers:
            if not is_packed(inside.get(name)):
                return f"{name} was wrapped or replaced"
        return find_obstacle(module)

    def get_path(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> FastPath | None:
        """Returns the fast path for this call, or None if the original forward must run."""
        current = self._current
        if current is None or not current[0].holds(module):
            current = self._current = (Guard(module), {})
        kind = classify_call(args, kwargs)
        try:
            return current[1][kind]
        except KeyError:
            pass
        path = current[1][kind] = self._make_path(module, args, kwargs)
        return path

    def _make_path(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> FastPath | None:
        hidden = args[0] if args else kwargs.get("hidden_states", next(iter(kwargs.values()), None))
        if type(hidden) is not Tensor or self.find_obstacle(module) or not has_kernel_for(module, hidden):
            return None
        forward = original_class(module).forward
        plan: Plan
        try:
            if self.part and (hidden.is_cpu or not self.sharing_input):
                call = Call.bind(forward, args, kwargs)
                plan = find_plan(self.part, module, call, classify_call(args, kwargs))
            elif launches_are_costly(hidden) and all(getattr(module, name).is_plain for name in self.sharing_input):
                call = Call.bind(forward, args, kwargs, strict=False)
                plan = SharedInputPlan(self.sharing_input)
            else:
                return None
        except NotFusable as error:
            if hidden.is_cpu:
                warn_once(f"some calls of {type(module).__name__} run unfused, which is slower, as {error}.")
            return None
        run = bind_plan(plan, module, call)
        return FastPath(tuple(call.values), run) if run else None


def launches_are_costly(tensor: Tensor) -> bool:
    """Whether merging kernel launches saves time on this tensor's device."""
    return not tensor.is_cpu


@cache
def make_fused_class(original: type[nn.Module]) -> type[nn.Module]:
    """Returns a subclass whose forward tries the fast path first.

    It has the original's name, because device maps and FSDP recognise a block by the name of its class.
    """

    def forward(self: Any, *args: object, **kwargs: object) -> object:
        if not self.training and is_plain_inference() and (path := self._fusion.get_path(self, args, kwargs)):
            slots = dict(zip(path.argument_names, (*args, *kwargs.values()), strict=True))
            slots["<self>"] = self
            if (result := path.run(slots)) is not DECLINED:
                return result
        return original.forward(self, *args, **kwargs)

    def head_forward(self: nn.Linear, input: Tensor) -> object:
        result = multiply_dense_head(input, self.weight, self.bias) if is_plain_inference() else None
        return original.forward(self, input) if result is None else result

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        return _new_fused_module, (original,), self.__getstate__()  # pickle cannot find this class by name

    chosen: Callable[..., object] = head_forward if original is nn.Linear else forward
    members = {
        "forward": wraps(original.forward)(chosen),
        "__reduce_ex__": reduce,
        "__module__": original.__module__,
        "_unfused": original,
    }
    return type(original.__name__, (original,), members)


def _new_fused_module(original: type[nn.Module]) -> nn.Module:
    return object.__new__(make_fused_class(original))
