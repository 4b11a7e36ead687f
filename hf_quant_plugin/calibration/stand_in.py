"""An 8-bit copy of the dense model, for jobs that run it whole.

It predicts almost the same, fits where the dense model may not, and is faster on a CPU.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel

from ..data.samples import Inputs
from ..kernels.resident import to_stream
from ..methods.rtn import rtn
from ..methods.widths import bytes_per_value
from ..nn.convert import can_pack, matrix_shape
from ..structure.finite import has_finite_output, not_finite_error
from ..structure.nested import leaves, map_leaves
from ..structure.vocabulary import vocabulary_size
from ..tensor.scheme import Scheme
from .layers import install, weight_matrix
from .limits import power_of_two_below
from .placement import for_compute, move_for_compute
from .streaming import choose_visitors, streaming
from .workspace import Workspace

_SCHEME = Scheme(8, 64)


@contextmanager
def using_stand_in(model: PreTrainedModel, workspace: Workspace) -> Iterator[PreTrainedModel]:
    """Gives a frozen copy that runs on the compute device, with every matrix at 8 bits and the rest in fp32."""
    weights = {id(module.weight): module.weight for module in model.modules() if can_pack(module)}
    stand_in = copy.deepcopy(model, weights)  # the memo shares those weights, rather than copying them
    visitors = choose_visitors(stand_in, workspace.limits.model_bytes, bytes_per_value(_SCHEME))
    on_host = {module for block in visitors for module in block.modules()}
    owners: dict[int, Any] = {}
    for layer in [module for module in stand_in.modules() if can_pack(module)]:
        owner = owners.setdefault(id(layer.weight), layer)
        if owner is layer:
            weight = rtn(weight_matrix(layer).to(workspace.device), _SCHEME.fitted(matrix_shape(layer)[1]))
        else:
            weight = owner.stored()
        if layer in on_host:
            install(layer, weight.to("cpu"), to_stream)
        else:
            install(layer, weight)
        layer.tie_to(owner)
    move_for_compute(stand_in, workspace.device, without=visitors)
    with streaming(stand_in, visitors, workspace):
        yield stand_in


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


def _cache_bytes_per_token(config: PretrainedConfig) -> int:
    """Counts keys and values in fp32. A model that names its sizes otherwise may get too large a batch."""
    heads = getattr(config, "num_attention_heads", None)
    width = getattr(config, "hidden_size", 1)
    if isinstance(heads, int) and isinstance(shared := getattr(config, "num_key_value_heads", None), int):
        width = shared * (getattr(config, "head_dim", None) or width // heads)
    return 8 * getattr(config, "num_hidden_layers", 1) * width


def write_samples(stand_in: PreTrainedModel, count: int, length: int, seed: int, workspace: Workspace) -> list[Inputs]:
    """Has the model continue random first tokens, sampling from its own distribution (as in LLM-QAT)."""
    torch.manual_seed(seed)
    starts = torch.randint(vocabulary_size(stand_in), (count, 1))
    limits, bytes_per_sample = workspace.limits, length * _cache_bytes_per_token(stand_in.config.get_text_config())
    at_once = min(limits.most_written, power_of_two_below(limits.cache_bytes // bytes_per_sample))
    stand_in.generation_config = GenerationConfig()  # the model's own may be greedy, or stop early
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": length - 1, "eos_token_id": None, "pad_token_id": 0}
    samples = []
    with stand_in.register_forward_hook(_check_output):
        for ids in starts.to(workspace.device).split(at_once):
            samples += stand_in.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu().split(1)
    return [{"input_ids": ids[:, :length]} for ids in samples]


def _check_output(model: nn.Module, args: object, output: object) -> None:
    logits = getattr(output, "logits", None)  # the output also holds the cache, which need not be searched
    if not has_finite_output(logits):
        raise not_finite_error("The model's output on its own samples")
