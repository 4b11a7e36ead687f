"""The files that Optimum and onnxruntime-genai read beside a graph."""

import copy
import json
from pathlib import Path

from transformers.dynamic_module_utils import custom_object_save

from ...integration.registration import remove_notice
from ...log import warn_once
from .decoder import Decoder

GRAPH_FILE = "model.onnx"
_SEARCH = "do_sample temperature top_k top_p repetition_penalty num_beams length_penalty"


def write_configs(decoder: Decoder, folder: Path) -> None:
    config = copy.deepcopy(decoder.model.config)
    remove_notice(config)
    for key in ("quantization_config", "_pre_quantization_dtype"):  # a reader would ask for the plugin
        vars(config).pop(key, None)
    config.dtype, config.use_cache = "float32", True
    if decoder.model._auto_class is not None:  # a reader needs remote code to open the config
        custom_object_save(decoder.model, folder, config=config)
    config.save_pretrained(folder)
    generation = decoder.model.generation_config
    generation.cache_implementation = None  # the graph has one kind of cache
    generation.to_json_file(folder / "generation_config.json")

    if len(set(decoder.head_shapes)) > 1:
        warn_once("this model's keys and values differ in shape, so the ONNX export has no genai_config.json.")
        return
    heads, size = decoder.head_shapes[0]
    end, padding = generation.eos_token_id, generation.pad_token_id
    if padding is None:
        padding = end[0] if isinstance(end, list) else end
    model = {
        "type": "decoder",
        "vocab_size": decoder.vocabulary,
        "context_length": decoder.context,
        "bos_token_id": generation.bos_token_id,
        "eos_token_id": end,
        "pad_token_id": padding,
        "decoder": {
            "filename": GRAPH_FILE,
            "head_size": size,
            "num_key_value_heads": heads,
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
    search = {name: getattr(generation, name) for name in _SEARCH.split()}
    search.update(max_length=decoder.context, past_present_share_buffer=False)
    settings = {
        section: {name: value for name, value in values.items() if value is not None}
        for section, values in {"model": model, "search": search}.items()
    }
    (folder / "genai_config.json").write_text(json.dumps(settings, indent=2) + "\n")
