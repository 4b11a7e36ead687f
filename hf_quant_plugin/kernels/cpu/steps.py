"""The steps of a native program, as the C kernel reads them. csrc/program.h says what each computes.

A tensor is named by its module's own dict and its key there, so that the kernel notices when it is replaced.
"""

from typing import Any, NamedTuple

ACTIVATIONS = ("silu", "gelu_tanh", "gelu", "relu", "relu2", "quick_gelu")
ROTARY_STYLES = ("halves", "pairs", "pairs from the first half")
PROJECTS_ALL, PROJECTS_QUERIES, PROJECTS_KEYS_AND_VALUES = range(3)

Table = dict[str, Any]


class Entry(NamedTuple):
    table: Table
    key: str


class Adapter(NamedTuple):
    a: Table  # the parameters of `lora_A`
    b: Table
    rank: int
    scales: Table
    name: str  # its key in `scales`


class Layer(NamedTuple):
    parameters: Table
    state: Table  # the attributes of its `QuantState`
    adapter: Adapter | None = None


class DenseLayer(NamedTuple):
    parameters: Table
    out_features: int
    in_features: int


AnyLayer = Layer | DenseLayer


class Stack(NamedTuple):
    parameters: Table
    state: Table
    height: int  # the outputs of one expert


class Norm(NamedTuple):
    parameters: Table
    weight: str | None
    bias: str | None
    width: int
    eps: float
    offset: float
    centre: bool


class Residual(NamedTuple):
    """`post(x + factor * after(f(before(x))))`."""

    before: Norm | None = None
    after: Norm | None = None
    factor: float = 1.0
    post: Norm | None = None


class Mlp(NamedTuple):
    gate_up: tuple[AnyLayer, ...]
    activation: int
    down: tuple[AnyLayer]


class Scores(NamedTuple):
    scale: float
    cap: float = 0.0
    is_causal: bool = False
    if_no_key: float = 0.0


class Attention(NamedTuple):
    projects: int
    projections: tuple[AnyLayer, ...]
    output: tuple[AnyLayer]
    heads: int
    key_heads: int
    head_dim: int
    scores: Scores
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    rotary: int = 0
    rotary_dim: int = 0


class Experts(NamedTuple):
    gate_up: Stack
    activation: int
    down: Stack


class Router(NamedTuple):
    weight: Entry
    bias: Entry | None
    choice_bias: Entry | None
    is_sigmoid: bool
    groups: int
    chosen_groups: int
    chosen: int
    normalises: bool
    factor: float


class Mixture(NamedTuple):
    router: Router
    experts: Experts
    shared_expert: Mlp | None = None
    shared_gate: Entry | None = None


class Step(NamedTuple):
    kind: int
    body: Mlp | Attention | Mixture
    residual: Residual | None
    ends_block: bool


def make_step(body: Mlp | Attention | Mixture, residual: Residual | None = None, ends_block: bool = False) -> Step:
    return Step((Mlp, Attention, Mixture).index(type(body)), body, residual, ends_block)
