"""Protects dense weights from old code that writes them: in `_init_weights`, or to rescale them as it runs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from torch import nn
from transformers import PreTrainedModel

from ...structure.roles import in_block
from .code_names import is_custom


def find_custom_models(model: nn.Module) -> list[PreTrainedModel]:
    """The model and its submodels, where their code is not transformers' own."""
    return [module for module in model.modules() if isinstance(module, PreTrainedModel) and is_custom(type(module))]


def guard_loaded_tensors(model: nn.Module, loaded: Collection[str]) -> None:
    """Stops `_init_weights` from changing the tensors named in `loaded`.

    transformers calls it on any module that has something left to initialise, and trusts it to spare the rest.
    Old code does not.
    """
    guarded = defaultdict(list)  # by the id of the module that holds them
    for name in loaded:
        owner, _, leaf = name.rpartition(".")
        guarded[id(model.get_submodule(owner))].append(leaf)
    for submodel in find_custom_models(model):
        submodel._init_weights = partial(_init_on_copies, submodel._init_weights, guarded)


def remove_guard(model: nn.Module) -> None:
    for submodel in find_custom_models(model):
        vars(submodel).pop("_init_weights", None)


def _init_on_copies(init: Callable[[nn.Module], None], guarded: Mapping[int, list[str]], module: nn.Module) -> None:
    with _copies_in_place(module, guarded):
        init(module)


@contextmanager
def _copies_in_place(module: nn.Module, guarded: Mapping[int, list[str]]) -> Iterator[None]:
    originals = [
        (table, name, tensor)
        for owner in module.modules()
        for table in (owner._parameters, owner._buffers)
        for name in guarded.get(id(owner), ())
        if (tensor := table.get(name)) is not None
    ]
    for table, name, tensor in originals:
        copy = tensor.detach().clone()
        table[name] = nn.Parameter(copy, requires_grad=False) if isinstance(tensor, nn.Parameter) else copy  # type: ignore[assignment]
    try:
        yield
    finally:
        for table, name, tensor in originals:
            table[name] = tensor  # type: ignore[assignment]


def write_counts(model: nn.Module, layers: Collection[str]) -> dict[str, int]:
    """How often each of these layers has had its weight written in place, if it is dense and in a block."""
    counts = {}
    for name, module in model.named_modules():
        weight = module._parameters.get("weight") if name in layers else None
        if weight is not None and not weight.is_inference() and in_block(model, name):
            counts[name] = weight._version
    return counts


def check_no_dense_rescale(model: nn.Module, counts_at_load: Mapping[str, int]) -> None:
    """Raises if the model has rescaled a dense weight. A packed layer keeps a rescale apart; a dense one cannot."""
    counts = write_counts(model, counts_at_load)
    if changed := [name for name, count in counts.items() if count > counts_at_load[name]]:
        raise RuntimeError(
            f"This model rescales weights as it runs, and has changed {changed[0]}, which is dense. A reload would "
            "rescale it twice. Save before the first forward pass, or do not skip that layer."
        )
