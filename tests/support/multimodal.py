"""A small random vision-language model, whose layers have other names in its files than in memory."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from hf_quant_plugin import QuantConfig

_TEXT = {
    **{"vocab_size": 123, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2},
}
_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}


def save_qwen_vl(folder):
    text = {**_TEXT, "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
    config = AutoConfig.for_model("qwen2_5_vl", text_config=text, vision_config=dict(_VISION))
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


def quantize_qwen_vl(folder, **options):
    config = QuantConfig(**{"method": "rtn", "fuse": False, "int8_activations": False, **options})
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, quantization_config=config)
