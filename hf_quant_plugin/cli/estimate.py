"""The size and time to expect, from a model with no weights."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Embedding

from ..calibration.placement import compute_device
from ..calibration.sensitivity import MEASURED_TOKENS
from ..compat.ties import tied_names
from ..config import QuantConfig
from ..integration import plan
from ..methods import METHODS
from ..structure.roles import context_length
from ..tensor.weight import QuantWeight, Scheme

# Fitted to timings of Llama blocks on a CPU. Each stage's cost for one token, in dense forward passes:
_TUNING_PASSES, _WRITING_PASSES, _SENSITIVITY_PASSES = 5.0, 5.5, 3.5


@dataclass(frozen=True)
class Plan:
    """What quantizing a model would pack. Making one checks the options against the model."""

    weights: dict[str, QuantWeight]  # blanks, by layer
    embeddings: list[str]
    parameters: int
    bytes: int


def make_plan(model: Any, config: QuantConfig) -> Plan:
    ties = tied_names(model)
    planned = plan.make_plan(model, config)
    plan.check_plan(model, config, planned)
    weights = {} if config.scale_only else {group[0]: blank for group, blank in planned.blanks.items()}
    parameters = sum(p.numel() for name, p in model.named_parameters() if ties[name][0] == name)
    count = _count(weights)
    packed = sum(tensor.nbytes for weight in weights.values() for tensor in weight.tensors().values())
    packed = packed if config.target_bits is None else int(count * config.target_bits / 8)
    embeddings = [name for name, module in model.named_modules() if name in weights and isinstance(module, Embedding)]
    return Plan(weights, embeddings, parameters, packed + (parameters - count) * model.dtype.itemsize)


def _count(weights: dict[str, QuantWeight]) -> int:
    return sum(weight.out_features * weight.in_features for weight in weights.values())


def seconds(model: Any, config: QuantConfig, planned: Plan, measured_tokens: int) -> float:
    """A rough figure, scaled up from two small jobs that are timed here. It leaves out downloads and uploads."""
    device, count = compute_device(), _count(planned.weights) or planned.parameters
    sample = torch.randn(1024, 1024, generator=torch.Generator().manual_seed(0)).to(device)
    method = METHODS[config.method]
    rounding = _time(lambda: method.quantize(sample, Scheme(config.bits, 64)).scale) / sample.numel()
    forward = _time(lambda: sample @ sample) / 1024**3  # for each token and weight

    length = min(config.calibration_length, context_length(model.config))
    tokens = config.calibration_samples * length if config.calibration is not None else 0
    passes = tokens * (method.forward_passes + _WRITING_PASSES * (config.calibration == "self"))
    passes += config.tuning_steps * min(length, 512) * _TUNING_PASSES if method.learns else 0
    passes += MEASURED_TOKENS * _SENSITIVITY_PASSES if config.target_bits is not None else 0
    searches = method.roundings + (config.target_bits is not None)
    return count * (searches * rounding + passes * forward) + 2 * measured_tokens * planned.parameters * forward


def _time(job: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        job().sum().item()  # which waits for a GPU
        times.append(time.perf_counter() - start)
    return min(times)
