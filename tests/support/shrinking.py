"""Builds a small random model of any causal architecture, by shrinking its default config."""

import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig

_MOST_VALUES = 20_000_000
_WIDEST = 4096  # calibration costs the cube of this
VOCABULARY = 320
_DEPTH = r"(num_hidden|num|n|decoder|encoder)_layers?"
# The first rule that matches a setting's whole name gives its largest value.
_RULES = {
    r"vocab_size(_per_layer_input)?": VOCABULARY,
    r"max_position_embeddings|n_positions": 256,
    r"(moe|shared|expert)_.*(intermediate|hidden)_size|shared_intermediate_size": 96,
    r"(\w*dense_)?intermediate_size(_mlp)?|(\w+coder_)?ffn_(dim|hidden_size)|n_inner|d_?ff|dim_ff": 160,
    r"(attention_)?hidden_size|n_embd|d_model|emb(ed)?_dim|embedding_size|word_embed_proj_dim": 128,
    r"lru_width|mamba_d_ssm": 128,
    r"\w+_lora_rank": 64,
    r"qk_[rn]ope_head_dim|rotary_dim|(mamba_d|ssm)_state(_size)?|state_size|(mamba_)?chunk_size": 16,
    r"(\w+_)?head_dim|kv_channels|hidden_size_per_layer_input": 32,
    r"num_key_value_heads|num_experts_per_tok(en)?|moe_(top)?k|top_k_experts": 2,
    r"(num|n|\w+coder)_(attention_)?heads?|attention_heads|(linear|index|mamba)_(num|n)_(key_|value_)?heads": 4,
    r"(num|num_local|n_routed|moe_num)_experts": 4,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace": 1,
}
# Where a default is missing, or a size must follow from others.
_SETTINGS = {
    ("deepseek_v2", "dots1"): {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"): {"head_dim": 32},
    ("bailing_hybrid",): {"num_experts": 16},
    ("bamba",): {"attn_layer_indices": [1]},
    ("gemma3n_text",): {"num_kv_shared_layers": 0},
    ("granitemoehybrid",): {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    ("jamba",): {"attn_layer_period": 2, "attn_layer_offset": 1},
    ("lfm2_moe",): {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    ("mamba2",): {"num_heads": 8},
    ("nemotron",): {"num_key_value_heads": 2},
    ("recurrent_gemma",): {"num_hidden_layers": 3},
    ("reformer",): {"axial_pos_embds_dim": [64, 64]},
    ("xmod",): {"default_language": "en_XX"},
    ("zamba2",): {"attention_hidden_size": 256},
}


def _capped(name, value):
    most = next((most for rule, most in _RULES.items() if re.fullmatch(rule, name)), None)
    if type(value) is not int:
        return value
    if re.search("token_(id|index)$", name) and value >= VOCABULARY:
        return 1
    return value if most is None else min(value, most)


def _shrunk(config, changes):
    old = config.to_dict()
    depths = {name: value for name, value in old.items() if re.fullmatch(_DEPTH, name) and type(value) is int}
    lengths = {depth for depth in depths.values() if depth > 4}
    by_layer = [name for name, value in old.items() if isinstance(value, list) and len(value) in lengths]
    is_mixed = any(isinstance(old[name][0], str) and len(set(old[name])) > 1 for name in by_layer)
    depth = 4 if is_mixed else 2
    new = {name: small for name, value in old.items() if (small := _capped(name, value)) != value}
    new |= {name: value if value <= 4 else depth for name, value in depths.items()}
    for name in by_layer:
        new[name] = kept = [_capped(name, value) for value in old[name][:depth]]
        if isinstance(kept[0], str) and len(set(kept)) == 1:  # a hybrid must keep both kinds of layer
            kept[-1] = next((kind for kind in old[name] if kind != kept[0]), kept[0])
    for name, inner in vars(config).items():
        if isinstance(inner, PretrainedConfig):
            new[name] = _shrunk(inner, {}).to_dict()
    if "kv_lora_rank" in old:  # latent attention has a key for each head, and rotates a part of it
        new["num_key_value_heads"] = 4
        if old.get("head_dim") and old["head_dim"] == old.get("qk_rope_head_dim"):
            new["head_dim"] = 16
    if old.get("is_decoder") is False:
        new["is_decoder"] = True
    return type(config)(**new | changes)


def small_config(model_type, **changes):
    own = next((settings for types, settings in _SETTINGS.items() if model_type in types), {})
    return _shrunk(AutoConfig.for_model(model_type), own | changes)


@torch.no_grad()
def small_model(model_type, **changes):
    config = small_config(model_type, **changes)
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config)
    if (size := sum(tensor.numel() for tensor in (*empty.parameters(), *empty.buffers()))) > _MOST_VALUES:
        raise ValueError(f"{model_type} still has {size:,} values.")
    if (width := max(getattr(module, "in_features", 0) for module in empty.modules())) > _WIDEST:
        raise ValueError(f"{model_type} still has a layer with {width:,} inputs.")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        for parameter in model.parameters():  # zeros and ones would hide a lost bias or a wrong fold
            if parameter.is_floating_point() and parameter.numel() > 1 and parameter.min() == parameter.max():
                parameter += torch.randn_like(parameter) * 0.02
    return model
