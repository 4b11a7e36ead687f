"""The table of llama.cpp's architectures: each one's config, and how its converter changed the tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, PretrainedConfig

from . import configs
from .block_types import FLOAT_DTYPES
from .configs import Settings
from .header import Header
from .metadata import Metadata


class Change(NamedTuple):
    """How to undo what the converter did to a tensor. An order gives the file's index for each of the model's."""

    rows: Callable[[PretrainedConfig, int], Tensor] | None = None  # takes the number of rows
    columns: Callable[[PretrainedConfig, int], Tensor] | None = None
    values: Callable[[Tensor], Tensor] | None = None
    values_to_file: Callable[[Tensor], Tensor] | None = None  # the inverse of `values`


def _swap_axes(count: int, outer: int, first: int, second: int) -> Tensor:
    """The order that turns `[outer, first, second, rest]` into `[outer, second, first, rest]`."""
    return torch.arange(count).view(outer, first, second, -1).transpose(1, 2).flatten()


def _rotary_halves(heads: int, rows: int) -> Tensor:
    """llama.cpp rotates neighbouring features, and transformers pairs the two halves of a head."""
    return _swap_axes(rows, heads, rows // heads // 2, 2)


def _qkv_by_head(rows: int, heads: int, key_heads: int) -> Tensor:
    """The file has all queries, then all keys and all values. The model has each key and value after their queries."""
    by_head = torch.arange(rows).view(heads + 2 * key_heads, -1).split([heads, key_heads, key_heads])
    return torch.cat([part.view(key_heads, -1) for part in by_head], 1).flatten()


def _value_heads(config: PretrainedConfig, count: int) -> Tensor:
    """The file cycles through the key heads, and the model keeps the value heads of each together."""
    key_heads = config.linear_num_key_heads
    return _swap_axes(count, 1, config.linear_num_value_heads // key_heads, key_heads)


def _value_heads_after_keys(config: PretrainedConfig, rows: int) -> Tensor:
    first = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    return torch.cat([torch.arange(first), first + _value_heads(config, rows - first)])


_LOG_OF_NEGATIVE = Change(values=lambda values: torch.log(-values), values_to_file=lambda values: -values.exp())
_MINUS_ONE = Change(values=lambda values: values - 1, values_to_file=lambda values: values + 1)
_NORMS_FROM_ONE = {"*norm.weight": _MINUS_ONE}
_ROTARY_HALVES = {
    "*.attn_q.*": Change(rows=lambda config, rows: _rotary_halves(config.num_attention_heads, rows)),
    "*.attn_k.*": Change(rows=lambda config, rows: _rotary_halves(config.num_key_value_heads, rows)),
}
_BLOOM_QKV = {"*.attn_qkv.*": Change(rows=lambda config, rows: _qkv_by_head(rows, config.n_head, config.n_head))}
_FALCON_QKV = {
    "*.attn_qkv.*": Change(
        rows=lambda config, rows: _qkv_by_head(rows, config.num_attention_heads, config.num_kv_heads)
    )
}
_DELTA_NET = {
    "*.ssm_norm.weight": Change(),
    **_NORMS_FROM_ONE,
    "*.ssm_a": _LOG_OF_NEGATIVE._replace(rows=_value_heads),
    **dict.fromkeys(("*.ssm_dt.*", "*.ssm_alpha.*", "*.ssm_beta.*", "*.attn_gate.*"), Change(rows=_value_heads)),
    **dict.fromkeys(("*.attn_qkv.*", "*.ssm_conv1d.*"), Change(rows=_value_heads_after_keys)),
    "*.ssm_out.weight": Change(columns=_value_heads),
}


@dataclass(frozen=True)
class Architecture:
    """Patterns are globs over the names in the file, and the first that matches counts."""

    settings: Callable[[Metadata], Settings]
    changes: Mapping[str, Change] = field(default_factory=dict)
    # The end of a name in the model -> the name within a block of the file, where the gguf package does not say.
    names: Mapping[str, str] = field(default_factory=dict)
    optional: tuple[str, ...] = ()  # tensors in the file that the model may have no use for
    stop_tokens: tuple[str, ...] = ()  # these end an answer, beside those that the metadata names
    # Its stacks of experts are `[experts, in, out]`, and the gate's outputs alternate with the up projection's.
    interleaves_experts: bool = False


_QWEN_3_5_NAMES = {"linear_attn.dt_bias": "ssm_dt.bias"}
_GEMMA_4_NAMES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
_SHARED_KEYS_AND_VALUES = ("*.attn_k.*", "*.attn_v.*", "*.attn_k_norm.*")

ARCHITECTURES = {
    "bloom": Architecture(configs.bloom, _BLOOM_QKV),
    "falcon": Architecture(configs.falcon, _FALCON_QKV),
    "gemma2": Architecture(configs.gemma2, _NORMS_FROM_ONE, stop_tokens=("<end_of_turn>",)),
    "gemma3": Architecture(configs.gemma3, _NORMS_FROM_ONE, stop_tokens=("<end_of_turn>",)),
    "gemma4": Architecture(
        configs.gemma4,
        names=_GEMMA_4_NAMES,
        optional=_SHARED_KEYS_AND_VALUES,
        stop_tokens=("<eos>", "<turn|>", "<|tool_response>"),
    ),
    "gpt-oss": Architecture(configs.gpt_oss, stop_tokens=("<|return|>", "<|call|>"), interleaves_experts=True),
    "gpt2": Architecture(configs.gpt2),
    "granite": Architecture(configs.granite, _ROTARY_HALVES),
    "granitemoe": Architecture(configs.granite_moe, _ROTARY_HALVES, {"router.weight": "ffn_gate_inp.weight"}),
    "lfm2": Architecture(configs.lfm2),
    "llama": Architecture(configs.llama, _ROTARY_HALVES, stop_tokens=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")),
    "mamba": Architecture(configs.mamba, {"*.ssm_a": _LOG_OF_NEGATIVE}),
    "minimax-m2": Architecture(configs.minimax_m2, names={"e_score_correction_bias": "exp_probs_b.bias"}),
    "nemotron": Architecture(configs.nemotron, _NORMS_FROM_ONE),
    "phi3": Architecture(configs.phi3, stop_tokens=("<|end|>",)),
    "qwen2": Architecture(configs.qwen2),
    "qwen2moe": Architecture(configs.qwen2_moe),
    "qwen3": Architecture(configs.qwen3),
    "qwen35": Architecture(configs.qwen3_5, _DELTA_NET, _QWEN_3_5_NAMES),
    "qwen35moe": Architecture(configs.qwen3_5_moe, _DELTA_NET, _QWEN_3_5_NAMES),
    "qwen3moe": Architecture(configs.qwen3_moe),
    "stablelm": Architecture(configs.stablelm),
    "starcoder2": Architecture(configs.starcoder2),
    "t5": Architecture(configs.t5, optional=("dec.*",)),
    "t5encoder": Architecture(configs.t5),
}


def architecture_of(header: Header) -> Architecture:
    if header.metadata.get("general.type", "model") != "model":
        raise ValueError(f"{header.paths[0]} holds {header.metadata['general.type']!r:.40} data, and not a model.")
    if header.architecture not in ARCHITECTURES:
        raise ValueError(
            f"{header.paths[0]} has the architecture {header.architecture!r:.60}. hf_quant_plugin opens GGUF files of "
            f"{', '.join(ARCHITECTURES)}. For any other, quantize the original model."
        )
    return ARCHITECTURES[header.architecture]


def config_settings(header: Header) -> Settings:
    """Returns what a config.json would hold for the model."""
    architecture, file = architecture_of(header), Metadata(header)
    vocabulary_size = file.shape("token_embd.weight", 2)[0]
    settings = {
        **architecture.settings(file),
        **_token_ids(header, architecture.stop_tokens, vocabulary_size),
        "vocab_size": vocabulary_size,
        "dtype": default_dtype(header),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }
    if file.get("attention.causal") is False:
        raise file.invalid("attention.causal", "True")
    if settings["model_type"] not in CONFIG_MAPPING:
        raise ValueError(f"{header.paths[0]} is a {settings['model_type']} model. Upgrade transformers to run it.")
    return settings


def default_dtype(header: Header) -> str:
    """Returns float32, which llama.cpp computes in, unless widening the file's 16-bit tensors would add much."""
    sizes = header.bytes_by_type()
    halves = [kind for kind, size in sizes.most_common() if kind.name in ("F16", "BF16") and size > sizes.total() / 50]
    return FLOAT_DTYPES[halves[0].name] if halves else "float32"


def _token_ids(header: Header, stop_tokens: tuple[str, ...], vocabulary_size: int) -> Settings:
    def named(role: str) -> int | None:
        value = header.metadata.get(f"tokenizer.ggml.{role}_token_id")
        return value if type(value) is int and 0 <= value < vocabulary_size else None

    tokens = header.metadata.get("tokenizer.ggml.tokens")
    tokens = tokens[:vocabulary_size] if isinstance(tokens, list) else []
    found = [named("eos"), named("eot"), named("eom"), *(tokens.index(each) for each in stop_tokens if each in tokens)]
    stops = list(dict.fromkeys(each for each in found if each is not None))
    return {
        "bos_token_id": named("bos"),
        "pad_token_id": named("padding"),
        "eos_token_id": stops if len(stops) > 1 else next(iter(stops), None),
    }
