"""Small random models, and shorthands for loading and running them."""

import json
import shutil
import subprocess
import sys

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

from hf_quant_plugin import QuantConfig

IDS = torch.tensor([[5, 17, 99, 3, 42, 8, 61], [7, 7, 30, 101, 4, 55, 9]])

# 96 inputs make a short last group, and 100 outputs a short last tile.
_SIZES = {"vocab_size": 123, "hidden_size": 96, "num_hidden_layers": 2, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_SIZES, "intermediate_size": 100, "num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
KINDS = {
    "llama": {**_DECODER, "attention_bias": True},
    "gpt2": {**_SIZES, "num_attention_heads": 4, "n_positions": 64},  # Conv1D, tied
    "gemma3_text": {**_DECODER, "head_dim": 24},  # an Embedding subclass
    "falcon": {**_SIZES, "num_attention_heads": 4},  # a Linear subclass
    "olmo": _DECODER,  # no float parameter beside the matrices
    "mamba": {**_SIZES, "time_step_rank": 16},  # reads .weight
    "rwkv": {**_SIZES, "rescale_every": 1},  # writes .weight
    "mixtral": {**_DECODER, "num_local_experts": 8, "intermediate_size": 64},  # routers
    "bert": {**_SIZES, "intermediate_size": 100, "num_attention_heads": 4},
    "t5": {"vocab_size": 123, "d_model": 96, "d_ff": 100, "d_kv": 24, "num_heads": 4, "num_layers": 2},
}
_EXPERTS = {**_DECODER, "num_local_experts": 5, "num_experts_per_tok": 2}
# These hold their experts as 3-D parameters on every release of transformers.
STACKED = {
    "granitemoe": _EXPERTS,
    "gpt_oss": {**_EXPERTS, "head_dim": 24},  # transposed, biased and interleaved
    "llama4_text": {**_EXPERTS, "head_dim": 24, "intermediate_size_mlp": 64},  # hands each token to every expert
}


def auto_class(folder):
    kind = read_config(folder)["model_type"]
    return {"bert": AutoModelForMaskedLM, "t5": AutoModelForSeq2SeqLM}.get(kind, AutoModelForCausalLM)


def save_tiny(kind, folder, **changes):
    config = AutoConfig.for_model(kind, **{**(KINDS | STACKED)[kind], **changes})
    config.save_pretrained(folder)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(1)
        model = auto_class(folder).from_config(config)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):  # they start as zeros, which would hide a lost one
                parameter.normal_(std=0.05)
    model.save_pretrained(folder)
    return folder


def load(folder, **options):
    return auto_class(folder).from_pretrained(folder, **options)


def quantize(folder, dtype=torch.float32, **options):
    return load(folder, dtype=dtype, quantization_config=QuantConfig(**options))


@torch.no_grad()
def logits(model):
    extra = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(input_ids=IDS, **extra).logits


def relative_error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def edited_copy(folder, into, tensors=None, config=None):
    """A copy of a checkpoint, after the two functions have changed its tensors and its config in place."""
    shutil.copytree(folder, into, dirs_exist_ok=True)
    if tensors:
        stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        tensors(stored)
        save_file(stored, into / "model.safetensors", metadata={"format": "pt"})
    if config:
        settings = read_config(folder)
        config(settings)
        (into / "config.json").write_text(json.dumps(settings))
    return into


def run_python(*arguments, **options):
    """Runs a new interpreter, and returns all that it printed."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert result.returncode == 0, result.stdout[-5000:]
    return result.stdout
