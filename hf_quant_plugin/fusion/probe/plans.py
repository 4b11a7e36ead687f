"""Finds the plan for one kind of call of a module, and caches the outcome."""

import logging
from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import nn

from ..calls import Call, NotFusable
from ..dependencies import Dependencies
from ..plan import MixturePlan, Part, Plan, ProgramPlan, StepPlan
from .experts import find_experts
from .fingerprint import fingerprint_module, fingerprint_sizes
from .functions import FunctionRecorder, ReplacedFunction
from .isolation import run_isolated
from .mixture import find_whole_mixture
from .mlp import find_mlp
from .program import find_attention, find_block
from .run import IndexNeeded, ProbeSettings

_FINDERS: dict[Part, Callable[[nn.Module, Call, ProbeSettings], Plan]] = {
    "block": find_block,
    "attention": find_attention,
    "MLP": lambda *given: ProgramPlan((StepPlan(find_mlp(*given)),)),
    "mixture": lambda *given: ProgramPlan((StepPlan(MixturePlan("", None, find_whole_mixture(*given))),)),
    "experts": find_experts,
}
_MOST_CACHED = 256
UNKNOWN = "its code follows no formula that fusion knows"
_logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """A plan, or the reason that there is none. Either stands for as long as the dependencies hold."""

    plan: Plan | None
    reason: str | None
    dependencies: Dependencies


_outcomes: dict[Hashable, Outcome] = {}


def find_plan(part: Part, module: nn.Module, call: Call, call_kind: Hashable) -> Outcome:
    """Probes the module, and never raises. Layers that differ only in their index are probed once."""
    try:
        outcome = _probe_once(part, module, call, call_kind, hides_index=True)
        if outcome.reason == UNKNOWN:  # the code may have failed only because it could not read its index
            outcome = _probe_once(part, module, call, call_kind, hides_index=False)
    except Exception:  # looking at a module's attributes runs their code too
        _logger.debug("%s could not be inspected.", type(module).__name__, exc_info=True)
        return Outcome(None, UNKNOWN, Dependencies())
    return outcome


def _probe_once(part: Part, module: nn.Module, call: Call, call_kind: Hashable, hides_index: bool) -> Outcome:
    key = (part, call_kind, hides_index, fingerprint_module(module, hides_index), fingerprint_sizes(call))
    outcome = _outcomes.get(key)
    if outcome is None or not outcome.dependencies.hold():
        outcome = run_isolated(lambda: _probe(part, module, call, ProbeSettings(call.hidden.dtype, hides_index)))
        if len(_outcomes) >= _MOST_CACHED:
            _outcomes.clear()
        _outcomes[key] = outcome
    return outcome


def _probe(part: Part, module: nn.Module, call: Call, settings: ProbeSettings) -> Outcome:
    recorder = FunctionRecorder(module)
    try:
        with recorder.record():
            plan = _FINDERS[part](module, call, settings)
        if name := recorder.find_changed_name():
            raise NotFusable(f"its code changes {name} when it runs")
        return Outcome(plan, None, recorder.collect(with_constants=True))
    except (NotFusable, ReplacedFunction) as error:
        reason = str(error)
    except (Exception, IndexNeeded):  # the model's own code may raise anything on made-up values
        _logger.debug("The probe of %s failed.", type(module).__name__, exc_info=True)
        reason = UNKNOWN
    # The original code will run, and may count its calls in a global. That must not start a probe for each token.
    return Outcome(None, reason, recorder.collect(with_constants=False))
