"""Runs a hollow copy of the whole model for two steps, to learn how it calls its modules when it decodes."""

import copy
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.caches import takes_old_cache
from ..nn.convert import LINEAR_KINDS
from ..nn.experts import QuantExperts
from .probe import Stub, copy_module, is_small, linear_stub


@dataclass
class Survey:
    calls: dict[nn.Module, tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=dict)
    inputs: dict[nn.Module, tuple[Tensor, int]] = field(default_factory=dict)  # of each linear layer


def hollow(module: nn.Module, dtype: torch.dtype) -> Any:
    """A copy whose layers give zeros, so it costs nearly nothing, and whatever it does to itself stays with it."""
    return _hollow(module, dtype, (), Survey())


def _holds_experts(module: nn.Module) -> bool:
    if any(isinstance(inner, (*LINEAR_KINDS, nn.Embedding)) for inner in module.modules()):
        return False
    is_packed = any(isinstance(child, QuantExperts) for child in module.children())
    return is_packed or any(each.dim() == 3 and not is_small(each) for each in module.parameters(recurse=False))


def _hollow(module: Any, dtype: torch.dtype, watched: Collection[nn.Module], survey: Survey) -> Any:
    zero = torch.zeros((), dtype=dtype)
    if isinstance(module, LINEAR_KINDS):

        def layer(x: Tensor) -> Tensor:
            survey.inputs[module] = (x, x._version)
            return x.new_zeros((*x.shape[:-1], stub.out_features))

        stub: Any = linear_stub(module, layer, zero)
        return stub
    if isinstance(module, nn.Embedding):
        weight = zero.expand(module.weight.shape)
        return Stub(lambda ids, *_, **__: weight.new_zeros((*ids.shape, weight.shape[1])), weight=weight)
    if _holds_experts(module):
        return Stub(lambda x, *_, **__: torch.zeros_like(x))

    def tensor(real: Tensor) -> Tensor:
        if is_small(real) and real.is_cpu and type(real) in (Tensor, nn.Parameter):
            return real.detach().clone()
        return torch.zeros((), dtype=real.dtype).expand(real.shape)

    copied = copy_module(module, tensor, lambda _, child: _hollow(child, dtype, watched, survey))
    if module in watched:
        vars(copied)["forward"] = partial(_recorded, survey, module, copied.forward)
    return copied


def _recorded(survey: Survey, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    survey.calls[module] = (args, kwargs)
    return forward(*args, **kwargs)


def survey_model(model: Any, watched: Collection[nn.Module]) -> Survey:
    survey = Survey()
    with torch.random.fork_rng([]), torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        base = _hollow(model, model.dtype, watched, survey)
        config = vars(base)["config"] = copy.copy(base.config)
        ids = torch.zeros(1, 2, dtype=torch.long)
        if config.is_encoder_decoder:
            base(input_ids=ids, decoder_input_ids=ids)
            return survey
        caching = {"use_cache": True} if "use_cache" in inspect.signature(base.forward).parameters else {}
        output = base(input_ids=ids, attention_mask=torch.ones_like(ids), **caching)
        name = next((each for each in ("cache", "past_key_values") if each in output), None)
        if name is not None:
            past = output[name]
            name = "past_key_values" if takes_old_cache(base) else name
            base(input_ids=ids[:, :1], attention_mask=ids.new_ones(1, 3), **caching, **{name: past})
    return survey
