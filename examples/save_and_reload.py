"""Saves a model with its embeddings quantized too, and loads it again."""

import torch
from transformers import AutoModelForCausalLM

from hf_quant_plugin import QuantConfig

config = QuantConfig(bits=4, embedding_bits=8, overrides={"attn.c_proj": {"bits": 6}})
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", quantization_config=config)
model.save_pretrained("gpt2-4bit")  # or model.push_to_hub("your-name/gpt2-4bit")

# Any process that has imported hf_quant_plugin can load it.
again = AutoModelForCausalLM.from_pretrained("gpt2-4bit")
ids = torch.tensor([[464, 3139, 286, 4881, 318]])
print("identical:", torch.equal(again(ids).logits, model(ids).logits))
