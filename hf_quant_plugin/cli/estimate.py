"""Estimates a result's size and the time to make it, from a model that has no weights."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel

from ..calibration.placement import compute_device
from ..calibration.sensitivity import MEASURED_TOKENS
from ..compat.declarations import keeps_fp32
from ..compat.ties import tied_names
from ..config import QuantConfig, scheme_for
from ..integration import plan
from ..methods import METHODS
from ..methods.ggml_types import GGML_TYPES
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
    parameters: int  # in the whole model
    bytes: int


def make_plan(model: PreTrainedModel, config: QuantConfig, has_own_head: bool) -> SizedPlan:
    """Plans as a load would, and raises if the options do not fit the model.

    `has_own_head` says that the checkpoint's head is not tied. Some config classes tie it all the same, as T5's does
    in transformers 5, and loading unties it again once it sees the values.
    """
    layers = plan.make_plan(model, config)
    plan.check_plan(model, config, layers)
    blanks = {} if config.scale_only else layers.blanks
    weights = {group[0]: blank for group, blank in blanks.items()}

    blank_of = {name: blank for group, blank in blanks.items() for name in group}
    stored = _list_stored_parameters(model, has_own_head)
    size = 0.0
    for name, parameter in stored.items():
        blank = blank_of.get(name.removesuffix(".weight"))
        if blank is None:
            dtype = torch.float32 if keeps_fp32(model, name, model.dtype) else model.dtype
            size += parameter.numel() * dtype.itemsize
        elif config.target_bits is not None:
            size += parameter.numel() * config.target_bits / 8
        elif config.export_format == "gguf" and blank.codebook in GGML_TYPES:
            size += parameter.numel() * GGML_TYPES[blank.codebook].file_bits / 8
        else:
            size += sum(tensor.nbytes for tensor in blank.tensors().values())
    parameters = sum(parameter.numel() for parameter in stored.values())
    return SizedPlan(layers, weights, parameters, int(size))


def _list_stored_parameters(model: PreTrainedModel, has_own_head: bool) -> dict[str, nn.Parameter]:
    """Returns the parameters that a save would write, with one name for each set of tied ones."""
    ties = tied_names(model)
    head = model.get_output_embeddings() if has_own_head else None
    untied = {f"{name}.weight" for name, module in model.named_modules() if module is head}
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: parameter for name, parameter in parameters if ties[name][0] == name or name in untied}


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
