"""Writes the files that Optimum and onnxruntime-genai read beside a graph."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path

from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from ...formats.onnx import GRAPH_FILE
from ...integration.registration import remove_notice
from ...log import warn_once
from .decoder import Decoder
from .encoder import Encoder

# The generation settings that onnxruntime-genai has under the same names.
_SEARCH_OPTIONS = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "num_beams", "length_penalty")


def write_configs(wrapper: Decoder | Encoder, folder: Path) -> None:
    _write_model_config(wrapper.model, folder)
    if isinstance(wrapper, Encoder):
        return
    generation = wrapper.model.generation_config
    generation.cache_implementation = None  # the graph has one kind of cache
    generation.to_json_file(folder / "generation_config.json")
    if len(set(wrapper.head_shapes)) > 1:
        warn_once("this model's keys and values differ in shape, so the ONNX export has no genai_config.json.")
    else:
        _write_genai_config(wrapper, folder)


def _write_model_config(model: PreTrainedModel, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    remove_notice(config)
    for key in ("quantization_config", "_pre_quantization_dtype"):  # a reader would ask for the plugin
        vars(config).pop(key, None)
    config.dtype = "float32"
    if model.can_generate():
        config.use_cache = True
    if model._auto_class is not None:  # a reader needs remote code to open the config
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)


def _without_nulls(settings: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in settings.items() if value is not None}


def _write_genai_config(decoder: Decoder, folder: Path) -> None:
    generation, head_shape = decoder.model.generation_config, decoder.head_shapes[0]
    end_token, padding_token = generation.eos_token_id, generation.pad_token_id
    if padding_token is None:
        padding_token = end_token[0] if isinstance(end_token, list) else end_token
    model = {
        "type": "decoder",
        "vocab_size": decoder.vocab_size,
        "context_length": decoder.context_length,
        "bos_token_id": generation.bos_token_id,
        "eos_token_id": end_token,
        "pad_token_id": padding_token,
        "decoder": {
            "filename": GRAPH_FILE,
            "head_size": head_shape.size,
            "num_key_value_heads": head_shape.heads,
            "num_hidden_layers": len(decoder.head_shapes) // 2,
            "inputs": {
                **{name: name for name in decoder.token_names},
                "past_key_names": "past_key_values.%d.key",
                "past_value_names": "past_key_values.%d.value",
            },
            "outputs": {
                "logits": "logits",
                "present_key_names": "present.%d.key",
                "present_value_names": "present.%d.value",
            },
        },
    }
    search = {name: getattr(generation, name) for name in _SEARCH_OPTIONS}
    search.update(max_length=decoder.context_length, past_present_share_buffer=False)
    settings = {"model": _without_nulls(model), "search": _without_nulls(search)}
    (folder / "genai_config.json").write_text(json.dumps(settings, indent=2) + "\n")
