"""Estimates a result's size and the time to make it, from a model that has no weights."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel

from ..calibration.placement import compute_device
from ..calibration.sensitivity import MEASURED_TOKENS
from ..compat.ties import tied_names
from ..config import QuantConfig, scheme_for
from ..integration import plan
from ..methods import METHODS
from ..structure.roles import context_length
from ..tensor.weight import QuantWeight

# Each stage's cost for one token, in dense forward passes. They were fitted to timings of Llama blocks on a CPU.
_TUNING_PASSES = 5.0
_WRITING_PASSES = 5.5
_SENSITIVITY_PASSES = 3.5
_MOST_TOKENS_IN_TUNING_STEP = 512
_TIMED_SIZE = 1024  # the side of the matrix that is timed


@dataclass(frozen=True)
class SizedPlan:
    """What quantizing a model would pack, and how large the result would be."""

    layers: plan.Plan
    weights: dict[str, QuantWeight]  # the packed weights as blanks, by the name of their layer
    embeddings: list[str]  # those of the layers that are embeddings
    parameters: int  # in the whole model
    bytes: int


def make_plan(model: PreTrainedModel, config: QuantConfig) -> SizedPlan:
    """Plans as a load would, and raises if the options do not fit the model."""
    layers = plan.make_plan(model, config)
    plan.check_plan(model, config, layers)
    weights = {} if config.scale_only else {group[0]: blank for group, blank in layers.blanks.items()}
    modules = model.named_modules()
    embeddings = [name for name, module in modules if name in weights and isinstance(module, nn.Embedding)]

    ties = tied_names(model)
    parameters = sum(parameter.numel() for name, parameter in model.named_parameters() if ties[name][0] == name)
    packed_count = _count_values(weights)
    if config.target_bits is None:
        packed_bytes = sum(tensor.nbytes for weight in weights.values() for tensor in weight.tensors().values())
    else:
        packed_bytes = int(packed_count * config.target_bits / 8)
    dense_bytes = (parameters - packed_count) * model.dtype.itemsize
    return SizedPlan(layers, weights, embeddings, parameters, packed_bytes + dense_bytes)


def estimate_seconds(model: PreTrainedModel, config: QuantConfig, planned: SizedPlan, measured_tokens: int) -> float:
    """Returns a rough figure, scaled up from two small jobs that are timed here. It leaves out the network."""
    method = METHODS[config.method]
    scheme = scheme_for(config, (), is_embedding=False).fitted(_TIMED_SIZE)
    sample = torch.randn(_TIMED_SIZE, _TIMED_SIZE, generator=torch.Generator().manual_seed(0)).to(compute_device())
    seconds_to_round = _time(lambda: method.quantize(sample, scheme).qweight) / sample.numel()  # one weight
    seconds_to_multiply = _time(lambda: sample @ sample) / _TIMED_SIZE**3  # one weight by one token

    roundings = method.roundings + (config.target_bits is not None)
    seconds_per_weight = roundings * seconds_to_round + _count_token_passes(model, config) * seconds_to_multiply
    quantizing = (_count_values(planned.weights) or planned.parameters) * seconds_per_weight
    measuring = 2 * measured_tokens * planned.parameters * seconds_to_multiply  # the result, and the original
    return quantizing + measuring


def _count_token_passes(model: PreTrainedModel, config: QuantConfig) -> float:
    """Returns the cost of calibration, in dense forward passes of one token."""
    method = METHODS[config.method]
    length = min(config.calibration_length, context_length(model.config))
    passes = 0.0
    if config.calibration is not None:
        writing = _WRITING_PASSES if config.calibration == "self" else 0
        passes += config.calibration_samples * length * (method.forward_passes + writing)
    if method.learns:
        passes += config.tuning_steps * min(length, _MOST_TOKENS_IN_TUNING_STEP) * _TUNING_PASSES
    if config.target_bits is not None:
        passes += MEASURED_TOKENS * _SENSITIVITY_PASSES
    return passes


def _count_values(weights: Mapping[str, QuantWeight]) -> int:
    return sum(weight.out_features * weight.in_features for weight in weights.values())


def _time(job: Callable[[], torch.Tensor]) -> float:
    """Returns the seconds that the quickest of three runs takes."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        job().flatten()[0].item()  # reading a value waits for a GPU
        times.append(time.perf_counter() - start)
    return min(times)
