"""Repairs model code written for older transformers, on the one loaded model and nowhere else."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from torch import nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from ...compat.loader import HAS_CONVERSIONS, is_custom_code
from ...structure.roles import in_block
from . import legacy_cache


def _custom_models(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and is_custom_code(module):
            yield module


def repair(model: Any) -> None:
    for module in _custom_models(model):
        if HAS_CONVERSIONS and isinstance(module._tied_weights_keys, list | tuple | set):
            # Version 5 wants a mapping. Its values matter only for a tied config, which has failed by now.
            module._tied_weights_keys = {name: name for name in module._tied_weights_keys}
    original: Any = type(model)
    if original.__bases__[1:] == (GenerationMixin,) and original.__base__.__name__ == original.__name__:
        original = original.__base__  # the Auto classes of version 4 make such a subclass, with no care for beams
    predates_mixin = hasattr(original, "prepare_inputs_for_generation") and not issubclass(original, GenerationMixin)
    if predates_mixin and is_custom_code(model):
        model.__class__ = _generating_class(original, type(model)._auto_class)
        model.generation_config = GenerationConfig.from_model_config(model.config)
    if is_custom_code(model):
        legacy_cache.repair(model, list(_custom_models(model)))


class _OwnStateGeneration(GenerationMixin):
    """Generation for a model that passes a recurrent state under a name of its own, and takes no Cache."""

    _state_names: frozenset[str]

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _update_model_kwargs_for_generation(self, outputs: Any, model_kwargs: Any, *args: Any, **kwargs: Any) -> Any:
        model_kwargs = super()._update_model_kwargs_for_generation(outputs, model_kwargs, *args, **kwargs)
        for name in self._state_names & set(outputs):
            model_kwargs[name] = outputs[name]
            if not model_kwargs.get("use_cache", True):
                del model_kwargs[name]
        return model_kwargs

    def _beam_search(self, *args: Any, **kwargs: Any) -> Any:
        # Beams change places at each step, and nothing says how to reorder this state.
        return super()._beam_search(*args, **{**kwargs, "use_cache": False})


@cache
def _generating_class(original: Any, auto_class: str | None) -> type:
    """A subclass under the same name and module, so that saving still finds the original's source."""
    members: dict[str, Any] = {"__module__": original.__module__, "_auto_class": auto_class}
    if any(re.search("past_key_value|^cache$", name) for name in inspect.signature(original.forward).parameters):
        return type(original.__name__, (original, GenerationMixin), members)
    names = frozenset(inspect.signature(original.prepare_inputs_for_generation).parameters)
    members |= {"_state_names": names, "_is_stateful": True}
    return type(original.__name__, (original, _OwnStateGeneration, GenerationMixin), members)


def write_counts(model: nn.Module, layers: Collection[str]) -> dict[str, int]:
    """How often each dense layer of the blocks has had its weight written in place."""
    weights = {name: module._parameters.get("weight") for name, module in model.named_modules() if name in layers}
    return {n: w._version for n, w in weights.items() if w is not None and not w.is_inference() and in_block(model, n)}


def check_no_dense_rescale(model: nn.Module, counts_at_load: Mapping[str, int]) -> None:
    """For a model that has rescaled its own weights. A packed layer keeps that apart; a dense one cannot."""
    for name, count in write_counts(model, counts_at_load).items():
        if count > counts_at_load[name]:
            raise RuntimeError(
                f"This model rescales weights as it runs, and has changed {name}, which is dense. A reload would "
                "rescale it twice. Save before the first forward pass, or do not skip that layer."
            )


def guard_loaded_tensors(model: nn.Module, loaded: Collection[str]) -> None:
    """Stops `_init_weights` from changing the tensors called `loaded`. transformers calls it on any module
    that has something left to initialise, and trusts it to spare the rest; older code does not."""
    guarded: dict[int, list[str]] = {}
    for name in loaded:
        owner, _, leaf = name.rpartition(".")
        guarded.setdefault(id(model.get_submodule(owner)), []).append(leaf)
    for module in _custom_models(model):
        module._init_weights = partial(_init_on_copies, module._init_weights, guarded)


def release_loaded_tensors(model: nn.Module) -> None:
    for module in _custom_models(model):
        vars(module).pop("_init_weights", None)


def _init_on_copies(init: Callable[[nn.Module], None], guarded: dict[int, list[str]], module: nn.Module) -> None:
    with _copies_in_place(module, guarded):
        init(module)


@contextmanager
def _copies_in_place(module: nn.Module, guarded: dict[int, list[str]]) -> Iterator[None]:
    originals: list[tuple[Any, str, Any]] = []
    for owner in module.modules():
        for table in (owner._parameters, owner._buffers):
            originals += [(table, name, table[name]) for name in guarded.get(id(owner), ()) if name in table]
    for table, name, tensor in originals:
        copy = tensor.detach().clone()
        table[name] = nn.Parameter(copy, requires_grad=False) if isinstance(tensor, nn.Parameter) else copy
    try:
        yield
    finally:
        for table, name, tensor in originals:
            table[name] = tensor
