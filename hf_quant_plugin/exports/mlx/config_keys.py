"""mlx-lm reads config.json as models were published, and transformers 5 saves some settings in other ways."""

from typing import Any

from transformers import PretrainedConfig


def published_keys(config: PretrainedConfig) -> dict[str, Any]:
    """Returns keys to add to a language model's settings. Without them mlx-lm fails, or uses defaults in silence."""
    aliases = {alias: vars(config)[name] for alias, name in config.attribute_map.items() if name in vars(config)}
    return aliases | _rope_by_kind_of_attention(getattr(config, "rope_parameters", None) or {})


def _rope_by_kind_of_attention(rope: dict[str, Any]) -> dict[str, Any]:
    if not {"full_attention", "sliding_attention"} <= rope.keys():
        return {}
    scaling = {key: value for key, value in rope["full_attention"].items() if key != "rope_theta"}
    return {
        "rope_theta": rope["full_attention"]["rope_theta"],
        "rope_local_base_freq": rope["sliding_attention"]["rope_theta"],
        **({} if scaling in ({}, {"rope_type": "default"}) else {"rope_scaling": scaling}),
    }
