"""Sends each call of a fused module to a verified fast path, or else to its original forward."""

from collections.abc import Callable, Hashable
from functools import cache, partial, wraps
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..log import warn_once
from ..nn.last_launch import LastLaunch
from .calls import Call, NotFusable, classify_call
from .dependencies import Dependencies
from .modules import is_adapted, is_packed, original_class
from .plan import Part
from .probe.plans import find_plan
from .runtime import chain
from .runtime.binding import bind_plan
from .runtime.chain import Link
from .runtime.guard import Guard
from .runtime.head import multiply_dense_head
from .runtime.obstacles import (
    find_changed_class,
    find_interception,
    find_unreadable_vector,
    has_kernel_for,
    is_plain_inference,
)
from .runtime.program import BoundProgram
from .runtime.runner import DECLINED, Runner
from .runtime.shared_input import find_mergeable, run_merged

_NO_DEPENDENCIES = Dependencies()


class Route(NamedTuple):
    """Where one kind of call of one module goes: to `run`, or without one to the original forward."""

    run: Runner | None = None
    argument_names: tuple[str, ...] = ()
    reason: str | None = None  # why there is no runner, if users should hear of it
    dependencies: Dependencies = _NO_DEPENDENCIES
    link: Link | None = None  # if the module is a block that can run in one call with its neighbours


class FusionState:
    """What a fused module keeps, as its `_fusion`. A copy of the module gets a blank one, and probes again."""

    def __init__(
        self,
        part: Part | None,
        layers: tuple[str, ...],
        sharing_input: tuple[str, ...],
        called_mixtures: tuple[str, ...] = (),
    ) -> None:
        self.part = part  # None if only the layers that share an input can be merged
        self.layers = layers
        self.sharing_input = sharing_input
        self.called_mixtures = called_mixtures  # those of a block whose routers are the model's own code
        self.last_launch = LastLaunch()  # of the layers that share an input
        self.dependencies_at_load = _NO_DEPENDENCIES
        # A guard, and the routes that are valid while it holds. Threads share the pair, so it is replaced whole.
        self._current: tuple[Guard, dict[Hashable, Route]] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return FusionState, (self.part, self.layers, self.sharing_input, self.called_mixtures)

    def run(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Returns the module's result, or `DECLINED` if its original forward must run."""
        forward_pass = chain.current.forward_pass
        if forward_pass and forward_pass.ahead and (result := forward_pass.take(module, args, kwargs)) is not DECLINED:
            return result
        hidden = _hidden_states(args, kwargs)
        # On a GPU only an MLP runs fused, so the others need no guard there.
        if self.part is None or type(hidden) is not Tensor or not (hidden.is_cpu or self.part == "MLP"):
            return DECLINED
        run, argument_names, _, _, link = self._get_route(module, args, kwargs)
        if not run:
            return DECLINED
        slots = dict(zip(argument_names, (*args, *kwargs.values()), strict=True))
        if link and forward_pass:
            return forward_pass.run(link, slots, len(args))
        slots["<self>"] = module
        return run(slots)

    def _get_route(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Route:
        current = self._current
        if current is None or not current[0].holds([module]):
            current = self._current = (Guard([module]), {})
        kind = classify_call(args, kwargs)
        route = current[1].get(kind)
        if route is None or not route.dependencies.hold():
            route = current[1][kind] = self._make_route(module, current[0], args, kwargs)
            if route.reason:
                warn_once(f"some calls of {type(module).__name__} run unfused, which is slower, as {route.reason}.")
        return route

    def explain(self, module: nn.Module) -> str | None:
        """Returns the reason that the module does not run fused as it now is, if there is one."""
        if reason := self._find_wrapper(module) or find_changed_class(module) or find_unreadable_vector(module):
            return reason
        current = self._current
        known = list(current[1].values()) if current and current[0].holds([module]) else []
        routes = [each for each in known if (each.run or each.reason) and each.dependencies.hold()]
        if routes:
            return None if any(each.run for each in routes) else routes[0].reason
        return None if self.dependencies_at_load.hold() else "a function that it calls was replaced after loading"

    def _find_wrapper(self, module: nn.Module) -> str | None:
        """Wrappers, hooks and training are asked for, and are known to need the original code, so they warn nobody."""
        inside = dict(module.named_modules())
        for name in self.layers:
            if not is_packed(inside.get(name)) and not is_adapted(inside.get(name)):
                return f"{name} was wrapped or replaced"
        return find_interception(module)

    def _make_route(
        self, module: nn.Module, guard: Guard, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Route:
        hidden = _hidden_states(args, kwargs)
        assert self.part and isinstance(hidden, Tensor)
        if self._find_wrapper(module) or not has_kernel_for(module, hidden, (*args, *kwargs.values())):
            return Route()
        try:
            if reason := find_changed_class(module) or (hidden.is_cpu and find_unreadable_vector(module)):
                raise NotFusable(reason)
            call = Call.bind(original_class(module).forward, args, kwargs)
        except NotFusable as error:
            return Route(reason=str(error) if hidden.is_cpu else None)
        outcome = find_plan(self.part, module, call, classify_call(args, kwargs))
        try:
            run = bind_plan(outcome.plan, module, call) if outcome.plan else None
        except NotFusable as error:
            return Route(reason=str(error))
        can_link = isinstance(run, BoundProgram) and run.can_run_ahead
        link = Link(module, cast(BoundProgram, run), guard, outcome.dependencies) if can_link else None
        return Route(run, tuple(call.values), outcome.reason if hidden.is_cpu else None, outcome.dependencies, link)


def _hidden_states(args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return args[0] if args else kwargs.get("hidden_states", next(iter(kwargs.values()), None))


@cache
def make_fused_class(original: type[nn.Module]) -> type[nn.Module]:
    """Returns a subclass whose forward tries the fast path first.

    It has the original's name, because device maps and FSDP recognise a block by the name of its class.
    """

    def forward(self: Any, *args: object, **kwargs: object) -> object:
        if self.training or torch.is_grad_enabled() or not (state := self._fusion):
            return original.forward(self, *args, **kwargs)
        if is_plain_inference() and (result := state.run(self, args, kwargs)) is not DECLINED:
            return result
        if layers := find_mergeable(self, state.sharing_input):
            return run_merged(partial(original.forward, self, *args, **kwargs), layers, state.last_launch)
        return original.forward(self, *args, **kwargs)

    def head_forward(self: nn.Linear, input: Tensor) -> object:
        result = multiply_dense_head(input, self) if is_plain_inference() else None
        return original.forward(self, input) if result is None else result

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        if original_class(self) is not original:  # a user's subclass of this class
            return object.__reduce_ex__(self, protocol)  # type: ignore[return-value]
        return _new_fused_module, (original,), self.__getstate__()  # pickle cannot find this class by name

    def replicate(self: nn.Module) -> nn.Module:
        """DataParallel makes new replicas for every step, and each would be probed again."""
        replica = original._replicate_for_data_parallel(self)
        vars(replica).pop("_fusion", None)
        return replica

    chosen: Callable[..., object] = head_forward if original is nn.Linear else forward
    members = {
        "forward": wraps(original.forward)(chosen),
        "__reduce_ex__": reduce,
        "_replicate_for_data_parallel": replicate,
        "__module__": original.__module__,
        "_unfused": original,
        "_fusion": None,  # for a new module made by `type(module)(...)`, which has passed no probe
    }
    fused_class: Any = type(original.__name__, (original,), members)
    fused_class._stock_members = dict(vars(fused_class))  # as `__init_subclass__` of the original has left them
    return fused_class


def _new_fused_module(original: type[nn.Module]) -> nn.Module:
    return object.__new__(make_fused_class(cast(Hashable, original)))
