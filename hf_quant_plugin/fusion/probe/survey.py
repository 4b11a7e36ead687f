"""Runs a weightless copy of the whole model for two steps, to learn how it calls its modules when it decodes."""

import copy
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...compat.caches import takes_old_cache
from ...nn.convert import LINEAR_KINDS
from ...nn.experts import QuantExperts
from .copies import Stub, copy_module, is_small, make_linear_stub


class Arguments(NamedTuple):
    args: tuple[object, ...]
    kwargs: dict[str, object]


@dataclass
class Survey:
    calls: dict[nn.Module, Arguments] = field(default_factory=dict)  # the last call of each watched module
    layer_inputs: dict[nn.Module, tuple[Tensor, int]] = field(default_factory=dict)  # with the tensor's version
    failure: str | None = None  # why the model could not be run


def survey_model(model: PreTrainedModel, watched: Collection[nn.Module]) -> Survey:
    """Runs a prompt of two tokens, and then one more token if the model has a cache. Run it isolated."""
    survey = Survey()
    with torch.random.fork_rng([]):
        copied = _copy_and_watch(model, model.dtype, watched, survey)
        vars(copied)["config"] = copy.copy(model.config)
        ids = torch.zeros(1, 2, dtype=torch.long)
        if model.config.is_encoder_decoder:
            copied(input_ids=ids, decoder_input_ids=ids)
            return survey
        caching = {"use_cache": True} if "use_cache" in inspect.signature(copied.forward).parameters else {}
        output = copied(input_ids=ids, attention_mask=torch.ones_like(ids), **caching)
        # Asking an output whether it has an old name, with `in`, logs a deprecation.
        if name := next((each for each in ("cache", "past_key_values") if each in list(output.keys())), None):
            past = {"past_key_values" if takes_old_cache(copied) else name: output[name]}
            copied(input_ids=ids[:, :1], attention_mask=ids.new_ones(1, 3), **caching, **past)
    return survey


def copy_without_weights(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Returns a copy whose layers give zeros. It costs almost nothing to run, and cannot change the original."""
    return _copy_and_watch(module, dtype, (), Survey())


def _copy_and_watch(module: nn.Module, dtype: torch.dtype, watched: Collection[nn.Module], survey: Survey) -> nn.Module:
    """As `copy_without_weights`, and the calls of the linear layers and the `watched` modules go into `survey`."""
    zero = torch.zeros((), dtype=dtype)
    if isinstance(module, LINEAR_KINDS):
        return _stub_linear(module, zero, survey)
    if isinstance(module, nn.Embedding):
        weight = zero.expand(module.weight.shape)
        return Stub(lambda ids, *_, **__: weight.new_zeros((*ids.shape, weight.shape[1])), weight=weight)
    copied: nn.Module
    if _holds_only_experts(module):
        copied = Stub(lambda x, *_, **__: torch.zeros_like(x))
    else:
        copied = copy_module(module, _copy_if_small, lambda _, child: _copy_and_watch(child, dtype, watched, survey))
    if module in watched:
        vars(copied)["forward"] = partial(_record_call, survey, module, copied.forward)
    return copied


def _stub_linear(layer: nn.Module, zero: Tensor, survey: Survey) -> Stub:
    def forward(x: Tensor) -> Tensor:
        survey.layer_inputs[layer] = (x, x._version)
        return x.new_zeros((*x.shape[:-1], vars(stub)["out_features"]))

    stub = make_linear_stub(layer, forward, zero)
    return stub


def _holds_only_experts(module: nn.Module) -> bool:
    if any(isinstance(inner, (*LINEAR_KINDS, nn.Embedding)) for inner in module.modules()):
        return False
    is_packed = any(isinstance(child, QuantExperts) for child in module.children())
    return is_packed or any(each.dim() == 3 and not is_small(each) for each in module.parameters(recurse=False))


def _copy_if_small(real: Tensor) -> Tensor:
    if is_small(real) and real.is_cpu and type(real) in (Tensor, nn.Parameter):
        return real.detach().clone()
    return torch.zeros((), dtype=real.dtype).expand(real.shape)


def _record_call(
    survey: Survey, module: nn.Module, forward: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    survey.calls[module] = Arguments(args, kwargs)
    return forward(*args, **kwargs)
