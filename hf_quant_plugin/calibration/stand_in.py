"""An 8-bit copy of the dense model, for jobs that run it whole. It predicts almost the same, fits where the
dense model may not, and is faster on a CPU."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from ..data.samples import Inputs
from ..methods.rtn import rtn
from ..nn.convert import can_pack, matrix_shape
from ..tensor.weight import Scheme
from .visit import install, matrix

_CACHE_BYTES = 1_000_000_000
_MOST_AT_ONCE = 32


def make_stand_in(model: Any, device: torch.device) -> Any:
    weights = {id(module.weight): module.weight for module in model.modules() if can_pack(module)}
    stand_in = copy.deepcopy(model, dict(weights))  # the memo shares those weights, rather than copying them
    owners: dict[int, Any] = {}
    for layer in [module for module in stand_in.modules() if can_pack(module)]:
        key, scheme = id(layer.weight), Scheme(8, 64).fitted(matrix_shape(layer)[1])
        install(layer, owners[key].stored() if key in owners else rtn(matrix(layer).to(device), scheme))
        layer.tie_to(owners.setdefault(key, layer))
    for module in stand_in.modules():  # a weight that is also tied to some other kind of module
        for name, parameter in module._parameters.items():
            if parameter is not None and id(parameter) in weights:
                module._parameters[name] = nn.Parameter(parameter.detach().clone())
    return stand_in.requires_grad_(False).to(device, torch.float32)


def write_samples(stand_in: Any, count: int, length: int, seed: int) -> list[Inputs]:
    """Has the model continue random first tokens, sampling from its own distribution (as in LLM-QAT)."""
    config = stand_in.config.get_text_config()
    torch.manual_seed(seed)
    starts = torch.randint(stand_in.get_input_embeddings().weight.shape[0], (count, 1))
    cache = 8 * length * getattr(config, "num_hidden_layers", 1) * getattr(config, "hidden_size", 1)
    stand_in.generation_config = GenerationConfig()  # the model's own may be greedy, or stop early
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": length - 1, "eos_token_id": None, "pad_token_id": 0}
    samples = []
    for ids in starts.split(min(_MOST_AT_ONCE, max(1, _CACHE_BYTES // cache))):
        ids = ids.to(stand_in.device)
        samples += stand_in.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu().split(1)
    return [{"input_ids": ids[:, :length]} for ids in samples]
