"""Runs today's `generate` on code that was written for the generation hooks of transformers 4.

`generate` calls `GenerationAdapter`, which calls the model's own hooks with the arguments that they used to get.
Where the model has no hook, or its hook calls `super()`, `OldGenerationMixin` does what the library used to do.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, GenerationConfig, GenerationMixin, LogitsProcessorList, PreTrainedModel
from transformers.utils import ModelOutput

from ...log import warn_once
from .caches import (
    CACHE_NAME,
    OLD_CACHE_NAME,
    REMOVED_CACHE_MEMBERS,
    HybridCache,
    LegacyCache,
    add_old_cache_methods,
)
from .code_names import find_own_method, names_in_calls, names_in_class, names_in_function, parameter_names

if TYPE_CHECKING:
    from transformers import PreTrainedModel as _Model  # what the mixins below are joined to
else:
    _Model = object

Inputs = dict[str, Any]  # a model's keyword arguments

_PREPARE = "prepare_inputs_for_generation"
_UPDATE = "_update_model_kwargs_for_generation"
_REMOVED_HOOKS = (
    *("_prepare_encoder_decoder_kwargs_for_generation", "_get_initial_cache_position"),
    *("adjust_logits_during_generation", "greedy_search", "sample", "beam_search"),
)
_CACHE_NAMES = (OLD_CACHE_NAME, "cache_params")
_SIGNS_OF_CACHE_CLASS = frozenset({*REMOVED_CACHE_MEMBERS, "get_seq_length", "DynamicCache", "EncoderDecoderCache"})


@dataclass(frozen=True)
class Conventions:
    """How one model's code wants to be called."""

    forward_inputs: frozenset[str]
    prepare_inputs: frozenset[str]  # empty if it has no `prepare_inputs_for_generation` of its own
    prepare_names: frozenset[str]  # all that this method mentions
    cache_name: str | None  # None if it has no cache, or passes a state under names of its own
    takes_cache_class: bool  # if not, it makes its own cache on the first step, such as a tuple
    takes_hybrid_cache: bool


def read_conventions(model: PreTrainedModel) -> Conventions:
    prepare = find_own_method(type(model), _PREPARE)
    forward_inputs, prepare_inputs = parameter_names(model.forward), parameter_names(prepare)
    cache_name = next((name for name in _CACHE_NAMES if name in forward_inputs | prepare_inputs), None)
    names = names_in_calls(model)
    knows_cache_class = model._supports_cache_class or bool(names & _SIGNS_OF_CACHE_CLASS)
    return Conventions(
        forward_inputs,
        prepare_inputs,
        frozenset(names_in_function(prepare)),
        cache_name,
        takes_cache_class=cache_name == OLD_CACHE_NAME and knows_cache_class,
        takes_hybrid_cache=bool(names & {"HybridCache", "HybridChunkedCache"}),
    )


def follows_current_conventions(cls: type) -> bool:
    """Whether a class was written for transformers 5, or leaves its forward pass and generation to the library."""
    forward, prepare = find_own_method(cls, "forward"), find_own_method(cls, _PREPARE)
    if prepare is None and (forward is None or "cache" in parameter_names(forward)):
        return True
    if prepare is None and getattr(cls, _PREPARE, GenerationMixin).__module__ != GenerationMixin.__module__:
        return True  # it inherits the hook from one of the library's models
    names = names_in_class(cls)
    uses_new_masks = any(re.fullmatch(r"create_\w*(causal|bidirectional)_mask", name) for name in names)
    return (uses_new_masks or "is_first_iteration" in names) and "cache_position" not in names


def adapt_forward(cls: type, is_current: bool) -> Callable[..., object] | None:
    """A `forward` that takes the cache under either name and gives it its old methods. None if it needs neither."""
    forward = find_own_method(cls, "forward")
    if not isinstance(forward, FunctionType) or OLD_CACHE_NAME not in parameter_names(forward):
        return None
    renames = CACHE_NAME not in parameter_names(forward)
    if is_current and not renames:
        return None
    code = forward if is_current else _with_legacy_cache_class(forward)

    @wraps(forward)
    def adapted(self: PreTrainedModel, *args: object, **kwargs: object) -> object:
        if renames and CACHE_NAME in kwargs:
            kwargs[OLD_CACHE_NAME] = kwargs.pop(CACHE_NAME)
        if not is_current:
            for value in (*args, kwargs.get(OLD_CACHE_NAME)):
                add_old_cache_methods(value)
        return code(self, *args, **kwargs)

    return adapted


def _with_legacy_cache_class(function: FunctionType) -> FunctionType:
    """The same code, seeing `LegacyCache` as `DynamicCache`. This serves a class that the user imported directly."""
    if "DynamicCache" not in function.__code__.co_names or function.__globals__.get("DynamicCache") is not DynamicCache:
        return function
    namespace = {**function.__globals__, "DynamicCache": LegacyCache}
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _NamedCache(NamedTuple):
    """What `_extract_past_from_model_output` gave from release 4.42. Before that, it gave the cache alone."""

    name: str
    cache: object


class CacheRenamer(_Model):
    """For code that follows the conventions of transformers 5, but still calls its cache `past_key_values`."""

    def _validate_model_kwargs(self, model_kwargs: Inputs) -> None:
        super()._validate_model_kwargs({name: value for name, value in model_kwargs.items() if name != CACHE_NAME})

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, inputs_embeds: Tensor | None = None, **kwargs: object
    ) -> Inputs:
        if CACHE_NAME in kwargs and OLD_CACHE_NAME in parameter_names(find_own_method(type(self), _PREPARE)):
            kwargs[OLD_CACHE_NAME] = kwargs.pop(CACHE_NAME)
        if inputs_embeds is not None:
            kwargs["inputs_embeds"] = inputs_embeds
        return super().prepare_inputs_for_generation(input_ids, **kwargs)


class GenerationAdapter(_Model):
    """The hooks as today's `generate` calls them."""

    _conventions: Conventions

    def _validate_model_kwargs(self, model_kwargs: Inputs) -> None:
        own = self._conventions.prepare_inputs
        takes_embeds = not own or "inputs_embeds" in own or self.config.is_encoder_decoder  # an encoder gets them
        if not takes_embeds and model_kwargs.get("inputs_embeds") is not None:
            raise ValueError("This model's code cannot generate from inputs_embeds. Pass input_ids.")
        for name in _REMOVED_HOOKS:
            if find_own_method(type(self), name) and not hasattr(GenerationMixin, name):
                warn_once(f"This model's code defines {name}, which generate() no longer calls. Its text may differ.")
        known = {CACHE_NAME, *own}
        super()._validate_model_kwargs({name: value for name, value in model_kwargs.items() if name not in known})

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> Inputs:
        conventions, cache_name = self._conventions, self._conventions.cache_name
        kwargs = _with_old_cache_name(kwargs | {"inputs_embeds": inputs_embeds}, cache_name)
        cache = add_old_cache_methods(kwargs.get(cache_name or CACHE_NAME))
        new_tokens = _restore_step_inputs(self, input_ids, kwargs, cache)

        # Old code knows the first step by there being no cache yet, and may then make one of its own.
        is_empty = isinstance(cache, Cache) and conventions.takes_cache_class and not cache.get_seq_length()
        if is_empty:
            kwargs[OLD_CACHE_NAME] = None
        inputs = super().prepare_inputs_for_generation(input_ids, **kwargs)
        if is_empty and inputs.get(OLD_CACHE_NAME) is None:
            inputs[OLD_CACHE_NAME] = cache

        if _PREPARE in conventions.prepare_names and isinstance(cache, Cache):
            # It may have called the hook of one of the library's models, which now leaves this to `generate`.
            _cut_to_new_tokens(self, inputs, new_tokens)
        new = inputs.get("input_ids") if inputs.get("input_ids") is not None else inputs.get("inputs_embeds")
        if new is not None and "position_ids" in kwargs and inputs.get("position_ids") is not None:
            inputs["position_ids"] = inputs["position_ids"][..., -new.shape[1] :]  # the caller's are for the whole text
        return inputs

    def _prepare_cache_for_generation(
        self,
        generation_config: GenerationConfig,
        model_kwargs: Inputs,
        mode: object,
        batch_size: int,
        *args: object,
        **kwargs: object,
    ) -> None:
        """Also brings back a mask of ones that `generate` has dropped, if the model's own hook is to lengthen it."""
        length = getattr(generation_config, "_mask_length", None)
        if length and model_kwargs.get("attention_mask") is None and find_own_method(type(self), _UPDATE):
            rows = batch_size * max(generation_config.num_beams, generation_config.num_return_sequences)
            model_kwargs["attention_mask"] = torch.ones(rows, length, dtype=torch.long, device=self.device)
        super()._prepare_cache_for_generation(generation_config, model_kwargs, mode, batch_size, *args, **kwargs)

    def _update_model_kwargs_for_generation(
        self, outputs: ModelOutput, model_kwargs: Inputs, *args: object, **options: object
    ) -> Inputs:
        cache_name = self._conventions.cache_name
        update = super()._update_model_kwargs_for_generation
        accepted = inspect.signature(update).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
            options = {name: value for name, value in options.items() if name in accepted}
        uses_cache = model_kwargs.get("use_cache") is not False
        updated = update(outputs, _with_old_cache_name(model_kwargs, cache_name), *args, **options)
        if cache_name is not None:
            cache = updated.pop(cache_name, None)
            if cache is not None and uses_cache:
                updated[CACHE_NAME] = cache.cache if isinstance(cache, _NamedCache) else cache
        return updated

    def _reorder_cache(self, cache: object, beams: Tensor) -> object:
        if hasattr(cache, "reorder_cache"):
            cache.reorder_cache(beams)
            return cache
        if not hasattr(super(), "_reorder_cache"):
            raise ValueError("This model's code cannot reorder its cache. For beam search, pass use_cache=False.")
        return super()._reorder_cache(cache, beams)


def _with_old_cache_name(inputs: Mapping[str, object], cache_name: str | None) -> Inputs:
    """Also drops the inputs that are None, as old code tests only whether a key is there."""
    return {
        cache_name if cache_name and name == CACHE_NAME else name: value
        for name, value in inputs.items()
        if value is not None
    }


def _restore_step_inputs(model: GenerationAdapter, input_ids: Tensor, kwargs: Inputs, cache: object) -> int:
    """Adds to `kwargs` what `generate` used to pass, and removes what only its later releases pass.

    Returns the number of tokens that are new in this step.
    """
    conventions = model._conventions
    embeds, mask = kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
    is_decoder_only = not model.config.is_encoder_decoder
    given = input_ids.shape[1] + (embeds.shape[1] if embeds is not None and is_decoder_only else 0)
    new = len(kwargs["cache_position"]) if "cache_position" in kwargs else kwargs.get("next_sequence_length") or given

    # transformers 5 drops a mask that is all ones.
    if mask is None and "attention_mask" in conventions.forward_inputs and is_decoder_only:
        if kwargs.get("is_first_iteration") and new == given and isinstance(cache, Cache) and cache.get_seq_length():
            raise ValueError("To go on from a cache, this model's code needs the whole text as input_ids.")
        mask = kwargs["attention_mask"] = input_ids.new_ones(len(input_ids), given)

    total = mask.shape[-1] if mask is not None and is_decoder_only else given
    if isinstance(cache, HybridCache):
        cache.first_length = total
    kwargs.pop("cache_position", None)
    if "cache_position" in conventions.forward_inputs | conventions.prepare_inputs or not conventions.prepare_inputs:
        kwargs["cache_position"] = torch.arange(total - new, total, device=input_ids.device)
    if "num_logits_to_keep" in conventions.prepare_inputs:
        kwargs.setdefault("num_logits_to_keep", 0)  # this keeps all, as assisted decoding needs
    for name in {"next_sequence_length", "is_first_iteration"} - conventions.prepare_names:
        kwargs.pop(name, None)
    return new


def _cut_to_new_tokens(model: PreTrainedModel, inputs: Inputs, new_tokens: int) -> None:
    """Keeps the last tokens of the inputs, and counts their positions from the mask if nothing else has."""
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    mask, positions = inputs.get(f"{prefix}attention_mask"), f"{prefix}position_ids"
    takes_positions = positions in model._conventions.forward_inputs
    if takes_positions and inputs.get(positions) is None and mask is not None and mask.dim() == 2:
        inputs[positions] = (mask.long().cumsum(-1) - 1).masked_fill(mask == 0, 1)
    for name in (f"{prefix}input_ids", positions, "token_type_ids"):
        if inputs.get(name) is not None:
            inputs[name] = inputs[name][..., -new_tokens:].contiguous()


class OldGenerationMixin(GenerationMixin):
    """The hooks as the library used to define them."""

    _conventions: Conventions

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        past_key_values: object = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache_position: Tensor | None = None,
        **kwargs: Any,
    ) -> Inputs:
        """Cuts the inputs to the tokens that the cache has not seen, and counts positions from the mask."""
        accepted, cache_name = self._conventions.forward_inputs, self._conventions.cache_name
        prefix = "decoder_" if self.config.is_encoder_decoder else ""
        inputs = {name: value for name, value in kwargs.items() if name not in ("labels", "next_sequence_length")}
        inputs.pop("is_first_iteration", None)
        if past_key_values is not None:
            inputs[OLD_CACHE_NAME] = past_key_values
        if attention_mask is not None:
            inputs["attention_mask"] = attention_mask
        if cache_position is not None and "cache_position" in accepted:
            inputs["cache_position"] = cache_position

        # A model that takes positions in a cache, but no cache, keeps its state inside itself.
        has_cache = inputs.get(cache_name) is not None if cache_name else "cache_position" in accepted
        if inputs_embeds is not None and not prefix and input_ids.shape[1] == 0:
            new = inputs_embeds.shape[1] if cache_position is None else len(cache_position)
            inputs |= {"input_ids": None, "inputs_embeds": inputs_embeds[:, -new:]}
        else:
            new = input_ids.shape[1] if not has_cache else 1 if cache_position is None else len(cache_position)
            inputs[f"{prefix}input_ids"] = input_ids
            if "inputs_embeds" in accepted:
                inputs["inputs_embeds"] = None
        _cut_to_new_tokens(self, inputs, new)
        return inputs

    def _update_model_kwargs_for_generation(
        self,
        outputs: ModelOutput,
        model_kwargs: Inputs,
        is_encoder_decoder: bool = False,
        standardize_cache_format: bool = False,
        num_new_tokens: int = 1,
    ) -> Inputs:
        """Lengthens the masks, and carries the cache and any state that the model returns under a name it takes."""
        conventions = self._conventions
        model_kwargs = super()._update_model_kwargs_for_generation(
            ModelOutput(), model_kwargs, is_encoder_decoder=is_encoder_decoder, num_new_tokens=num_new_tokens
        )
        if conventions.cache_name is not None:
            model_kwargs[conventions.cache_name] = self._extract_past_from_model_output(outputs).cache
        if model_kwargs.get("use_cache") is not False:
            model_kwargs |= {name: outputs[name] for name in conventions.prepare_inputs.intersection(outputs)}
        return model_kwargs

    def _extract_past_from_model_output(
        self, outputs: ModelOutput, standardize_cache_format: bool = False
    ) -> _NamedCache:
        fields = [name for name in (CACHE_NAME, *_CACHE_NAMES, "mems", "past_buckets_states") if name in tuple(outputs)]
        return _NamedCache(self._conventions.cache_name or OLD_CACHE_NAME, outputs[fields[0]] if fields else None)

    def _prepare_position_ids_for_generation(self, *args: object, **kwargs: object) -> None:
        """Old code counts positions itself, and not always as the library does."""

    def _supports_default_dynamic_cache(self) -> bool:
        return self._conventions.takes_cache_class

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: Inputs, *args: object, **kwargs: object
    ) -> None:
        is_default = generation_config.cache_implementation in (None, "hybrid", "hybrid_chunked")
        wants_one = generation_config.use_cache and model_kwargs.get(CACHE_NAME) is None
        if self._conventions.takes_hybrid_cache and is_default and wants_one:
            model_kwargs[CACHE_NAME] = HybridCache()
        else:
            super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)

    def _beam_search(self, *args: object, **kwargs: object) -> object:
        if self._conventions.cache_name is None:  # beams change places, and nothing says how to reorder its state
            kwargs["use_cache"] = False
        return super()._beam_search(*args, **kwargs)

    def _get_logits_warper(self, *args: object, **kwargs: object) -> LogitsProcessorList:
        """`_get_logits_processor` now includes these."""
        return LogitsProcessorList()
