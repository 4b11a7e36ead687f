"""Generates from exported folders with Optimum and onnxruntime-genai, in an environment without the plugin.

Arguments: a JSON list of padded prompts, a count of new tokens, and folders. The last line printed is JSON.
"""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime_genai as genai
import torch
from optimum.onnxruntime import ORTModelForCausalLM


def with_optimum(folder, prompts, count):
    model = ORTModelForCausalLM.from_pretrained(folder)
    if model.config.model_type in ("qwen3", "phi3", "gemma2"):  # it guesses their cache's shape wrongly
        _, model.num_key_value_heads, _, model.embed_size_per_head = model.session.get_inputs()[-1].shape
    ids = torch.tensor(prompts)
    return model.generate(ids, attention_mask=(ids != 0).long(), max_new_tokens=count, do_sample=False).tolist()


def with_genai(folder, prompt, count):
    model = genai.Model(folder)
    options = genai.GeneratorParams(model)
    options.set_search_options(max_length=len(prompt) + count, do_sample=False)
    generator = genai.Generator(model, options)
    generator.append_tokens(np.array(prompt, dtype=np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()


if __name__ == "__main__":
    prompts, count = json.loads(sys.argv[1]), int(sys.argv[2])
    print(
        json.dumps([[with_optimum(each, prompts, count), with_genai(each, prompts[0], count)] for each in sys.argv[3:]])
    )
