"""The repaired subclass of a model's class: it builds and loads as the model's code expects."""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import cast

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PretrainedConfig, PreTrainedModel

from ...compat.loader import HAS_CONVERSIONS
from ...structure.vocabulary import look_for_embeddings
from . import configs, generation, own_loader, ties, unsaved_tensors
from .code_names import find_own_method, is_custom, names_in_class, parameter_names
from .old_methods import OldMethods
from .repairs import note_repair
from .subclasses import make_subclass, original_class
from .unsaved_tensors import EmptyBuild, current_build

# Whether classes that transformers fetches now are to be repaired.
is_repairing: ContextVar[bool] = ContextVar("is_repairing", default=False)
# The outermost repaired model whose `__init__` is running.
_under_construction: ContextVar[PreTrainedModel | None] = ContextVar("under_construction", default=None)


@contextmanager
def repairing() -> Iterator[None]:
    """Has the Auto classes repair the remote code that they load inside the block, with or without a `QuantConfig`."""
    token = is_repairing.set(True)
    try:
        yield
    finally:
        is_repairing.reset(token)


@contextmanager
def building_empty() -> Iterator[None]:
    """As `repairing`, with parameters on `meta`. Old code may compute with its other tensors as it is built."""
    with repairing(), unsaved_tensors.building_without_weights():
        yield


class _OldBaseModel(PreTrainedModel):
    """Stands between a model's own classes and `PreTrainedModel`."""

    _is_built = False
    _empty_build: EmptyBuild | None = None

    @classmethod
    def from_pretrained(cls, *args: object, **kwargs: object) -> object:
        own_loader.restore_hidden_settings(cls, kwargs)
        return super().from_pretrained(*args, **kwargs)

    @classmethod
    def get_init_context(cls, *args: object, **kwargs: object) -> list[object]:
        """Replaces the library's way of building without weights, which also leaves other tensors without values."""

        def leaves_tensors_empty(context: object) -> bool:
            name = getattr(getattr(context, "func", None), "__name__", None)
            return isinstance(context, torch.device) or name in ("no_init_weights", "init_empty_weights")

        contexts = [
            context for context in super().get_init_context(*args, **kwargs) if not leaves_tensors_empty(context)
        ]
        return [*contexts, unsaved_tensors.building_without_weights()]

    def post_init(self) -> None:
        self._ran_post_init = True
        if HAS_CONVERSIONS:
            super().post_init()
            return
        self._keep_in_fp32_modules = None  # release 4.57 refuses a name that this submodel does not hold
        super().post_init()
        del self._keep_in_fp32_modules

    def _init_weights(self, module: nn.Module) -> None:
        """The library would also fill rotary buffers, by calling methods that old code lacks. They have values."""
        if module._parameters:
            super()._init_weights(module)

    def get_input_embeddings(self) -> nn.Module:
        """Other libraries, such as PEFT, ask for these whether or not the model's code says where they are."""
        try:
            return super().get_input_embeddings()
        except NotImplementedError:
            if (table := look_for_embeddings(self)) is None:
                raise
            note_repair(self, "embeddings")
            return table

    def get_extended_attention_mask(
        self, attention_mask: Tensor | None, input_shape: tuple[int, ...], *args: object, **kwargs: object
    ) -> Tensor:
        """Some code counts on the tokenizer's mask. Calibration and `generate` leave out one that is all ones."""
        if attention_mask is None:
            attention_mask = torch.ones(input_shape, device=self.device)
        return super().get_extended_attention_mask(attention_mask, input_shape, *args, **kwargs)

    def get_expanded_tied_weights_keys(self, *args: object, **kwargs: object) -> dict[str, str]:
        if not ties.ties_by_assignment(self):
            return super().get_expanded_tied_weights_keys(*args, **kwargs)
        return dict(self.all_tied_weights_keys) if self._is_built else {}

    def tie_weights(self, *args: object, **kwargs: object) -> None:
        if HAS_CONVERSIONS and not self._is_built and ties.ties_by_assignment(self):
            ties.assign_tied_weights(self)
        else:
            super().tie_weights(*args, **kwargs)

    def _move_missing_keys_from_meta_to_device(self, missing: Collection[str], *args: object, **kwargs: object) -> None:
        with self._keeping_unsaved_tensors(missing):
            super()._move_missing_keys_from_meta_to_device(missing, *args, **kwargs)

    def _move_missing_keys_from_meta_to_cpu(self, missing: Collection[str], *args: object, **kwargs: object) -> None:
        """The same step in transformers 4."""
        with self._keeping_unsaved_tensors(missing):
            super()._move_missing_keys_from_meta_to_cpu(missing, *args, **kwargs)

    @contextmanager
    def _keeping_unsaved_tensors(self, missing: Collection[str]) -> Iterator[None]:
        build = self.__dict__.pop("_empty_build")
        tied = getattr(self, "all_tied_weights_keys", None) or ties.find_shared_parameters(self)
        has_a_source = {name for pair in tied.items() if not set(pair) <= set(missing) for name in pair}
        with unsaved_tensors.keeping_unsaved_tensors(self, build, set(missing) - has_a_source - tied.keys()) as names:
            yield
        self._unsaved_tensors = names


def is_repaired(model: object) -> bool:
    return isinstance(model, _OldBaseModel) or (isinstance(model, type) and issubclass(model, _OldBaseModel))


def repair_model_class(cls: type[PreTrainedModel]) -> type[PreTrainedModel]:
    """The repaired subclass of a custom model class."""
    if is_repaired(cls):
        return cls
    if cls.__bases__[1:] == (GenerationMixin,) and cls.__bases__[0].__name__ == cls.__name__:
        cls = cls.__bases__[0]  # the Auto classes make such a subclass, which does not follow the old conventions
    return _make_repaired_class(cast(Hashable, cls))


@cache
def _make_repaired_class(original: type[PreTrainedModel]) -> type[PreTrainedModel]:
    before: list[type] = []
    after: list[type] = [_OldBaseModel]
    members: dict[str, object] = {"__init__": _adapt_init(original)}

    is_current = generation.follows_current_conventions(original)
    if forward := generation.adapt_forward(original, is_current):
        members["forward"] = forward
    generates = hasattr(original, "prepare_inputs_for_generation") or hasattr(original, "generate")
    if generates and not is_current:
        before.append(generation.GenerationAdapter)
        after.append(generation.OldGenerationMixin)
    elif generates:
        before += [generation.CacheRenamer] if forward else []
        after += [] if issubclass(original, GenerationMixin) else [GenerationMixin]

    if find_own_method(original, "from_pretrained"):
        members["from_pretrained"] = classmethod(_adapt_loader(original))
    own_tie = find_own_method(original, "tie_weights")
    if HAS_CONVERSIONS and own_tie and "missing_keys" not in parameter_names(own_tie):
        members["tie_weights"] = _adapt_tie_weights(original)
    if original.config_class is not None and issubclass(original.config_class, PretrainedConfig):
        members["config_class"] = configs.repair_config_class(original.config_class)
    if isinstance(getattr(original, "_supports_sdpa", None), property):
        members["_supports_sdpa"] = True  # it asks a part that is not built yet, and used to be read from the class
    if getattr(original, "_supports_flash_attn_2", False):
        members["_supports_flash_attn"] = True
    return make_subclass(original, _make_repaired_class, before=before, after=[*after, OldMethods], members=members)


def _adapt_init(original: type[PreTrainedModel]) -> Callable[..., None]:
    @wraps(original.__init__)
    def init(self: _OldBaseModel, *args: object, **kwargs: object) -> None:
        for value in (*args, *kwargs.values()):
            if isinstance(value, PretrainedConfig):
                configs.repair_config(value, names_in_class(original))
        if _under_construction.get() is not None:
            original.__init__(self, *args, **kwargs)
            return
        own_loader.note_construction(type(self), args, kwargs)
        if (build := current_build.get()) is not None:
            build.remember_call(args, kwargs)
        token = _under_construction.set(self)
        try:
            with repairing():
                original.__init__(self, *args, **kwargs)
        finally:
            _under_construction.reset(token)
        finish_construction(self)
        if build is not None and not build.real:
            unsaved_tensors.release_parameters(self)
            self._empty_build = build

    return init


def _adapt_loader(original: type[PreTrainedModel]) -> Callable[..., object]:
    def from_pretrained(cls: type[PreTrainedModel], source: object, *args: object, **kwargs: object) -> object:
        loader = super(_make_repaired_class(cast(Hashable, original)), cls).from_pretrained
        return own_loader.load_with_own_loader(cls, loader, source, *args, **kwargs)

    return from_pretrained


def _adapt_tie_weights(original: type[PreTrainedModel]) -> Callable[..., None]:
    def tie_weights(self: _OldBaseModel, *args: object, **kwargs: object) -> None:
        """The model's own method takes no arguments. It runs during the build, and what it tied is kept by name."""
        if self._is_built:
            PreTrainedModel.tie_weights(self, *args, **kwargs)
        else:
            original.tie_weights(self)

    return tie_weights


def adopt_submodel(model: PreTrainedModel, config: PretrainedConfig) -> None:
    """Called as each model starts its `PreTrainedModel.__init__`. Repairs it if it is part of a repaired model."""
    if _under_construction.get() is None:
        return
    if is_custom(type(model)):
        model.__class__ = repair_model_class(type(model))
        if isinstance(config, PretrainedConfig):
            configs.repair_config(config, names_in_class(type(model)))
            _choose_attention(model, config)
    if current_build.get() is not None and not find_own_method(type(model), "init_weights"):
        vars(model)["init_weights"] = lambda: None  # the library skips it only where the whole build is on `meta`


def _choose_attention(model: PreTrainedModel, config: PretrainedConfig) -> None:
    """Calls the hook with which old code declined SDPA, for a model whose scores it would compute differently."""
    if config._attn_implementation is None and find_own_method(type(model), "_check_and_enable_sdpa"):
        model._check_and_enable_sdpa(config, hard_check_only=False)
        config._attn_implementation = config._attn_implementation or "eager"


def finish_construction(model: _OldBaseModel) -> None:
    """Does for the model and its submodels what the library expects their `__init__` to have done."""
    submodels = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    for submodel in reversed(submodels):
        if is_repaired(submodel) and not submodel._is_built:
            _finish_submodel(submodel, model)
        vars(submodel).pop("init_weights", None)


def _finish_submodel(submodel: _OldBaseModel, model: _OldBaseModel) -> None:
    if not submodel.__dict__.pop("_ran_post_init", False):
        submodel.init_weights = lambda: None  # code that does not call it has initialised itself
        _OldBaseModel.post_init(submodel)
        note_repair(model, "post_init")
    if HAS_CONVERSIONS and ties.ties_by_assignment(submodel):
        submodel.tie_weights()
        shared = ties.find_shared_parameters(submodel)
        declared = {
            f"{name}.{target}": f"{name}.{source}"
            for name, child in submodel.named_modules()
            if name and isinstance(child, PreTrainedModel)
            for target, source in child.all_tied_weights_keys.items()
            if f"{name}.{target}" not in {*shared, *shared.values()}
        }
        submodel.all_tied_weights_keys = declared | shared
        submodel._tied_weights_keys = dict(shared)
        if shared or type(submodel)._tied_weights_keys:
            note_repair(model, "ties")
    if isinstance(submodel, generation.GenerationAdapter):
        submodel._conventions = generation.read_conventions(submodel)
        if not submodel._conventions.takes_cache_class:  # assisted decoding could not cut such a cache short
            submodel._is_stateful = True
        note_repair(model, "generation")
    submodel._is_built = True


def repair_built_model(model: PreTrainedModel) -> None:
    """Makes the repairs that are still possible on a model that transformers has built by itself."""
    unrepaired = [
        module
        for module in model.modules()
        if isinstance(module, PreTrainedModel) and is_custom(type(module)) and not is_repaired(module)
    ]
    for submodel in reversed(unrepaired):
        auto_class, repaired = submodel._auto_class, repair_model_class(type(submodel))
        submodel.__class__, submodel._auto_class = repaired, auto_class
        if isinstance(submodel._tied_weights_keys, list | tuple | set) and HAS_CONVERSIONS:
            submodel._tied_weights_keys = {name: name for name in submodel._tied_weights_keys}  # saving reads the keys
        if isinstance(submodel, generation.GenerationAdapter):
            submodel._conventions = generation.read_conventions(submodel)
            submodel._is_stateful = not submodel._conventions.takes_cache_class
            note_repair(model, "generation")
        if submodel.can_generate() and getattr(submodel, "generation_config", None) is None:
            submodel.generation_config = GenerationConfig.from_model_config(submodel.config)
        submodel._is_built = True


def restore_original_classes(model: PreTrainedModel) -> None:
    """Gives a model that needed no repair its own class back."""
    for module in filter(is_repaired, model.modules()):
        module.__class__ = original_class(type(module))
