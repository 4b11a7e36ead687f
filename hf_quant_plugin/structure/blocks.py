"""Finds a model's blocks, and the layers in a block that share an input."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def holds_as_block(container: nn.Module, child: nn.Module) -> bool:
    """Whether `child`, a direct child of `container`, is one of a run of repeated blocks."""
    if isinstance(container, nn.Sequential):
        return child in _blocks_of_sequential(container)
    return isinstance(container, nn.ModuleList)


def _blocks_of_sequential(container: nn.Sequential) -> list[nn.Module]:
    """Returns the blocks of a `Sequential`, which may also hold the embedding before them and the head after them.

    A block is made of other modules, among them a linear layer. Blocks run from the first to the last member
    whose class is repeated. After an embedding they need no repeats, as a model may have only one.
    """
    members = list(container)
    candidates = [member for member in members if member._modules and _contains(member, (nn.Linear, Conv1D))]
    # Classes are compared by name, as fusion gives some blocks a subclass of the same name.
    counts = Counter(type(member).__name__ for member in candidates)
    repeated = [i for i, member in enumerate(members) if counts[type(member).__name__] > 1]
    span = members[repeated[0] : repeated[-1] + 1] if repeated else []
    if members and _contains(members[0], (nn.Embedding,)):
        # A lone member that holds a list of its own is a whole encoder, and the blocks are inside it.
        span += [member for member in members[1:-1] if not _contains(member, (nn.ModuleList,))]
    return [member for member in candidates if member in span]


def _contains(module: nn.Module, kinds: tuple[type, ...]) -> bool:
    return any(isinstance(inner, kinds) for inner in module.modules())


def modules_outside_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yields `module` and its descendants in the order of their definition, but no block or part of one."""
    yield module
    for child in module.children():
        if not holds_as_block(module, child):
            yield from modules_outside_blocks(child)


def candidate_blocks(module: nn.Module, layers: Collection[nn.Module], name: str = "") -> dict[str, nn.Module]:
    """Returns by name the outermost blocks that hold any of `layers`.

    Running the model then shows which of them are called, and in what order.
    """
    # A `Sequential` of one class can be replayed member by member, even if its members are bare layers.
    is_uniform = isinstance(module, nn.Sequential) and len({type(child) for child in module.children()}) == 1
    found: dict[str, nn.Module] = {}
    for leaf, child in module.named_children():
        path = f"{name}.{leaf}".lstrip(".")
        is_block = is_uniform or holds_as_block(module, child)
        if not is_block or isinstance(child, nn.ModuleList | nn.ModuleDict):
            found |= candidate_blocks(child, layers, path)
        elif any(inner in layers for inner in child.modules()):
            found[path] = child
    return found


@contextmanager
def watching_inputs(layers: Iterable[nn.Module], watch: Callable[[nn.Module, Tensor], None]) -> Iterator[None]:
    """Calls `watch` with a layer and its first argument, before each call of one of `layers`."""

    def hook(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        watch(layer, args[0] if args else next(iter(kwargs.values())))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def input_groups(run: Callable[[], object], layers: Collection[nn.Module]) -> list[list[nn.Module]]:
    """Groups the layers that `run` hands the very same tensors, in the order that it calls them.

    A layer that is not called gets a group of its own, at the end.
    """
    inputs: dict[nn.Module, list[tuple[Tensor, int]]] = {}  # holding the tensors keeps their ids from being reused
    with watching_inputs(layers, lambda layer, x: inputs.setdefault(layer, []).append((x, x._version))):
        run()
    groups: dict[Hashable, list[nn.Module]] = {}
    for layer, calls in inputs.items():
        groups.setdefault(tuple((id(x), version) for x, version in calls), []).append(layer)
    return [*groups.values(), *([layer] for layer in layers if layer not in inputs)]
