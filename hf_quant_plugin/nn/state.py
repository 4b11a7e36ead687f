"""What a packed layer knows beside its tensors."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, field

import torch
from torch import Tensor, nn

from ..tensor.weight import QuantWeight
from .last_launch import LastLaunch
from .model_code import ModelCode


@dataclass(frozen=True)
class Writes:
    """Sums over the edits of a weight, which tell how much rounding them again has cost."""

    weight: float = 0.0  # of the squares of the edited weight
    error: float = 0.0  # of the squares of what rounding missed
    change: float = 0.0  # of the squares of the change asked for
    kept: float = 0.0  # of the change asked for times the change made

    def __add__(self, other: "Writes") -> "Writes":
        return Writes(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        error = (self.error / self.weight) ** 0.5 if self.weight else 0.0
        return f"an added error of {error:.2%} of the weights, with {self.kept / self.change:.0%} of the change kept"


@dataclass(frozen=True)
class Margins:
    """What one rank's part of a weight holds beyond its share, because its codes cannot be cut there."""

    rows_before: int = 0
    inputs_before: int = 0
    inputs_after: int = 0


@dataclass
class QuantState:
    """Tied layers share one. The C kernel reads the sizes, the codebook and the gain by these names."""

    out_features: int
    in_features: int
    bits: int
    group_size: int
    codebook: str
    dtype: torch.dtype  # of `.weight`, and of an embedding's output
    gain: float = 1.0  # the product of the rescales that the model applied to itself while running
    int8_activations: bool = True
    loading: bool = True  # transformers initialises modules after it loads them; those writes are dropped
    has_adapter: bool = False  # the model has one, on this layer or on another
    is_shard: bool = False  # this is one rank's part of a tensor-parallel layer
    margins: Margins | None = None  # of that part; the sizes above include them
    unbiased_writes: bool = False  # see `requantize`
    writes: Writes = field(default_factory=Writes)
    model_code: ModelCode = field(default_factory=ModelCode)
    last_launch: LastLaunch = field(default_factory=LastLaunch)
    # Set while fusion runs several layers in one launch. It takes a layer and its input, and may decline.
    shared_products: Callable[[nn.Module, Tensor], Tensor | None] | None = None

    @staticmethod
    def of(weight: QuantWeight, dtype: torch.dtype) -> "QuantState":
        sizes = (weight.out_features, weight.in_features, weight.bits, weight.group_size)
        return QuantState(*sizes, weight.codebook, dtype)
