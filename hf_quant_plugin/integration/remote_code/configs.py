"""Gives a config the attributes, defaults and rotary settings that it had in transformers 4."""

import inspect
from collections.abc import Callable, Collection, Hashable, Mapping
from contextvars import ContextVar
from functools import cache, wraps
from typing import ClassVar, cast

import torch
from transformers import PretrainedConfig

from ...compat.loader import HAS_CONVERSIONS
from .code_names import is_custom, names_in_class
from .subclasses import make_subclass, original_class

Settings = dict[str, object]

# Every config had these. They are class attributes, so a saved config does not gain them.
OLD_DEFAULTS: Settings = {
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "decoder_start_token_id")),
    **dict.fromkeys(("cross_attention_hidden_size", "finetuning_task", "prefix", "task_specific_params")),
    **dict.fromkeys(("tokenizer_class", "_commit_hash")),
    **dict.fromkeys(("is_decoder", "add_cross_attention", "tie_encoder_decoder", "is_composition"), False),
    **dict.fromkeys(("torchscript", "use_bfloat16", "tf_legacy_loss", "_attn_implementation_autoset"), False),
    "pruned_heads": {},
    "tie_word_embeddings": True,
}
# Generation settings lived on the config too. transformers 5 drops them as it reads config.json.
GENERATION_DEFAULTS: Settings = {
    **dict.fromkeys(("bad_words_ids", "forced_bos_token_id", "forced_eos_token_id", "suppress_tokens")),
    **dict.fromkeys(("begin_suppress_tokens", "exponential_decay_length_penalty")),
    **dict.fromkeys(("do_sample", "early_stopping", "output_scores", "return_dict_in_generate"), False),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty", "length_penalty"), 1.0),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **{"max_length": 20, "top_k": 50, "diversity_penalty": 0.0, "remove_invalid_values": False, "use_cache": True},
}
_ROPE_SETTINGS = ("rope_scaling", "rope_theta")
_is_inside_repaired_config: ContextVar[bool] = ContextVar("is_inside_repaired_config", default=False)
_OldDefaults = type("_OldDefaults", (), {**OLD_DEFAULTS, **GENERATION_DEFAULTS, "__module__": __name__})


class _OldSettings:
    """Keeps `rope_scaling` and `rope_theta` as they were written, and derives `rope_parameters` from them."""

    rope_scaling: ClassVar[Settings | None] = None  # hides the property that would forward it to `rope_parameters`
    dtype: torch.dtype | None
    return_dict: bool

    @property
    def rope_parameters(self) -> Settings:
        """The form that the library's own functions read."""
        if not vars(self).keys() & _ROPE_SETTINGS:
            raise AttributeError("rope_parameters")
        parameters = {"rope_theta": getattr(self, "rope_theta", None), **(self.rope_scaling or {})}
        parameters.setdefault("rope_type", parameters.get("type", "default"))
        for name in ("partial_rotary_factor", "original_max_position_embeddings"):
            if getattr(self, name, None) is not None:
                parameters[name] = getattr(self, name)
        parameters.setdefault("original_max_position_embeddings", getattr(self, "max_position_embeddings", None))
        return parameters

    @rope_parameters.setter
    def rope_parameters(self, parameters: Settings | None) -> None:
        if parameters:
            vars(self).update(_to_old_rope_settings({**vars(self), "rope_parameters": parameters}))

    def convert_rope_params_to_dict(self, **kwargs: object) -> Settings:
        return kwargs

    def to_dict(self) -> Settings:
        """Keeps each part's `model_type` as it was given, since some code checks it. The library saves the class's."""
        settings: Settings = super().to_dict()  # type: ignore[misc]
        for name, part in vars(self).items():
            if isinstance(part, PretrainedConfig) and isinstance(saved := settings.get(name), dict):
                saved["model_type"] = part.model_type
        return settings

    def standardize_rope_params(self) -> None:
        """`rope_parameters` is in the standard form already."""

    def validate(self) -> None:
        """The library's checks before a save know only today's settings. Old configs check themselves."""

    def _get_generation_parameters(self) -> Settings:
        """transformers 5 refuses to generate or save while this lists anything."""
        return {}

    # The library warns about these two on each model's first call.

    @property
    def use_return_dict(self) -> bool:
        return self.return_dict

    @property
    def torch_dtype(self) -> torch.dtype | None:
        return self.dtype

    @torch_dtype.setter
    def torch_dtype(self, value: torch.dtype | None) -> None:
        self.dtype = value


class _OldBaseConfig(PretrainedConfig):
    """What `super().__init__` reaches in a repaired config."""

    def __init__(self, **kwargs: object) -> None:
        # The library would drop the generation settings, and check the rotary ones by today's rules.
        kept = {name: self.__dict__.pop(name) for name in _ROPE_SETTINGS if name in vars(self)}
        kept |= {name: kwargs.pop(name) for name in (*_ROPE_SETTINGS, *GENERATION_DEFAULTS) if name in kwargs}
        super().__init__(**kwargs)
        for name, value in kept.items():
            setattr(self, name, value)


def _to_old_rope_settings(settings: Mapping[str, object]) -> Settings:
    """Undoes what transformers 5 makes of the rotary settings, in a config's attributes or in its saved form."""
    old = dict(settings)
    parameters = old.pop("rope_parameters", None)
    if not isinstance(parameters, dict):
        return old | ({"rope_scaling": None} if "rope_parameters" in settings else {})
    scaling = dict(parameters)
    for name in ("rope_theta", "partial_rotary_factor"):
        if (value := scaling.pop(name, None)) is not None:
            old.setdefault(name, value)
    if "original_max_position_embeddings" in old:
        scaling.pop("original_max_position_embeddings", None)
    if "type" in scaling or scaling.get("rope_type") == "default":  # old code often counts the keys
        scaling.pop("rope_type", None)
    return old | {"rope_scaling": scaling or None}


def _find_written_init(cls: type) -> Callable[..., None] | None:
    """The `__init__` that custom code wrote. transformers 5 generates one for a subclass that has none."""
    for base in filter(is_custom, cls.__mro__):
        init = vars(base).get("__init__")
        if init is not None and inspect.unwrap(init).__code__.co_filename != "<string>":
            return init
        if inspect.get_annotations(base):  # it declares its settings as fields, which is the new style
            break
    return None


def _is_old_class(cls: type) -> bool:
    return _find_written_init(cls) is not None and "rope_parameters" not in names_in_class(cls)


@cache
def _make_repaired_class(original: type) -> type:
    original_init = _find_written_init(original) or original.__init__  # type: ignore[misc]

    @wraps(original_init)
    def init(self: PretrainedConfig, *args: object, **kwargs: object) -> None:
        token = _is_inside_repaired_config.set(True)
        try:
            original_init(self, *args, **_to_old_rope_settings(kwargs))
        finally:
            _is_inside_repaired_config.reset(token)
        _check_text_rope_is_stated(self, kwargs.get("text_config"))

    after = [_OldBaseConfig, _OldDefaults]
    return make_subclass(original, _make_repaired_class, before=[_OldSettings], after=after, members={"__init__": init})


def _check_text_rope_is_stated(config: PretrainedConfig, saved_text_config: object) -> None:
    """Old releases left defaults out of a saved part, and the library's default rotary bases have changed since."""
    if not isinstance(saved_text_config, dict) or saved_text_config.keys() & {"rope_theta", "rope_parameters"}:
        return
    stated = vars(config).get("rope_theta")
    assumed = (getattr(getattr(config, "text_config", None), "rope_parameters", None) or {}).get("rope_theta")
    if None not in (stated, assumed) and stated != assumed:
        raise ValueError(
            f"config.json has rope_theta {stated}, but its text_config has none, and transformers now assumes "
            f"{assumed} there. Add the right rope_theta to text_config."
        )


def repair_config_class(cls: type) -> type:
    """The class to read an old config with. One that extends a config of the library's is repaired once it is made."""
    extends_library = any(issubclass(base, PretrainedConfig) and not is_custom(base) for base in _bases_above(cls))
    if not HAS_CONVERSIONS or issubclass(cls, _OldSettings) or extends_library or not _is_old_class(cls):
        return cls
    return _make_repaired_class(cast(Hashable, cls))


def init_config(init: Callable[..., None], config: PretrainedConfig, *args: object, **kwargs: object) -> None:
    """Surrounds `PretrainedConfig.__init__`, to repair an old config that a repaired one makes for its part."""
    if _is_inside_repaired_config.get() and (repaired := repair_config_class(type(config))) is not type(config):
        config.__dict__ = _to_old_rope_settings(vars(config))
        config.__class__ = repaired
        _OldBaseConfig.__init__(config, **kwargs)
    else:
        init(config, *args, **kwargs)


def _bases_above(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base is not PretrainedConfig]


def repair_config(config: PretrainedConfig, model_names: Collection[str]) -> None:
    """Repairs, in place, a config that transformers has made, and the custom configs inside it.

    `model_names` are those that the model's code uses. Old code is also met with a config of the library's.
    """
    if not HAS_CONVERSIONS:
        return
    for inner in vars(config).values():
        if isinstance(inner, PretrainedConfig) and is_custom(type(inner)):
            repair_config(inner, ())
    parameters = vars(config).get("rope_parameters") or {}
    is_by_layer = any(isinstance(value, dict) for value in parameters.values())  # old code had no such settings
    if isinstance(config, _OldSettings) or is_by_layer or "rope_parameters" in model_names:
        return
    lacks_one = any(name in model_names and not hasattr(config, name) for name in OLD_DEFAULTS | GENERATION_DEFAULTS)
    reads_old_rope = bool(parameters) and any(name in model_names for name in _ROPE_SETTINGS)
    if _is_old_class(type(config)) or lacks_one or reads_old_rope:
        config.__dict__ = _to_old_rope_settings(vars(config))
        config.__class__ = _make_repaired_class(original_class(type(config)))


def supplied_settings(config: PretrainedConfig, model_names: Collection[str]) -> list[str]:
    """The settings that the model's code reads, and that it would not get from transformers as they were."""
    if not isinstance(config, _OldSettings):
        return []
    defaults = [name for name in OLD_DEFAULTS if name not in vars(config)]
    rope = ["rope_scaling"] if "rope_scaling" in vars(config) else []
    generation = [name for name in GENERATION_DEFAULTS if name not in vars(config)]
    return [name for name in (*rope, *defaults, *generation) if name in model_names]
