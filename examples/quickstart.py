"""Quantizes a chat model to 4 bits as it loads, and asks it a question."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_quant_plugin import QuantConfig, report

name = "HuggingFaceTB/SmolLM2-360M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=QuantConfig(bits=4))
print(report(model))

tokenizer = AutoTokenizer.from_pretrained(name)
chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
output = model.generate(**prompt, max_new_tokens=40, do_sample=False)
print(tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
