"""The architectures that are exported with no template, and the metadata that llama.cpp reads for each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

from transformers import PretrainedConfig

from ...log import warn_once

Settings = dict[str, int | float | str | None]  # by their keys, without the architecture's name. None is left out.

TEMPLATE_ADVICE = (
    "Convert the original model to an F16 file with llama.cpp's convert_hf_to_gguf.py, and pass that as the template: "
    "export_template= in QuantConfig, template= in export, or --template."
)
_SILU = {"hidden_act": ("silu", "swish")}
_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")


def head_size(config: PretrainedConfig) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def refuse_setting(name: str, found: object, assumed: object) -> NoReturn:
    raise ValueError(
        f"This model has {name}={found!r:.80}, and llama.cpp's code for it assumes {assumed!r:.80}, so a GGUF file "
        "would give wrong results. Export to another format."
    )


def _sizes(config: PretrainedConfig) -> Settings:
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
    }


def _decoder(config: PretrainedConfig) -> Settings:
    return {
        **_sizes(config),
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }


def _without_window(config: PretrainedConfig) -> Settings:
    """llama.cpp attends to every token in these architectures, which is the same within the window."""
    window = getattr(config, "sliding_window", None)
    uses_window = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and uses_window and window < config.max_position_embeddings:
        warn_once(f"llama.cpp ignores this model's sliding window, so its results differ after {window} tokens.")
    return _decoder(config)


def _experts(config: PretrainedConfig) -> Settings:
    count = getattr(config, "num_local_experts", None) or config.num_experts
    return {"expert_count": count, "expert_used_count": config.num_experts_per_tok}


def _granite(config: PretrainedConfig) -> Settings:
    return {
        **_decoder(config),
        "attention.scale": float(config.attention_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": float(config.logits_scaling),
    }


def _qwen3_moe(config: PretrainedConfig) -> Settings:
    return {**_without_window(config), **_experts(config), "expert_feed_forward_length": config.moe_intermediate_size}


def _gemma(config: PretrainedConfig, period: int, blocks_of_27b: int) -> Settings:
    """Every `period`th block attends to all tokens. llama.cpp tells how to scale queries by the number of blocks."""
    blocks = config.num_hidden_layers
    kinds = ["sliding_attention" if (block + 1) % period else "full_attention" for block in range(blocks)]
    if list(getattr(config, "layer_types", None) or kinds) != kinds:
        refuse_setting("layer_types", config.layer_types, f"full attention in one block of {period}")
    scalar = config.hidden_size // config.num_attention_heads if blocks == blocks_of_27b else head_size(config)
    if config.query_pre_attn_scalar != scalar:
        refuse_setting("query_pre_attn_scalar", config.query_pre_attn_scalar, scalar)
    cap = config.final_logit_softcapping
    return {
        **_decoder(config),
        "attention.sliding_window": config.sliding_window,
        "final_logit_softcapping": cap and float(cap),
    }


def _gemma2(config: PretrainedConfig) -> Settings:
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        if not getattr(config, name):
            refuse_setting(name, None, "a number")
    return {**_gemma(config, 2, 46), "attn_logit_softcapping": float(config.attn_logit_softcapping)}


def _phi3(config: PretrainedConfig) -> Settings:
    return {**_without_window(config), "attention.sliding_window": config.sliding_window or 0}


def _gpt2(config: PretrainedConfig) -> Settings:
    return {
        **_sizes(config),
        "feed_forward_length": config.n_inner or 4 * config.n_embd,
        "attention.layer_norm_epsilon": float(config.layer_norm_epsilon),
    }


@dataclass(frozen=True)
class Target:
    architecture: str  # llama.cpp's name, and a key of `ARCHITECTURES`
    settings: Callable[[PretrainedConfig], Settings]
    # Settings that no file states, and the values for which llama.cpp is right. A config may lack any of them.
    assumed: Mapping[str, tuple[object, ...]] = field(default_factory=lambda: _SILU)
    rotary_kinds: tuple[str, ...] = ("default", "dynamic", "linear", "yarn")  # none if it has no rotary positions


_NO_BIASES = {"attention_bias": (False,)}
_GEMMA = {"hidden_activation": _GELU, "use_bidirectional_attention": (False, None), **_NO_BIASES}
_WITH_LLAMA_3 = (*Target.rotary_kinds, "llama3")

# By the `model_type` of the language model's config.
TARGETS = {
    "llama": Target("llama", _decoder, rotary_kinds=_WITH_LLAMA_3),
    "mistral": Target("llama", _without_window, rotary_kinds=_WITH_LLAMA_3),
    "mixtral": Target("llama", lambda config: _without_window(config) | _experts(config), rotary_kinds=_WITH_LLAMA_3),
    "qwen2": Target("qwen2", _without_window),
    "qwen3": Target("qwen3", _without_window, _SILU | _NO_BIASES),
    "qwen3_moe": Target(
        "qwen3moe",
        _qwen3_moe,
        {**_SILU, **_NO_BIASES, "norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([], None)},
    ),
    "gemma2": Target("gemma2", _gemma2, {**_GEMMA, "tie_word_embeddings": (True,)}, ("default",)),
    "gemma3_text": Target(
        "gemma3",
        lambda config: _gemma(config, 6, 62),
        {**_GEMMA, "attn_logit_softcapping": (None,)},
        ("default", "linear"),
    ),
    "phi3": Target("phi3", _phi3, rotary_kinds=("default", "longrope")),
    "granite": Target("granite", _granite),
    "granitemoe": Target("granitemoe", lambda config: _granite(config) | _experts(config)),
    "gpt2": Target(
        "gpt2",
        _gpt2,
        {"activation_function": _GELU, "scale_attn_weights": (True,), "scale_attn_by_inverse_layer_idx": (False,)},
        rotary_kinds=(),
    ),
}


def find_target(config: PretrainedConfig) -> Target:
    """Raises unless llama.cpp computes what a language model with this config does."""
    if (target := TARGETS.get(config.model_type)) is None:
        raise ValueError(
            f"A {config.model_type!r} model needs a template to be exported to GGUF; only {', '.join(TARGETS)} "
            f"need none. {TEMPLATE_ADVICE}"
        )
    for name, values in target.assumed.items():
        if (found := getattr(config, name, values[0])) not in values:
            refuse_setting(name, found, values[0])
    return target
