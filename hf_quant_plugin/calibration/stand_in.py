"""An 8-bit copy of the dense model, for jobs that run it whole.

It predicts almost the same, fits where the dense model may not, and is faster on a CPU.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from ..data.samples import Inputs
from ..methods.rtn import rtn
from ..nn.convert import can_pack, matrix_shape
from ..structure.finite import has_finite_output, not_finite_error
from ..structure.nested import leaves, map_leaves
from ..structure.vocabulary import vocabulary_size
from ..tensor.scheme import Scheme
from .layers import install, weight_matrix
from .placement import for_compute

# Samples are written as many at once as this much memory has a cache for, up to `_MOST_AT_ONCE`.
_CACHE_BYTES = 1_000_000_000
_MOST_AT_ONCE = 32


def make_stand_in(model: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """Returns a frozen copy on `device`, with every matrix at 8 bits and the rest in fp32."""
    weights = {id(module.weight): module.weight for module in model.modules() if can_pack(module)}
    stand_in = copy.deepcopy(model, dict(weights))  # the memo shares those weights, rather than copying them
    owners: dict[int, Any] = {}
    for layer in [module for module in stand_in.modules() if can_pack(module)]:
        owner = owners.setdefault(id(layer.weight), layer)
        if owner is layer:
            install(layer, rtn(weight_matrix(layer).to(device), Scheme(8, 64).fitted(matrix_shape(layer)[1])))
        else:
            install(layer, owner.stored())
        layer.tie_to(owner)
    # A weight that is also tied to some other kind of module is still the original's, which must not be cast.
    for module in stand_in.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and id(parameter) in weights:
                module._parameters[name] = nn.Parameter(parameter.detach().clone())
    return stand_in.requires_grad_(False).to(device, torch.float32)


class Prediction(NamedTuple):
    values: Tensor  # log-probabilities, or the model's first output if it predicts no classes
    is_distribution: bool

    @property
    def is_finite(self) -> bool:
        return has_finite_output(self.values)


def predict(model: nn.Module, batch: Inputs, device: torch.device) -> Prediction:
    """Runs a whole model, which must be on `device` in fp32."""
    output = model(**map_leaves(batch, lambda tensor: for_compute(tensor, device)))
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor) and logits.shape[-1] > 1:
        return Prediction(logits.log_softmax(-1), True)
    return Prediction(next(tensor for tensor in leaves(output) if tensor.is_floating_point()), False)


def backpropagate_samples(model: nn.Module, batch: Inputs, device: torch.device) -> None:
    """Runs a backward pass whose squared gradients estimate the curvature of the KL from the model's own output."""
    with torch.enable_grad():
        prediction = predict(model, batch, device)
        if not prediction.is_finite:
            raise not_finite_error("The model's output on the calibration data")
        values = prediction.values
        if not values.requires_grad:  # it reached no watched layer
            return
        if prediction.is_distribution:
            # Labels drawn from the model itself give the Fisher matrix.
            values = values.flatten(0, -2)
            values.gather(1, values.detach().exp().multinomial(1)).sum().backward()
        else:
            (values * torch.randn_like(values)).sum().backward()


def write_samples(stand_in: PreTrainedModel, count: int, length: int, seed: int) -> list[Inputs]:
    """Has the model continue random first tokens, sampling from its own distribution (as in LLM-QAT)."""
    config = stand_in.config.get_text_config()
    torch.manual_seed(seed)
    starts = torch.randint(vocabulary_size(stand_in), (count, 1))
    bytes_per_sample = 8 * length * getattr(config, "num_hidden_layers", 1) * getattr(config, "hidden_size", 1)
    at_once = min(_MOST_AT_ONCE, max(1, _CACHE_BYTES // bytes_per_sample))
    stand_in.generation_config = GenerationConfig()  # the model's own may be greedy, or stop early
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": length - 1, "eos_token_id": None, "pad_token_id": 0}
    samples = []
    with stand_in.register_forward_hook(_check_output):
        for ids in starts.to(stand_in.device).split(at_once):
            samples += stand_in.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu().split(1)
    return [{"input_ids": ids[:, :length]} for ids in samples]


def _check_output(model: nn.Module, args: object, output: object) -> None:
    logits = getattr(output, "logits", None)  # the output also holds the cache, which need not be searched
    if not has_finite_output(logits):
        raise not_finite_error("The model's output on its own samples")
