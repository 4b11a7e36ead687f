"""Recognises a module that adds up the MLPs of each token's chosen experts, and runs it in one call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.cpu import fused
from ..kernels.experts import MOST_UNSORTED, mixture
from ..nn.experts import QuantExperts
from ..nn.stack_view import StackView
from ..structure.nested import agree
from .attention import DECLINED
from .calls import Call, Slots, Unverified
from .mlp import ALLOWED, activation_between, extreme
from .probe import BATCH, Conditions, Probe

_UNKNOWN = "they are not a known kind of experts"
_TOKENS, _CHOSEN = 7 * BATCH, 3


@dataclass(frozen=True)
class Experts:
    """Each expert is `last(activation(gate) * up)`, or `last(activation(gate))`. `first` gives gate, then up."""

    first: str
    activation: str
    last: str

    def bind(self, module: nn.Module, call: Call) -> Callable[[Slots], Any] | None:
        if not call.get("hidden").is_cpu:
            return None
        first, last = (vars(module)[name].layer for name in (self.first, self.last))
        names = [call.name_of(role) or "" for role in ("hidden", "chosen", "shares")]
        experts, activation = first.layout.experts, fused.ACTIVATIONS.index(self.activation)

        def run(slots: Slots) -> Any:
            x, index, shares = (slots[name] for name in names)
            is_few = len(x) == 1 or index.numel() <= MOST_UNSORTED  # many tokens are quicker sorted by expert
            if not is_few or index.shape != shares.shape or not (first.is_plain and last.is_plain):
                return DECLINED
            int8 = first.quant.int8_activations
            return mixture(x, index, shares, first.resident(), last.resident(), experts, activation, int8)

        return run


def looks_like_experts(module: nn.Module) -> bool:
    return sum(isinstance(child, QuantExperts) for child in module.children()) == 2


def example_call(module: Any, dtype: torch.dtype) -> tuple[Tensor, ...]:
    width = next(child for child in module.children() if isinstance(child, QuantExperts)).layout.in_features
    index = torch.zeros(1, 1, dtype=torch.long, device="cpu")
    return index.new_zeros((1, width), dtype=dtype), index, index.float()


class _Stack(SimpleNamespace):
    """Stands in for the layer behind a `StackView`."""

    def __call__(self, x: Tensor, index: Tensor) -> Tensor:
        return self.product(x, index)

    def matrices(self, index: Any) -> Tensor:
        raise Unverified("its code reads the experts' values")


def _run(module: nn.Module, call: Call, conditions: Conditions, is_long: bool) -> tuple[Probe, Call, Any]:
    probe = Probe(ALLOWED | {"bmm", "sum"}, conditions, is_long)
    layers = {name: child for name, child in module.named_children() if isinstance(child, QuantExperts)}
    copied = probe.copy(module, dict.fromkeys(layers, nn.Identity()))

    def product(rows: int, x: Tensor, index: Tensor) -> Tensor:
        return probe.random(len(x), rows) if is_long else extreme(probe, len(x), rows)

    for name, view in vars(module).items():
        if isinstance(view, StackView):
            layout = view.layer.layout
            if layout.rows != layout.height:
                raise Unverified("their sizes are not multiples of 8")
            stack = _Stack(layout=layout, dtype=probe.dtype, product=probe.stub(name, partial(product, layout.rows)))
            vars(copied)[name] = StackView(stack, view.transposed)
    tokens = MOST_UNSORTED if is_long else _TOKENS
    index = torch.randint(layout.experts, (tokens, _CHOSEN), generator=probe.generator, device="cpu").to(probe.device)
    made = {"hidden": probe.random(tokens, call.get("hidden").shape[-1]), "chosen": index}
    made["shares"] = probe.random(tokens, _CHOSEN)
    values = {call.name_of(role) or "": value for role, value in made.items()}
    made_up = Call({**call.values, **values}, call.positional, call.roles)
    return probe, made_up, probe.run(copied, made_up)


def find_experts(module: nn.Module, call: Call, conditions: Conditions) -> Experts:
    given = [call.get(role) for role in ("hidden", "chosen", "shares")]
    if len(call.roles) != 3 or any(type(each) is not Tensor or each.dim() != 2 for each in given):
        raise Unverified("they take other arguments than tokens, their experts and their shares")
    if given[1].dtype != torch.long or given[2].dtype not in fused.DTYPES:
        raise Unverified("their arguments have unknown dtypes")
    probe, made_up, result = _run(module, call, conditions, is_long=False)
    probe.trace.check_same(_run(module, call, conditions, is_long=True)[0].trace)
    if len(probe.seen) == 2 and isinstance(result, Tensor):
        first, last = probe.seen
        x, index, shares = map(made_up.get, ("hidden", "chosen", "shares"))
        is_routed = all(torch.equal(each.args[1], index.flatten()) for each in probe.seen)
        is_added_up = is_routed and agree(result, (last.output.view(*index.shape, -1) * shares[..., None]).sum(1))
        is_plain = is_added_up and agree(first.input, x.repeat_interleave(_CHOSEN, 0))
        if is_plain and (activation := activation_between(first.output, last.input)):
            return Experts(first.name, activation, last.name)
    raise Unverified(_UNKNOWN)
