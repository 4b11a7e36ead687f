"""Plans: what the probe found a module to compute, as plain data.

A plan refers to submodules, parameters and arguments by name, and holds no tensor, module or function. So one plan
serves every layer that has the same structure. A submodule's name is its path from the fused module.
"""

from dataclasses import dataclass
from typing import Literal

Part = Literal["block", "attention", "MLP", "mixture", "experts"]


@dataclass(frozen=True)
class Slot:
    """The value of an argument, or a value computed on the way, whose name is in angle brackets."""

    name: str


@dataclass(frozen=True)
class Constant:
    value: bool | int | float | str | None


@dataclass(frozen=True)
class Container:
    """A tuple, list or dict of templates. `keys` is empty unless it is a dict."""

    kind: Literal["tuple", "list", "dict"]
    items: tuple["Template", ...]
    keys: tuple[str, ...] = ()


# Describes how to rebuild a call's arguments, or its result, from slots.
Template = Slot | Constant | Container


@dataclass(frozen=True)
class NormPlan:
    """`x / sqrt(mean(x^2) + eps) * (offset + weight) + bias`, after subtracting the mean of x if `centre` is set."""

    module: str
    weight: str | None
    bias: str | None
    width: int
    eps: float
    offset: float
    centre: bool


@dataclass(frozen=True)
class MlpPlan:
    """`down(activation(gate) * up)`, or `down(activation(gate))`.

    The outputs of the `gate_up` layers, concatenated, are gate and then up.
    """

    gate_up: tuple[str, ...]
    activation: str
    down: str


@dataclass(frozen=True)
class ExpertsPlan:
    """The sum of each token's chosen experts, times their routing weights. Each expert is an MLP as in `MlpPlan`."""

    gate_up: str
    activation: str
    down: str


@dataclass(frozen=True)
class RouterPlan:
    """Scores each expert by the softmax or sigmoid of `x @ weight.T + bias`, and chooses by score plus `choice_bias`.

    It chooses only within the `chosen_groups` of `groups` whose two best experts add up to most. The routing weights
    are the chosen scores, divided by their sum if `normalises`, times `factor`.
    """

    weight: str
    bias: str | None
    choice_bias: str | None
    is_sigmoid: bool
    groups: int
    chosen_groups: int
    chosen: int
    normalises: bool
    factor: float


@dataclass(frozen=True)
class RoutedExpertsPlan:
    """The chosen experts, plus any shared one, which a gate multiplies by `sigmoid(x @ shared_gate.T)`."""

    router: RouterPlan
    experts_module: str
    experts: ExpertsPlan
    shared_expert: MlpPlan | None
    shared_gate: str | None


@dataclass(frozen=True)
class MixturePlan:
    """A router and its experts. If the formula is not known, the module is called as it is."""

    module: str
    result_count: int | None  # the length of the tuple that starts with its output; None if it returns a tensor
    formula: RoutedExpertsPlan | None  # with names from `module`


@dataclass(frozen=True)
class RotaryArgument:
    """The cos and sin tables arrive as a pair in this argument."""

    name: str


@dataclass(frozen=True)
class RotaryModule:
    """The cos and sin tables come from calling this submodule."""

    name: str
    call: Template
    covers_all_positions: bool  # if so, the tables must be indexed by the call's position ids


@dataclass(frozen=True)
class RotaryPlan:
    """Rotates the first `rotary_dim` values of each query and key head."""

    style: str
    rotary_dim: int
    source: RotaryArgument | RotaryModule


@dataclass(frozen=True)
class BiasArgument:
    """The position bias arrives in this argument."""

    name: str


@dataclass(frozen=True)
class BiasMethod:
    """The position bias comes from calling this method of a submodule."""

    module: str
    method: str
    call: Template


@dataclass(frozen=True)
class ZeroBias:
    """The module makes a position bias of zeros, which it may return."""


@dataclass(frozen=True)
class ScorePlan:
    """`softmax(cap * tanh(scale * q k' / cap) + bias + mask)`. A `cap` of 0 means no soft cap."""

    scale: float
    cap: float
    is_causal: bool  # with no mask, query i sees keys 0 to i
    uses_sdpa: bool  # torch's SDPA gives zeros for a query that sees no key, where a plain softmax gives NaN


@dataclass(frozen=True)
class HeadLayout:
    heads: int
    key_heads: int
    head_dim: int


@dataclass(frozen=True)
class ArgumentNames:
    """The arguments of the fused module that one attention reads. An absent input is None."""

    memory: str | None  # only for cross attention
    mask: str | None
    cache: str | None
    positions: str | None
    cache_position: str | None


@dataclass(frozen=True)
class MethodCall:
    method: str
    arguments: Template  # gives (args, kwargs)


@dataclass(frozen=True)
class CachePlan:
    """How attention uses a `Cache`. Cross attention updates it once, marks that in `is_updated`, and then reads it."""

    part: str | None  # the attribute that it updates, of a cache that has two parts
    update: Template  # the (args, kwargs) of `update`
    index: Template  # of its layer in the cache


@dataclass(frozen=True)
class AttentionPlan:
    """The outputs of the `qkv` layers, concatenated, are q, k and v. In cross attention, only the first takes x."""

    qkv: tuple[str, ...]
    output: str
    layout: HeadLayout
    query_norm: NormPlan | None
    key_norm: NormPlan | None
    rotary: RotaryPlan | None
    bias: BiasArgument | BiasMethod | ZeroBias | None
    scores: ScorePlan
    arguments: ArgumentNames
    mask_has_all_rows: bool  # if so, the mask must be indexed by the call's cache positions
    cuts_mask: bool  # whether it takes a mask with more columns than there are keys
    cache_length: MethodCall | None  # how it asks the cache for its length
    cache: CachePlan | None  # None if the cache is a tuple or absent


@dataclass(frozen=True)
class ResidualPlan:
    """`post(x + factor * after(body(before(x))))`."""

    before: NormPlan | None
    after: NormPlan | None
    factor: float
    post: NormPlan | None


@dataclass(frozen=True)
class StepPlan:
    """One half of a block. Attention or an MLP by itself has no residual."""

    body: AttentionPlan | MlpPlan | MixturePlan
    residual: ResidualPlan | None = None


@dataclass(frozen=True)
class ProgramPlan:
    """Steps that each take the last one's output. The result has that of the last step as `<output>`."""

    steps: tuple[StepPlan, ...]
    result: Template = Slot("<output>")


def step_slot(name: str, step: int) -> str:
    """Names a value that an attention step can add to a result: its "weights", "keys", "values" or "bias"."""
    return f"<{name} of step {step}>"


def index_slot(module: str) -> str:
    """Names the `layer_idx` of a submodule."""
    return f"<index of {module}>"


Plan = ProgramPlan | ExpertsPlan
