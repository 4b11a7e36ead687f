"""The table of names that model code could import from transformers 4.30 or later, and what stands in for each.

It comes from comparing releases 4.31, 4.38, 4.45, 4.51 and 4.57 with the newest. A name is looked up without
its module, as most were exported from several.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from pkgutil import resolve_name

import torch

from ...compat.loader import HAS_CONVERSIONS
from . import caches, old_functions

# Modules that are gone. Their names are looked up like any others.
REMOVED_MODULES = frozenset(
    f"transformers.{name}"
    for name in (
        *("onnx", "onnx.config", "onnx.utils", "deepspeed", "utils.model_parallel_utils"),
        *("generation_utils", "generation.beam_search", "generation.beam_constraints"),
    )
)

# Where to look for a name that has only moved.
_HOMES = (
    "transformers.utils",
    "transformers.utils.import_utils",
    "transformers.pytorch_utils",
    "transformers.integrations.deepspeed",
    "transformers.tokenization_utils_base",
    "transformers.tokenization_python",
    "transformers.backbone_utils",
    "transformers.generation.utils",
    "transformers.configuration_utils",
    "transformers",
)

_MASKS = "transformers.modeling_attn_mask_utils"
_RENAMED = {
    "_expand_mask": f"{_MASKS}:AttentionMaskConverter._expand_mask",
    "_make_causal_mask": f"{_MASKS}:AttentionMaskConverter._make_causal_mask",
    "cached_property": "functools:cached_property",
    "get_full_repo_name": "huggingface_hub:get_full_repo_name",
    "is_offline_mode": "huggingface_hub:is_offline_mode",
    "is_flash_attn_available": "transformers.utils:is_flash_attn_2_available",
    "isin_mps_friendly": "torch:isin",
    "LogitsWarper": "transformers:LogitsProcessor",
    "LossKwargs": "transformers.utils:TransformersKwargs",
    "OutputRecorder": "transformers.utils.output_capturing:OutputRecorder",
    "OffloadedCache": "transformers:DynamicCache",
    "SlidingWindowCache": "transformers:StaticCache",
    "TRANSFORMERS_CACHE": "huggingface_hub.constants:HF_HUB_CACHE",
    # These became private to the models that use them.
    "SequenceSummary": "transformers.models.gpt2.modeling_gpt2:GPT2SequenceSummary",
    **{
        name: f"transformers.models.xlm.modeling_xlm:XLM{name}"
        for name in ("PoolerAnswerClass", "PoolerEndLogits", "PoolerStartLogits", "SQuADHead", "SquadHeadOutput")
    },
    # Each way of decoding had output classes of its own.
    **{
        f"{search}{kind}Output": f"transformers.generation.utils:Generate{beam}{kind}Output"
        for search, beam in {"GreedySearch": "", "Sample": "", "BeamSearch": "Beam", "BeamSample": "Beam"}.items()
        for kind in ("DecoderOnly", "EncoderDecoder")
    },
    **{
        f"{search}Output": "transformers.generation.utils:GenerateNonBeamOutput"
        for search in ("GreedySearch", "Sample")
    },
    **{f"Beam{search}Output": "transformers.generation.utils:GenerateBeamOutput" for search in ("Search", "Sample")},
}

_ALWAYS_AVAILABLE = ("safetensors", "torch_fx", "torch_sdpa", "torch_compile", "torchdynamo", "torch_bf16_cpu")
# transformers no longer works with these, whether or not they are installed.
_NEVER_AVAILABLE = ("tf", "flax", "tf2onnx", "tensorflow_probability", "tensorflow_text", "keras_nlp", "torch_tpu")
_PACKAGES = {"auto_awq": "awq", "auto_gptq": "auto_gptq", "eetq": "eetq", "ftfy": "ftfy", "jieba": "jieba"}
_PACKAGES |= {"ipex": "intel_extension_for_pytorch", "quanto": "quanto"}

# Old files import these for exporting to ONNX or for other ways of decoding. The model runs without them.
_UNUSABLE = (
    *("OnnxConfig", "OnnxConfigWithPast", "OnnxSeq2SeqConfigWithPast", "PatchingSpec"),
    *("compute_effective_axis_dimension", "download_url", "get_file_from_repo", "load_sharded_checkpoint"),
    *("shard_checkpoint", "BeamScorer", "BeamSearchScorer", "ConstrainedBeamSearchScorer", "BeamHypotheses"),
    *("Constraint", "DisjunctiveConstraint", "PhrasalConstraint", "HammingDiversityLogitsProcessor"),
    *("ForceTokensLogitsProcessor", "MaxNewTokensCriteria", "SinkCache", "OffloadedStaticCache", "CacheConfig"),
    *("QuantizedCacheConfig", "QuantoQuantizedCache", "HQQQuantizedCache", "StaticCacheConfig"),
)


def _answer(value: object) -> Callable[..., object]:
    return lambda *args, **kwargs: value


def _make_unusable(name: str) -> type:
    """A class that can be imported, subclassed and tested for, but not called."""

    def refuse(cls: type, *args: object, **kwargs: object) -> None:
        raise NotImplementedError(
            f"This model's code calls {name}, which transformers has removed and hf_quant_plugin does not replace. "
            "That part of the code needs the release of transformers that it was written for."
        )

    return type(name, (), {"__new__": refuse})


_REWRITTEN: dict[str, object] = {
    "HybridChunkedCache": caches.HybridCache,
    "MambaCache": caches.MambaCache,
    "_compute_default_rope_parameters": partial(old_functions.compute_rope_frequencies, "default"),
    "verify_backbone_config_arguments": _answer(None),
    "is_torch_bf16_available": torch.cuda.is_bf16_supported,
    **{
        name: getattr(old_functions, name)
        for name in (
            *("find_pruneable_heads_and_indices", "prune_conv1d_layer", "prune_layer", "no_init_weights"),
            *("get_device_map", "assert_device_map", "get_parameter_device", "get_parameter_dtype"),
            *("top_k_top_p_filtering", "get_aligned_output_features_output_indices"),
        )
    },
    **{f"is_{name}_available": _answer(True) for name in _ALWAYS_AVAILABLE},
    **{f"is_{name}_available": _answer(False) for name in _NEVER_AVAILABLE},
    **{f"is_{name}_available": lambda package=package: bool(find_spec(package)) for name, package in _PACKAGES.items()},
    **{name: _answer(False) for name in ("is_tf_tensor", "is_jax_tensor", "is_tf_symbolic_tensor")},
    **{name: _make_unusable(name) for name in _UNUSABLE},
}
REMOVED_NAMES = frozenset({*_RENAMED, *_REWRITTEN})


@cache
def changed_names() -> dict[str, object]:
    """Names that transformers still has, but that no longer do what old code expects."""
    names: dict[str, object] = {
        "AttentionMaskConverter": old_functions.make_mask_converter(),
        "Cache": caches.LegacyCacheBase,
        "DynamicCache": caches.LegacyCache,
        "EncoderDecoderCache": caches.LegacyEncoderDecoderCache,
        "HybridCache": caches.HybridCache,
        "HybridChunkedCache": caches.HybridCache,
    }
    if HAS_CONVERSIONS:
        masks = ("create_causal_mask", "create_sliding_window_causal_mask", "create_chunked_causal_mask")
        names |= {name: old_functions.adapt_mask_function(name) for name in masks}
        names |= {
            "ALL_ATTENTION_FUNCTIONS": old_functions.AttentionFunctions(),
            "ROPE_INIT_FUNCTIONS": old_functions.make_rope_table(),
            "check_model_inputs": old_functions.check_model_inputs,
            "rope_config_validation": _answer(None),  # it would rewrite the settings in their new form
        }
    return names


def find_replacement(name: str) -> object:
    """What stands in for a name that its module no longer has. Raises AttributeError if nothing does."""
    if name in _REWRITTEN:
        return _REWRITTEN[name]
    if name.endswith("_DOCSTRING"):
        return ""
    for place in [_RENAMED[name]] if name in _RENAMED else [f"{home}:{name}" for home in _HOMES]:
        with suppress(ImportError, AttributeError):
            return resolve_name(place)
    raise AttributeError(name)
