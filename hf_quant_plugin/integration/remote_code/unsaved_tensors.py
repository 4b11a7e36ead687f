"""Gives the tensors that are not in a checkpoint the values that the model's `__init__` gives them.

transformers 5 builds the whole model on `meta`, and leaves such tensors to `_init_weights`. Old code does not
fill them there, so they would hold whatever was in memory. Here only the parameters are built on `meta`.
"""

import copy
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

# The most values that are allocated to work out a tensor that `__init__` derives from parameters.
_MOST_REBUILT = 1 << 28


@dataclass
class EmptyBuild:
    """One construction of a model without its weights, with what is needed to repeat it."""

    real: Collection[int] = ()  # the parameters that do get memory, by the order in which they are registered
    order: dict[tuple[int, str], int] = field(default_factory=dict)  # (id of the module, name) -> that order
    modules: list[nn.Module] = field(default_factory=list)  # keeps those ids from being used again
    args: tuple[object, ...] = ()
    kwargs: Mapping[str, object] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32

    def remember_call(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
        """Copies the config, since `__init__` and the loader both change it."""
        self.args, self.kwargs = (*map(copy.deepcopy, args[:1]), *args[1:]), kwargs
        self.dtype = torch.get_default_dtype()

    def register(self, module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        self.modules.append(module)
        place = self.order.setdefault((id(module), name), len(self.order))
        return parameter if place in self.real else _to_meta(parameter)


current_build: ContextVar[EmptyBuild | None] = ContextVar("current_build", default=None)


@contextmanager
def building_without_weights(real: Collection[int] = ()) -> Iterator[None]:
    """Puts each new parameter on `meta`, and leaves all other tensors on the CPU. Other threads are not affected."""
    build = EmptyBuild(real)

    def register(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        return build.register(module, name, parameter) if current_build.get() is build else None

    token = current_build.set(build)
    try:
        hook = register_module_parameter_registration_hook(register)  # type: ignore[arg-type]
        with hook, torch.random.fork_rng(devices=[]):
            yield
    finally:
        current_build.reset(token)


def release_parameters(model: nn.Module) -> None:
    """Moves to `meta` the parameters that were given memory after they were registered, as `skip_init` does."""
    released: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and not parameter.is_meta:
                module._parameters[name] = released.setdefault(parameter, _to_meta(parameter))


def _to_meta(parameter: nn.Parameter) -> nn.Parameter:
    if parameter.is_meta or type(parameter) is not nn.Parameter:
        return parameter
    empty = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
    vars(empty).update(vars(parameter))
    return empty


@dataclass(frozen=True)
class _Slot:
    """A place where a module holds a tensor."""

    module: nn.Module
    table: MutableMapping[str, Tensor]
    key: str

    @property
    def tensor(self) -> Tensor:
        return self.table[self.key]

    @property
    def is_never_saved(self) -> bool:
        return self.table is vars(self.module) or self.key in self.module._non_persistent_buffers_set


def _find_slots(model: nn.Module) -> dict[str, _Slot]:
    """Every parameter, buffer and plain tensor attribute, by its full name."""
    slots = {}
    for prefix, module in model.named_modules():
        for table in (module._parameters, module._buffers, vars(module)):
            for key in (key for key, value in table.items() if isinstance(value, Tensor)):
                slots[f"{prefix}.{key}".lstrip(".")] = _Slot(module, table, key)
    return slots


@contextmanager
def keeping_unsaved_tensors(model: nn.Module, build: EmptyBuild, missing: Collection[str]) -> Iterator[list[str]]:
    """Surrounds the step in which transformers replaces such tensors with empty ones. Yields their names."""
    slots = {name: slot for name, slot in _find_slots(model).items() if slot.is_never_saved or name in missing}
    values = {name: slot.tensor for name, slot in slots.items()}
    if on_meta := {name: slots[name] for name, tensor in values.items() if tensor.is_meta}:
        values |= _rebuild(model, build, on_meta)
    yield list(slots)
    for name, slot in slots.items():
        value = values[name] if slot.tensor.is_meta else values[name].to(slot.tensor.device)
        if isinstance(slot.tensor, nn.Parameter):
            value = nn.Parameter(value.detach().to(slot.tensor.dtype), slot.tensor.requires_grad)
        slot.table[slot.key] = value


def _rebuild(model: nn.Module, build: EmptyBuild, slots: Mapping[str, _Slot]) -> dict[str, Tensor]:
    """Builds the model again, with memory for the parameters that are wanted or that other tensors may come from."""
    real = set()
    for slot in slots.values():
        if slot.table is slot.module._parameters:
            real.add((id(slot.module), slot.key))
        elif sum(parameter.numel() for parameter in slot.module.parameters()) <= _MOST_REBUILT:
            inside = {id(module) for module in slot.module.modules()}
            real.update(place for place in build.order if place[0] in inside)
    orders = {build.order[place] for place in real if place in build.order}
    with _as_first_built(build.dtype), building_without_weights(orders):
        twin = type(model)(*map(copy.deepcopy, build.args[:1]), *build.args[1:], **build.kwargs)

    found = _find_slots(twin)
    weights = {parameter.untyped_storage().data_ptr() for parameter in twin.parameters() if parameter.numel()}
    for name, slot in slots.items():
        tensor = found[name].tensor if name in found else None
        is_parameter = slot.table is slot.module._parameters
        # A view of a weight followed that weight in transformers 4, which loaded in place.
        if tensor is None or tensor.is_meta or (not is_parameter and tensor.untyped_storage().data_ptr() in weights):
            raise _no_value(name)
    return {name: found[name].tensor.detach() for name in slots}


@contextmanager
def _as_first_built(dtype: torch.dtype) -> Iterator[None]:
    """Restores the default dtype. In deterministic mode `torch.empty` gives NaN, which shows what nothing fills."""
    previous = torch.get_default_dtype()
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.set_default_dtype(dtype)
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public function imports the compiler
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
        torch._C._set_deterministic_algorithms(was_deterministic, warn_only=warned_only)


def check_tensors_have_values(model: nn.Module, unsaved: Collection[str]) -> None:
    """Raises for a tensor that neither the checkpoint, `__init__` nor `_init_weights` has filled."""
    for name, slot in _find_slots(model).items():
        if name in unsaved and not slot.tensor.is_meta and slot.tensor.isnan().any():
            raise _no_value(name)
    for prefix, module in model.named_modules():
        for key, value in vars(module).items():
            items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
            is_plain = key not in ("_parameters", "_buffers")
            if is_plain and any(isinstance(item, Tensor) and item.is_meta for item in items):
                raise _no_value(f"{prefix}.{key}".lstrip("."))


def _no_value(name: str) -> ValueError:
    return ValueError(
        f"{name} is not in the checkpoint, and the model's __init__ gives it no value of its own. "
        "Add it to the checkpoint, or change the model's code to compute it in forward."
    )
