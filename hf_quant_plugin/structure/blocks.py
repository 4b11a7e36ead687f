"""Finds a model's blocks, and the layers in a block that share an input."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn


def candidate_blocks(module: nn.Module, layers: Collection[nn.Module], name: str = "") -> dict[str, nn.Module]:
    """The members of the outermost lists of modules, where they hold any of `layers`. Running the model
    then shows which of them are called, and in what order."""
    kinds = {type(child) for child in module.children()}
    is_list = isinstance(module, nn.ModuleList) or (isinstance(module, nn.Sequential) and len(kinds) == 1)
    found: dict[str, nn.Module] = {}
    for leaf, child in module.named_children():
        path = f"{name}.{leaf}".lstrip(".")
        if not is_list or isinstance(child, nn.ModuleList | nn.ModuleDict):
            found |= candidate_blocks(child, layers, path)
        elif any(inner in layers for inner in child.modules()):
            found[path] = child
    return found


@contextmanager
def watching_inputs(layers: Iterable[nn.Module], watch: Callable[[nn.Module, Tensor], None]) -> Iterator[None]:
    def hook(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        watch(layer, args[0] if args else next(iter(kwargs.values())))

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def input_groups(run: Callable[[], Any], layers: Collection[nn.Module]) -> list[list[nn.Module]]:
    """`layers` in the order that `run` calls them, grouped where they are handed the very same tensors.
    One that is not called stands alone, at the end."""
    inputs: dict[nn.Module, list[tuple[Tensor, int]]] = {}  # holding the tensors keeps their ids apart
    with watching_inputs(layers, lambda layer, x: inputs.setdefault(layer, []).append((x, x._version))):
        run()
    groups: dict[Any, list[nn.Module]] = {}
    for layer, calls in inputs.items():
        groups.setdefault(tuple((id(x), version) for x, version in calls), []).append(layer)
    return [*groups.values(), *([layer] for layer in layers if layer not in inputs)]
