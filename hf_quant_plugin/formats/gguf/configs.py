"""Builds each architecture's transformers config from a GGUF file's metadata.

transformers' own GGUF configs leave out settings that change the results, such as every kind of rotary scaling.
Where a file does not state a setting, these take the value that llama.cpp does.
"""

from .metadata import Metadata
from .rotary import rotary_settings

Settings = dict[str, object]

_MAX_BLOCKS = 4096
_MAX_HEADS = 4096
_MAX_HEAD_SIZE = 1 << 16


def _blocks(file: Metadata, key: str = "block_count", prefix: str = "blk") -> int:
    """Returns a count of blocks, without those at the end that only predict further tokens."""
    count = file.size(key, file.size("block_count"), most=_MAX_BLOCKS)
    count -= file.size("nextn_predict_layers", 0, least=0, most=count - 1)
    if not any(name.startswith(f"{prefix}.{count - 1}.") for name in file.header.tensors):
        raise file.invalid(key, f"the number of blocks in the file, which has no tensor in {prefix}.{count - 1}")
    return count


def _width(file: Metadata) -> int:
    width = file.shape("token_embd.weight", 2)[1]
    if file.size("embedding_length") != width:
        raise file.invalid("embedding_length", f"{width}, as token_embd.weight has")
    return width


def _heads(file: Metadata) -> int:
    return file.size("attention.head_count", most=min(_MAX_HEADS, _width(file)))


def _head_size(file: Metadata, key: str = "attention.key_length") -> int:
    return file.size(key, _width(file) // _heads(file), most=_MAX_HEAD_SIZE)


def _rotary_width(file: Metadata) -> int:
    return file.size("rope.dimension_count", _head_size(file), most=_head_size(file))


def _experts(file: Metadata) -> int:
    count = file.size("expert_count")
    for name, tensor in file.header.tensors.items():
        if name.endswith(".ffn_down_exps.weight"):
            if tensor.shape[0] != count:
                raise file.invalid("expert_count", f"{tensor.shape[0]}, as {name} has")
            return count
    raise file.invalid("expert_count", "0, as the file has no ffn_down_exps.weight")


def _mixture(file: Metadata, count_name: str) -> Settings:
    return {count_name: _experts(file), "num_experts_per_tok": file.size("expert_used_count", most=_experts(file))}


def _rms_epsilon(file: Metadata) -> float:
    return file.number("attention.layer_norm_rms_epsilon", 1e-5)


def _norm_epsilon(file: Metadata) -> float:
    return file.number("attention.layer_norm_epsilon", 1e-5)


def _attention_sizes(file: Metadata) -> Settings:
    return {
        "hidden_size": _width(file),
        "num_hidden_layers": _blocks(file),
        "num_attention_heads": _heads(file),
        "max_position_embeddings": file.size("context_length"),
    }


def _key_heads(file: Metadata) -> int:
    count = file.size("attention.head_count_kv", _heads(file))
    if _heads(file) % count:
        raise file.invalid("attention.head_count_kv", f"a divisor of the {_heads(file)} heads")
    return count


def _decoder(file: Metadata, usual_theta: float = 10_000.0) -> Settings:
    """The settings that most decoders share."""
    return {
        **_attention_sizes(file),
        **rotary_settings(file, _rotary_width(file), usual_theta),
        "num_key_value_heads": _key_heads(file),
        "intermediate_size": file.size("feed_forward_length"),
    }


def _rms_decoder(file: Metadata, usual_theta: float = 10_000.0) -> Settings:
    return {**_decoder(file, usual_theta), "head_dim": _head_size(file), "rms_norm_eps": _rms_epsilon(file)}


def _partial_rotary(file: Metadata) -> Settings:
    return {"partial_rotary_factor": _rotary_width(file) / _head_size(file)}


def _biases(file: Metadata) -> Settings:
    return {"attention_bias": file.has("attn_output.bias"), "mlp_bias": file.has("ffn_down.bias")}


def _window(file: Metadata) -> int | None:
    return file.size("attention.sliding_window", 0, least=0) or None


def llama(file: Metadata) -> Settings:
    """Mistral and Mixtral have this architecture too."""
    settings = _rms_decoder(file)
    if file.get("attention.key_length") is None:  # older files give the size of a head only in this way
        settings["head_dim"] = _head_size(file, "rope.dimension_count")
    elif _rotary_width(file) != _head_size(file):
        raise file.invalid("rope.dimension_count", f"{_head_size(file)}, the size of a head")
    if file.get("expert_count"):
        return {"model_type": "mixtral", **settings, **_mixture(file, "num_local_experts")}
    return {"model_type": "llama", **settings, **_biases(file)}


def granite(file: Metadata) -> Settings:
    return {
        "model_type": "granite",
        **_decoder(file),
        **_biases(file),
        "rms_norm_eps": _rms_epsilon(file),
        "attention_multiplier": file.number("attention.scale", None) or _head_size(file) ** -0.5,
        "embedding_multiplier": file.number("embedding_scale", None) or 1.0,
        "residual_multiplier": file.number("residual_scale", None) or 1.0,
        "logits_scaling": file.number("logit_scale", None) or 1.0,
    }


def granite_moe(file: Metadata) -> Settings:
    return {**granite(file), "model_type": "granitemoe", **_mixture(file, "num_local_experts")}


def qwen2(file: Metadata) -> Settings:
    return {"model_type": "qwen2", **_rms_decoder(file)}


def qwen3(file: Metadata) -> Settings:
    return {"model_type": "qwen3", **_rms_decoder(file), "attention_bias": file.has("attn_output.bias")}


def _qwen_experts(file: Metadata) -> Settings:
    return {**_mixture(file, "num_experts"), "moe_intermediate_size": file.shape("blk.0.ffn_down_exps.weight", 3)[2]}


def _shared_expert(file: Metadata) -> Settings:
    return {"shared_expert_intermediate_size": file.shape("blk.0.ffn_down_shexp.weight", 2)[1]}


def qwen2_moe(file: Metadata) -> Settings:
    return {**qwen2(file), "model_type": "qwen2_moe", **_qwen_experts(file), **_shared_expert(file)}


def qwen3_moe(file: Metadata) -> Settings:
    return {**qwen3(file), "model_type": "qwen3_moe", **_qwen_experts(file), "norm_topk_prob": True}


def _qwen3_5(file: Metadata) -> Settings:
    value_heads = file.size("ssm.time_step_rank", most=_MAX_HEADS)
    is_linear = [f"blk.{block}.ssm_out.weight" in file.header.tensors for block in range(_blocks(file))]
    rotary = rotary_settings(file, _rotary_width(file))
    scaling = rotary.pop("rope_scaling", {"rope_type": "default"})
    assert isinstance(scaling, dict)
    axes = {"mrope_section": file.sizes("rope.dimension_sections", 4)[:3], "mrope_interleaved": True}
    return {
        **_attention_sizes(file),
        "num_key_value_heads": _key_heads(file),
        "head_dim": _head_size(file),
        "rms_norm_eps": _rms_epsilon(file),
        "rope_parameters": {**rotary, **scaling, **axes, **_partial_rotary(file)},
        "layer_types": ["linear_attention" if linear else "full_attention" for linear in is_linear],
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "linear_key_head_dim": file.size("ssm.state_size"),
        "linear_num_key_heads": file.size("ssm.group_count", most=value_heads),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.size("ssm.inner_size") // value_heads,
    }


def qwen3_5(file: Metadata) -> Settings:
    return {"model_type": "qwen3_5_text", **_qwen3_5(file), "intermediate_size": file.size("feed_forward_length")}


def qwen3_5_moe(file: Metadata) -> Settings:
    return {"model_type": "qwen3_5_moe_text", **_qwen3_5(file), **_qwen_experts(file), **_shared_expert(file)}


def _gemma(file: Metadata, blocks_of_27b: int, usual_theta: float) -> Settings:
    """The 27B models scale their queries by another size than that of a head, and no file says so."""
    is_27b = _blocks(file) == blocks_of_27b
    return {
        **_rms_decoder(file, usual_theta),
        "query_pre_attn_scalar": _width(file) // _heads(file) if is_27b else _head_size(file),
    }


def gemma2(file: Metadata) -> Settings:
    return {
        "model_type": "gemma2",
        **_gemma(file, 46, 10_000.0),
        "sliding_window": _window(file) or 4096,
        "attn_logit_softcapping": file.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": file.number("final_logit_softcapping", 30.0),
    }


def gemma3(file: Metadata) -> Settings:
    window = _window(file)
    return {
        "model_type": "gemma3_text",
        **_gemma(file, 62, 1_000_000.0),
        **({"sliding_window": window} if window else {"layer_types": ["full_attention"] * _blocks(file)}),
        "rope_local_base_freq": file.number("rope.freq_base_swa", None) or 10_000.0,
        "final_logit_softcapping": file.number("final_logit_softcapping", None) or None,
    }


def gemma4(file: Metadata) -> Settings:
    blocks = _blocks(file)
    is_local = file.sizes("attention.sliding_window_pattern", blocks)
    key_heads, mlp_sizes = file.sizes("attention.head_count_kv", blocks), file.sizes("feed_forward_length", blocks)
    divisors = file.factors("rope_freqs.weight", _head_size(file) // 2)  # 1 where features rotate, and else huge
    local = {"rope_type": "default", "rope_theta": file.number("rope.freq_base_swa", None) or 10_000.0}
    full = {"rope_type": "proportional", "rope_theta": file.number("rope.freq_base", None) or 1_000_000.0}
    settings: Settings = {
        "model_type": "gemma4_text",
        **_attention_sizes(file),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in is_local],
        "sliding_window": file.size("attention.sliding_window"),
        "head_dim": _head_size(file, "attention.key_length_swa"),
        "global_head_dim": _head_size(file),
        "num_key_value_heads": key_heads[0],
        "num_kv_shared_layers": file.size("attention.shared_kv_layers", 0, least=0, most=blocks - 1),
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": file.size("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": file.shape("token_embd.weight", 2)[0],
        "rms_norm_eps": _rms_epsilon(file),
        "final_logit_softcapping": file.number("final_logit_softcapping", None) or None,
        "rope_parameters": {
            "sliding_attention": local,
            "full_attention": {**full, "partial_rotary_factor": divisors.count(1) / len(divisors)},
        },
    }
    first_full = is_local.index(0) if 0 in is_local else blocks - 1
    if not {f"blk.{first_full}.attn_{part}.weight" for part in ("v", "qkv")} & file.header.tensors.keys():
        settings |= {"attention_k_eq_v": True, "num_global_key_value_heads": key_heads[-1]}
    if file.get("expert_count"):
        settings |= {
            "enable_moe_block": True,
            "num_experts": _experts(file),
            "top_k_experts": file.size("expert_used_count", most=_experts(file)),
            "moe_intermediate_size": file.size("expert_feed_forward_length"),
        }
    return settings


def phi3(file: Metadata) -> Settings:
    return {
        "model_type": "phi3",
        **_decoder(file),
        **_partial_rotary(file),
        "rms_norm_eps": _rms_epsilon(file),
        "sliding_window": _window(file),
        "original_max_position_embeddings": file.size(
            "rope.scaling.original_context_length", file.size("context_length")
        ),
    }


def gpt_oss(file: Metadata) -> Settings:
    settings = _rms_decoder(file)
    if isinstance(scaling := settings.get("rope_scaling"), dict):
        scaling.setdefault("truncate", False)  # as in the published models, whose files do not say so
    window = file.size("attention.sliding_window")
    return {"model_type": "gpt_oss", **settings, **_mixture(file, "num_local_experts"), "sliding_window": window}


def minimax_m2(file: Metadata) -> Settings:
    return {
        "model_type": "minimax_m2",
        **_rms_decoder(file),
        **_partial_rotary(file),
        **_mixture(file, "num_local_experts"),
    }


def lfm2(file: Metadata) -> Settings:
    key_heads = file.sizes("attention.head_count_kv", _blocks(file))  # 0 in a block of convolutions
    return {
        "model_type": "lfm2",
        **_attention_sizes(file),
        **rotary_settings(file, _head_size(file)),
        "layer_types": ["full_attention" if heads else "conv" for heads in key_heads],
        "num_key_value_heads": max(*key_heads, 1),
        "intermediate_size": file.size("feed_forward_length"),
        "block_auto_adjust_ff_dim": False,
        "norm_eps": _rms_epsilon(file),
        "conv_L_cache": file.size("shortconv.l_cache"),
        "conv_bias": file.has("shortconv.in_proj.bias"),
    }


def stablelm(file: Metadata) -> Settings:
    return {
        "model_type": "stablelm",
        **_decoder(file),
        **_partial_rotary(file),
        "layer_norm_eps": _norm_epsilon(file),
        "use_qkv_bias": file.has("attn_q.bias") or file.has("attn_qkv.bias"),
        "qk_layernorm": file.has("attn_q_norm.weight"),
        "use_parallel_residual": not file.has("ffn_norm.weight"),
    }


def starcoder2(file: Metadata) -> Settings:
    options = {"norm_epsilon": _norm_epsilon(file), "use_bias": file.has("attn_output.bias")}
    return {"model_type": "starcoder2", **_decoder(file), **options}


def nemotron(file: Metadata) -> Settings:
    options = {"head_dim": _head_size(file), "norm_eps": _norm_epsilon(file)}
    return {"model_type": "nemotron", **_decoder(file), **_partial_rotary(file), **_biases(file), **options}


def falcon(file: Metadata) -> Settings:
    has_two_norms = file.has("attn_norm_2.weight")
    return {
        "model_type": "falcon",
        **_attention_sizes(file),
        **rotary_settings(file, _head_size(file)),
        "num_kv_heads": _key_heads(file),
        "new_decoder_architecture": has_two_norms or _key_heads(file) > 1,
        "num_ln_in_parallel_attn": 2 if has_two_norms else 1,
        "ffn_hidden_size": file.size("feed_forward_length"),
        "layer_norm_epsilon": _norm_epsilon(file),
    }


def _gpt_sizes(file: Metadata) -> Settings:
    return {"n_layer": _blocks(file), "n_head": _heads(file), "layer_norm_epsilon": _norm_epsilon(file)}


def gpt2(file: Metadata) -> Settings:
    return {
        "model_type": "gpt2",
        **_gpt_sizes(file),
        "n_embd": _width(file),
        "n_inner": file.size("feed_forward_length"),
        "n_positions": file.shape("position_embd.weight", 2)[0],
    }


def bloom(file: Metadata) -> Settings:
    return {"model_type": "bloom", **_gpt_sizes(file), "hidden_size": _width(file)}


def mamba(file: Metadata) -> Settings:
    return {
        "model_type": "falcon_mamba" if file.get("ssm.dt_b_c_rms") else "mamba",
        "hidden_size": _width(file),
        "num_hidden_layers": _blocks(file),
        "conv_kernel": file.size("ssm.conv_kernel"),
        "state_size": file.size("ssm.state_size", most=_MAX_HEAD_SIZE),
        "time_step_rank": file.size("ssm.time_step_rank"),
        "layer_norm_epsilon": _rms_epsilon(file),
    }


def t5(file: Metadata) -> Settings:
    """This also serves a file that holds only the encoder. In UMT5, each block has its own position biases."""
    settings: Settings = {
        "model_type": "umt5" if file.has("enc.blk.1.attn_rel_b.weight") else "t5",
        "d_model": _width(file),
        "d_ff": file.size("feed_forward_length"),
        "d_kv": _head_size(file),
        "num_heads": _heads(file),
        "num_layers": _blocks(file, prefix="enc.blk"),
        "relative_attention_num_buckets": file.size("attention.relative_buckets_count"),
        "feed_forward_proj": "gated-gelu" if file.has("ffn_gate.weight") else "relu",
        "layer_norm_epsilon": _norm_epsilon(file),
    }
    family = str(settings["model_type"]).upper()
    if not file.has("dec.output_norm.weight"):
        return {**settings, "architectures": [f"{family}EncoderModel"]}
    return {
        **settings,
        "architectures": [f"{family}ForConditionalGeneration"],
        "num_decoder_layers": _blocks(file, "decoder_block_count", "dec.blk"),
        "decoder_start_token_id": file.size("decoder_start_token_id", 0, least=0),
    }
