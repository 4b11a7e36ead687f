"""Recognises a mixture of experts: its router, its experts, and any shared expert."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import permutations, product

import torch
from torch import Tensor, nn

from ...structure.nested import agree
from ..calls import Call, NotFusable
from ..formulas import route
from ..modules import join, original_class
from ..plan import MixturePlan, MlpPlan, RoutedExpertsPlan, RouterPlan
from .candidates import count_packed, looks_like_experts, looks_like_mlp
from .copies import AttributeSnapshot
from .experts import find_experts
from .mlp import find_mlp
from .run import BATCH, LONG_CONTEXT, Probe, ProbeSettings
from .survey import copy_without_weights
from .trace import ARITHMETIC

_OPERATIONS = ARITHMETIC | {"linear", "matmul", "softmax", "sigmoid", "topk", "sum", "gather"}
_GROUP_OPERATIONS = {"zeros_like", "scatter", "bool", "invert", "masked_fill"}
_UNKNOWN = "its router differs from the formulas that fusion supports"
_TOKENS = 24


def find_mixture(path: str, module: nn.Module, call: Call, settings: ProbeSettings) -> MixturePlan:
    """Returns the plan of a block's mixture. If its formula is not known, the block will call it."""
    result_count = _check_is_plain_function(module, call, settings)
    try:
        return MixturePlan(path, result_count, _find_formula(module, call, settings))
    except (NotFusable, RuntimeError):  # a router's own code may fail on made-up values
        return MixturePlan(path, result_count, None)


def find_whole_mixture(module: nn.Module, call: Call, settings: ProbeSettings) -> RoutedExpertsPlan:
    if _check_is_plain_function(module, call, settings):
        raise NotFusable("it returns more than its output")
    return _find_formula(module, call, settings)


def _check_is_plain_function(module: nn.Module, call: Call, settings: ProbeSettings) -> int | None:
    """Returns the length of the tuple that the module returns, or None if it returns a tensor."""
    if len(call.values) > 1:
        raise NotFusable("its mixture of experts takes more than the hidden states")
    copied, shape = copy_without_weights(module, settings.dtype), call.hidden.shape
    snapshot = AttributeSnapshot(copied)
    with torch.random.fork_rng([]):
        result = copied(torch.zeros(shape, dtype=settings.dtype))
    if snapshot.has_changed():
        raise NotFusable("its router keeps state between calls")
    output = result[0] if type(result) is tuple else result
    if type(output) is not Tensor or output.shape != shape:
        raise NotFusable("its mixture of experts changes the shape of the hidden states")
    return len(result) if type(result) is tuple else None


class _MixtureRun:
    """Runs a copy with stubs for the experts and for any shared one. The router's own code runs on random weights."""

    def __init__(self, module: nn.Module, call: Call, settings: ProbeSettings, is_long: bool) -> None:
        self.probe = probe = Probe(_OPERATIONS | _GROUP_OPERATIONS, settings, is_long)
        self.calls: dict[str, Call] = {}
        parts = {name: child for name, child in module.named_children() if count_packed(child)}
        stubs = {
            name: probe.stub_module(name, each, partial(self._run_part, name, each)) for name, each in parts.items()
        }
        copied = probe.copy(module, stubs)
        self.tensors: dict[str, Tensor] = {}
        for path, inner in copied.named_modules():
            for table in () if path.partition(".")[0] in parts else (inner._parameters, inner._buffers):
                for name in [name for name, each in table.items() if each is not None and each.is_floating_point()]:
                    table[name] = self.tensors[join(path, name)] = self._make_up(table[name])
        tokens, width = LONG_CONTEXT if is_long else _TOKENS, call.hidden.shape[-1]
        self.x = probe.random(BATCH, tokens, width)
        if not is_long:  # from where the scores are nearly equal to where one stands out
            self.x = self.x * torch.logspace(-0.5, 0.5, tokens, device="cpu")[:, None]
        if call.hidden.dim() == 2:
            self.x = self.x.flatten(0, 1)
        result = probe.run(copied, call.with_values({call.hidden_name: self.x}))
        self.output = result[0] if type(result) is tuple else result

    def _make_up(self, like: Tensor | None) -> Tensor:
        assert like is not None
        return self.probe.random(*like.shape) * (like.shape[-1] ** -0.5 if like.dim() == 2 else 0.3)

    def _run_part(self, name: str, part: nn.Module, /, *args: object, **kwargs: object) -> Tensor:
        self.calls[name] = call = Call.bind(original_class(part).forward, args, kwargs)
        return self.probe.random(*call.hidden.shape)


def _find_formula(module: nn.Module, call: Call, settings: ProbeSettings) -> RoutedExpertsPlan:
    run = _MixtureRun(module, call, settings, is_long=False)
    long = _MixtureRun(module, call, settings, is_long=True)
    run.probe.trace.check_same_arithmetic(long.probe.trace)
    x = run.x.flatten(0, -2)
    outputs = {each.name: each.output.flatten(0, -2) for each in run.probe.stub_calls}
    routed = [name for name in outputs if looks_like_experts(module.get_submodule(name))]
    shared = [name for name in outputs if looks_like_mlp(module.get_submodule(name))]
    if len(routed) != 1 or len(shared) > 1 or sorted(run.probe.call_order()) != sorted(routed + shared):
        raise NotFusable(_UNKNOWN)
    if not all(agree(each.input.flatten(0, -2), x) for each in run.probe.stub_calls) or type(run.output) is not Tensor:
        raise NotFusable(_UNKNOWN)

    holder, experts_call = module.get_submodule(routed[0]), run.calls[routed[0]]
    experts = find_experts(holder, experts_call, settings)
    router = _find_router(run, x, experts_call, vars(holder)[experts.down].layer.layout.experts)
    shared_expert = _find_shared_expert(module, shared[0], run.calls[shared[0]], settings) if shared else None
    for gate in (None, *(name for name, each in run.tensors.items() if shared and each.shape == (1, x.shape[1]))):
        factor = (x @ run.tensors[gate].T).sigmoid() if gate else 1
        if agree(run.output.flatten(0, -2), outputs[routed[0]] + (factor * outputs[shared[0]] if shared else 0)):
            return RoutedExpertsPlan(router, routed[0], experts, shared_expert, gate)
    raise NotFusable(_UNKNOWN)


def _find_shared_expert(module: nn.Module, name: str, call: Call, settings: ProbeSettings) -> MlpPlan:
    plan = find_mlp(module.get_submodule(name), call, settings)
    return replace(plan, gate_up=tuple(join(name, each) for each in plan.gate_up), down=join(name, plan.down))


def _find_router(run: _MixtureRun, x: Tensor, experts_call: Call, experts: int) -> RouterPlan:
    index, routing_weights = experts_call.get("experts"), experts_call.get("routing_weights")
    expected = x.new_zeros(len(x), experts).scatter_add(1, index, routing_weights)
    for plan in _search_routers(run, (experts, x.shape[1]), chosen=index.shape[1]):
        if agree(expected, route(plan, run.tensors, x), 1e-5):
            return plan
    raise NotFusable(_UNKNOWN)


def _search_routers(run: _MixtureRun, shape: tuple[int, int], chosen: int) -> Iterator[RouterPlan]:
    weights = [name for name, each in run.tensors.items() if each.shape == shape]
    vectors = [name for name, each in run.tensors.items() if each.shape == shape[:1]]
    biases = dict.fromkeys(permutations([None, None, *vectors], 2))
    groups, chosen_groups = _find_groups(run)
    flags = (False, True)
    for weight, (bias, choice_bias), is_sigmoid, normalises in product(weights, biases, flags, flags):
        for factor in run.probe.trace.factors():
            yield RouterPlan(weight, bias, choice_bias, is_sigmoid, groups, chosen_groups, chosen, normalises, factor)


def _find_groups(run: _MixtureRun) -> tuple[int, int]:
    """Reads the groups from the choices: of the two best in each group, of the best groups, and of the experts."""
    trace = run.probe.trace
    choices = trace.steps_named("topk")
    if len(choices) == 1:
        trace.allow_only(_OPERATIONS)
        return 1, 1
    if len(choices) != 3:
        raise NotFusable(_UNKNOWN)
    groups, chosen_groups = choices[1].shapes[0][-1], int(choices[1].constants[0])
    # Older code gives the other groups a score of 0, which made-up values may not tell from ruling them out.
    if chosen_groups < groups and [each.constants for each in trace.steps_named("masked_fill")] != [(-torch.inf,)]:
        raise NotFusable(_UNKNOWN)
    return groups, chosen_groups
