"""Plans: what the probe found a module to compute, as plain data.

A plan refers to submodules, parameters and arguments by name, and holds no tensor, module or function. So one plan
serves every layer that has the same structure.
"""

from dataclasses import dataclass
from typing import Literal

Part = Literal["block", "attention", "MLP", "experts"]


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
class MixturePlan:
    """A router and its experts. Routing is the model's own code, so the module is called as it is."""

    result_count: int | None  # the length of the tuple that starts with its output; None if it returns a tensor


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
class ScorePlan:
    """`softmax(cap * tanh(scale * q k' / cap) + mask)`. A `cap` of 0 means no soft cap."""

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
    """The names under which an attention module receives its inputs. An absent input is None."""

    hidden: str
    mask: str | None
    cache: str | None
    positions: str | None
    cache_position: str | None


@dataclass(frozen=True)
class MethodCall:
    method: str
    arguments: Template  # gives (args, kwargs)


@dataclass(frozen=True)
class AttentionPlan:
    """Self-attention. The outputs of the `qkv` layers, concatenated, are q, k and v."""

    qkv: tuple[str, ...]
    output: str
    layout: HeadLayout
    query_norm: NormPlan | None
    key_norm: NormPlan | None
    rotary: RotaryPlan | None
    scores: ScorePlan
    arguments: ArgumentNames
    mask_has_all_rows: bool  # if so, the mask must be indexed by the call's cache positions
    cuts_mask: bool  # whether it takes a mask with more columns than there are keys
    cache_length: MethodCall | None  # how it asks the cache for its length
    cache_update: Template | None  # the (args, kwargs) of `cache.update`; None if the cache is a tuple or absent
    result: Template


@dataclass(frozen=True)
class ResidualPlan:
    """One half of a block: `x + factor * after(module(before(x)))`."""

    module: str
    before: NormPlan | None
    after: NormPlan | None
    factor: float


@dataclass(frozen=True)
class BlockPlan:
    """Attention, and then an MLP or a mixture of experts, each added to its input."""

    attention_residual: ResidualPlan
    attention: AttentionPlan
    attention_arguments: Template  # gives a dict of attention's arguments from the block's
    mlp_residual: ResidualPlan
    mlp: MlpPlan | MixturePlan
    result: Template


@dataclass(frozen=True)
class SharedInputPlan:
    """Layers that seem to share an input. Each call checks that they really are given the same tensor."""

    layers: tuple[str, ...]


Plan = BlockPlan | AttentionPlan | MlpPlan | ExpertsPlan | SharedInputPlan
