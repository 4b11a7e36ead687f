"""Finds the plan for one kind of call of a module, and caches the outcome."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import nn

from ..calls import Call, NotFusable
from ..plan import Part, Plan
from .attention import find_attention
from .block import find_block
from .experts import find_experts
from .fingerprint import fingerprint_module, fingerprint_sizes
from .mlp import find_mlp
from .run import IndexNeeded, ProbeSettings

_FINDERS: dict[Part, Callable[[nn.Module, Call, ProbeSettings], Plan]] = {
    "block": find_block,
    "attention": find_attention,
    "MLP": find_mlp,
    "experts": find_experts,
}
_MOST_CACHED = 256


class Outcome(NamedTuple):
    """A plan, or the reason that there is none. With neither, each layer must be probed with its own index."""

    plan: Plan | None
    reason: str | None


_outcomes: dict[Hashable, Outcome] = {}


def find_plan(part: Part, module: nn.Module, call: Call, call_kind: Hashable) -> Plan:
    """Returns the module's plan, or raises `NotFusable`. Layers that differ only in their index are probed once."""
    plan, reason = _probe_once(part, module, call, call_kind, hides_index=True)
    if not plan and not reason:
        plan, reason = _probe_once(part, module, call, call_kind, hides_index=False)
    if not plan:
        raise NotFusable(reason)
    return plan


def _probe_once(part: Part, module: nn.Module, call: Call, call_kind: Hashable, hides_index: bool) -> Outcome:
    key = (part, call_kind, hides_index, fingerprint_module(module, hides_index), fingerprint_sizes(call))
    outcome = _outcomes.get(key)
    if outcome is None:
        outcome = _probe(part, module, call, ProbeSettings(call.hidden.dtype, hides_index))
        if len(_outcomes) >= _MOST_CACHED:
            _outcomes.clear()
        _outcomes[key] = outcome
    return outcome


def _probe(part: Part, module: nn.Module, call: Call, settings: ProbeSettings) -> Outcome:
    try:
        return Outcome(_FINDERS[part](module, call, settings), None)
    except NotFusable as error:
        return Outcome(None, str(error))
    except (Exception, IndexNeeded) as error:  # the model's own code may raise anything on made-up values
        if settings.hides_index:
            return Outcome(None, None)
        return Outcome(None, f"probing it raised {type(error).__name__}: {error!s:.80}")
