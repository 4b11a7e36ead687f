"""Lets model code from before transformers 4.49 generate: it wants a tuple cache, or Cache methods that are gone.

Only the loaded model's class changes. Which kind of code it is shows in the names that its methods use.
"""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin

from ...compat.caches import takes_old_cache

_OLD_NAME = "past_key_values"
# Version 5.27 calls it `cache` inside generate().
_NAME = "cache" if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters else _OLD_NAME
_REMOVED = frozenset({"seen_tokens", "get_usable_length", "from_legacy_cache", "to_legacy_cache"})
_KNOWS_CACHE = frozenset({*_REMOVED, "get_seq_length", "DynamicCache", "EncoderDecoderCache"})


class LegacyCache(DynamicCache):
    """A DynamicCache with its old methods. It also passes for the tuple that it used to be turned into."""

    @classmethod
    def from_legacy_cache(cls, past_key_values: Any = None) -> Any:
        if isinstance(past_key_values, Cache):
            return past_key_values
        made = cls()
        for index, (keys, values) in enumerate(past_key_values or ()):
            made.update(keys, values, index)
        return made

    def to_legacy_cache(self) -> "LegacyCache":
        return self

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.layers[index].keys, self.layers[index].values

    @property
    def seen_tokens(self) -> int:
        return int(self.get_seq_length())

    def get_usable_length(self, new_seq_length: int, layer_idx: int = 0) -> int:
        return int(self.get_seq_length(layer_idx))

    def get_max_length(self, *_: Any) -> None:
        """Version 5 has a method of this name that gives -1, with which old code cuts its mask."""


def _upgraded(value: Any) -> Any:
    if type(value) is DynamicCache:
        value.__class__ = LegacyCache
        if not value.get_seq_length():  # old code masks its window itself, and counts on every key being kept
            vars(value).update(vars(DynamicCache()))
    return value


def _names_used(model: nn.Module) -> set[str]:
    classes = {base for module in model.modules() for base in type(module).__mro__}
    classes -= {*nn.Module.__mro__, GenerationMixin}
    methods = (vars(each).get(name) for each in classes for name in ("forward", "prepare_inputs_for_generation"))
    functions = (inspect.unwrap(method) for method in methods if method is not None)
    return {name for each in functions if isinstance(each, FunctionType) for name in each.__code__.co_names}


def repair(model: Any, custom_models: list[Any]) -> None:
    if not takes_old_cache(model):
        return
    names = _names_used(model)
    prepare = getattr(type(model), "prepare_inputs_for_generation", None)
    prepares_itself = prepare is not None and not prepare.__module__.startswith("transformers.")
    is_tuple = prepares_itself and not names & _KNOWS_CACHE
    is_legacy = bool(names & _REMOVED) or (prepares_itself and "get_max_length" in names)
    if is_legacy:
        for module in filter(takes_old_cache, custom_models):
            module.__class__ = _with_legacy_cache(module.__class__)
    if prepares_itself and isinstance(model, GenerationMixin):
        model.__class__ = _preparing_as_before(model.__class__, is_tuple, is_legacy)


def _subclass(original: type, members: dict[str, Any]) -> type:
    """Under the same name and module, so that saving still finds the original's source."""
    return type(original.__name__, (original,), {"__module__": original.__module__, **members})


@cache
def _with_legacy_cache(original: Any) -> type:
    code: Callable[..., Any] = original.forward
    if "DynamicCache" in code.__code__.co_names:  # the same code, seeing another class under that name
        namespace = {**code.__globals__, "DynamicCache": LegacyCache}
        code = FunctionType(code.__code__, namespace, code.__name__, code.__defaults__, code.__closure__)
        code.__kwdefaults__ = original.forward.__kwdefaults__

    @wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _NAME != _OLD_NAME and _NAME in kwargs:
            kwargs[_OLD_NAME] = kwargs.pop(_NAME)
        return code(self, *map(_upgraded, args), **{name: _upgraded(value) for name, value in kwargs.items()})

    return _subclass(original, {"forward": forward})


@cache
def _preparing_as_before(original: Any, is_tuple: bool, is_legacy: bool) -> type:
    prepare = original.prepare_inputs_for_generation
    parameters = inspect.signature(prepare).parameters
    if _OLD_NAME not in parameters:
        return original

    def prepare_inputs_for_generation(self: Any, input_ids: Tensor, inputs_embeds: Any = None, **kwargs: Any) -> Any:
        past = kwargs.pop(_NAME, None)
        past = _upgraded(past) if is_legacy else past
        seen = int(past.get_seq_length()) if isinstance(past, Cache) else None
        if inputs_embeds is not None:
            kwargs["inputs_embeds"] = inputs_embeds
        if "cache_position" in parameters and kwargs.get("cache_position") is None:  # version 5 makes none
            total = input_ids.shape[1] + (0 if inputs_embeds is None else inputs_embeds.shape[1])
            kwargs["cache_position"] = torch.arange(seen or 0, total, device=input_ids.device)
        # Old code knows the first step by there being no cache yet.
        inputs = prepare(self, input_ids, **{_OLD_NAME: None if seen == 0 and is_legacy else past}, **kwargs)
        if seen == 0:
            inputs[_OLD_NAME] = past
        new = next((inputs[name] for name in ("input_ids", "inputs_embeds") if inputs.get(name) is not None), None)
        if new is not None and inputs.get("position_ids") is not None:  # version 5 passes those of the whole text
            inputs["position_ids"] = inputs["position_ids"][..., -new.shape[1] :]
        return inputs

    def update(self: Any, outputs: Any, model_kwargs: Any, *args: Any, **kwargs: Any) -> Any:
        model_kwargs = original._update_model_kwargs_for_generation(self, outputs, model_kwargs, *args, **kwargs)
        return {**model_kwargs, _NAME: outputs[_OLD_NAME]} if _OLD_NAME in tuple(outputs) else model_kwargs

    def validate(self: Any, model_kwargs: Any) -> None:
        original._validate_model_kwargs(self, {name: value for name, value in model_kwargs.items() if name != _NAME})

    def reorder(self: Any, past: Any, beams: Tensor) -> Any:
        if isinstance(past, Cache):
            past.reorder_cache(beams)
            return past
        if not hasattr(original, "_reorder_cache"):
            raise ValueError("This model's code cannot reorder its cache. For beam search, pass use_cache=False.")
        return super(made, self)._reorder_cache(past, beams)  # type: ignore[arg-type]

    members: dict[str, Any] = {
        "prepare_inputs_for_generation": prepare_inputs_for_generation,
        "_update_model_kwargs_for_generation": update,
        "_validate_model_kwargs": validate,
        "_reorder_cache": reorder,
    }
    if is_tuple:  # nothing says how to cut a tuple short, as assisted decoding would
        members |= {"_supports_default_dynamic_cache": classmethod(lambda _: False), "_is_stateful": True}
    made = _subclass(original, members)
    return made
