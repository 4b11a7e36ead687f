"""The type that each layer has in llama.cpp's mixes, so that a file named after one has that mix's size."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from transformers import PretrainedConfig

from ...methods.ggml_types import GGML_TYPES, MIXES
from .block_types import import_gguf
from .names import EXPERT_NAME, EXPERT_PARTS, numbers_in


class _Place(NamedTuple):
    """What the rules may ask about a layer."""

    block: int
    blocks: int
    heads_per_key: int
    experts: int


class _Rule(NamedTuple):
    type: str
    applies: Callable[[_Place], bool] = lambda place: True


def _at_an_end_or_every_third(place: _Place) -> bool:
    eighth = place.blocks // 8
    return not eighth <= place.block < 7 * place.blocks // 8 or (place.block - eighth) % 3 == 2


def _in_first_eighth(place: _Place) -> bool:
    return place.block < place.blocks // 8


def _has_few_key_heads(place: _Place) -> bool:
    return place.heads_per_key >= 4


# By mix, and then by the layer's role. The first rule that applies counts.
_RULES: dict[str, dict[str, Sequence[_Rule]]] = {
    "q2_k_s": {"values": [_Rule("q4_k", _has_few_key_heads)], "down": [_Rule("q4_k", _in_first_eighth)]},
    "q2_k_m": {
        "values": [_Rule("q4_k", _has_few_key_heads), _Rule("q3_k")],
        "down": [_Rule("q3_k")],
        "output": [_Rule("q3_k")],
    },
    "q3_k_s": {},
    "q3_k_m": {
        "values": [_Rule("q5_k", lambda place: place.block < 2), _Rule("q4_k")],
        "down": [_Rule("q5_k", lambda place: place.block < place.blocks // 16), _Rule("q4_k")],
        "output": [_Rule("q4_k")],
    },
    "q3_k_l": {"values": [_Rule("q5_k")], "down": [_Rule("q5_k")], "output": [_Rule("q5_k")]},
    "q4_k_s": {"values": [_Rule("q5_k", lambda place: place.block < 4)], "down": [_Rule("q5_k", _in_first_eighth)]},
    "q4_k_m": dict.fromkeys(("values", "down"), (_Rule("q6_k", _at_an_end_or_every_third),)),
    "q5_k_s": {},
    "q5_k_m": dict.fromkeys(("values", "down"), (_Rule("q6_k", _at_an_end_or_every_third),)),
}
# A mixture of eight experts, such as Mixtral, has wider attention in every mix.
_WITH_EIGHT_EXPERTS = {"values": "q8_0", "keys": "q8_0", "output": "q5_k"}
# The gguf package's names for the tensors of each role.
_ROLES = {
    "ATTN_V": "values",
    "ATTN_QKV": "values",
    "ATTN_KV_B": "values",
    "ATTN_K": "keys",
    "ATTN_OUT": "output",
    "FFN_DOWN": "down",
    "FFN_DOWN_SHEXP": "down",
}
# llama.cpp widens these types in rows that their blocks do not fill.
_FOR_OTHER_ROWS = {"q4_k": "q5_0", "q5_k": "q5_1"}


def type_in_mix(mix: str, name: str, in_features: int, config: PretrainedConfig) -> str:
    """Returns the type of the layer or stack called `name`. It is not for a head."""
    role, place = _role_of(name), _place_of(name, config.get_text_config(decoder=True))
    rules = _RULES[mix].get(role, ())
    if place.experts == 8 and role in _WITH_EIGHT_EXPERTS:
        rules = () if role == "output" and mix == "q3_k_l" else [_Rule(_WITH_EIGHT_EXPERTS[role])]
    chosen = next((rule.type for rule in rules if rule.applies(place)), MIXES[mix])
    return _FOR_OTHER_ROWS.get(chosen, chosen) if in_features % GGML_TYPES[chosen].block else chosen


def _place_of(name: str, config: PretrainedConfig) -> _Place:
    heads = getattr(config, "num_attention_heads", None) or 1
    return _Place(
        block=int(next(iter(numbers_in(name)), 0)),
        blocks=getattr(config, "num_hidden_layers", 1),
        heads_per_key=heads // (getattr(config, "num_key_value_heads", None) or heads),
        experts=getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None) or 0,
    )


def _role_of(name: str) -> str:
    if match := EXPERT_NAME.fullmatch(name):
        return "down" if "ffn_down_exps" in EXPERT_PARTS[match["part"]] else ""
    return _roles_by_ending().get(re.split(r"\.\d+\.", name, maxsplit=1)[-1], "")


@cache
def _roles_by_ending() -> dict[str, str]:
    """Reads the gguf package's names for these tensors, from after the number of the block."""
    gguf = import_gguf()
    known = gguf.TensorNameMap.block_mappings_cfg
    return {name.partition("{bid}.")[2]: role for key, role in _ROLES.items() for name in known[gguf.MODEL_TENSOR[key]]}
