"""Turns a config's rotary settings into llama.cpp's, which are metadata or tensors of factors."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from transformers import PretrainedConfig

from ...formats.gguf.rotary import llama_3_divisors
from .table import Settings, head_size, refuse_setting

Factors = dict[str, list[float]]  # by the name of their tensor

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_YARN_DEFAULTS = {
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
}


def describe_rope(config: PretrainedConfig, kinds: Collection[str]) -> tuple[Settings, Factors]:
    """`kinds` are those of scaling that llama.cpp has for this architecture."""
    rope, local = _read(config)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    kind = "longrope" if kind == "su" else kind
    if kind not in kinds:
        refuse_setting("rope_type", kind, " or ".join(kinds))
    if local.get("rope_type", "default") != "default":
        refuse_setting("a rope_type for sliding attention", local["rope_type"], "default")
    # Of these architectures, only the one with longrope rotates a part of each head.
    share = rope.get("partial_rotary_factor", 1.0) if "longrope" in kinds else 1.0
    width, theta = int(head_size(config) * share), float(rope["rope_theta"])
    settings: Settings = {"rope.freq_base": theta, "rope.dimension_count": width}
    if local:
        settings["rope.freq_base_swa"] = float(local["rope_theta"])
    original = rope.get(_ORIGINAL_CONTEXT) or config.max_position_embeddings
    if kind == "llama3":
        return settings, {"rope_freqs.weight": llama_3_divisors(width // 2, theta, rope["factor"], rope)}
    if kind == "longrope":
        settings["rope.scaling.original_context_length"] = original
        settings["rope.scaling.attn_factor"] = _longrope_gain(rope, config.max_position_embeddings, original)
        return settings, {f"rope_factors_{key}.weight": rope[f"{key}_factor"] for key in ("long", "short")}
    if kind in ("linear", "yarn"):
        factor = rope.get("factor") or config.max_position_embeddings / original
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": float(factor)}
    if kind == "yarn":
        settings["rope.scaling.original_context_length"] = original
        for name, usual in _YARN_DEFAULTS.items():
            if rope.get(name) not in (usual, None):
                refuse_setting(f"YaRN's {name}", rope[name], usual)
    return settings, {}  # "dynamic" changes nothing within the model's context


def _read(config: PretrainedConfig) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Returns the settings for full attention, and any for sliding attention. transformers 4 has them apart."""
    names = ("rope_theta", "partial_rotary_factor", _ORIGINAL_CONTEXT)
    apart = {name: value for name in names if (value := getattr(config, name, None))}
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    local_theta = getattr(config, "rope_local_base_freq", None)
    local = rope.get("sliding_attention") or ({"rope_theta": local_theta} if local_theta else {})
    return {**apart, **rope.get("full_attention", rope)}, local


def _longrope_gain(rope: Mapping[str, Any], context: int, original: int) -> float:
    factor = rope.get("factor") or context / original
    return float(rope.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1)) / math.log(original)))
