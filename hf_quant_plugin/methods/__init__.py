"""Ways to round a matrix, and the one table of them.

Each method is mathematics on tensors. The table imports no torch, so that the command can read it at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from .ggml_types import GGML_TYPES

if TYPE_CHECKING:
    from torch import Tensor

    from ..tensor.scheme import Scheme
    from ..tensor.weight import QuantWeight


# The codebooks with a table of levels that levels.py can fit scales for.
LEVEL_CODEBOOKS = ("nf4", "fp8", "mxfp4", "nvfp4")
# Those of MLX and ggml, whose scales block_scales.py fits. Any other codebook only comes from imports.
BLOCK_CODEBOOKS = ("affine", *GGML_TYPES)
_UNIFORM_ONLY = ("uniform",)
# Codebooks that have one way to round without data, whatever the method.
_OWN_ROUNDING = {"trellis": "trellis:round_to_trellis"}


@dataclass(frozen=True)
class Method:
    """What the rest of the package needs to know about a method."""

    # "file:function" in this folder, which rounds an `[out, in]` matrix without data.
    # A method that needs data uses it for the layers that its samples do not reach.
    rounding: str = "search:quantize_with_range_search"
    driver: str | None = None  # "file:class" in calibration/drivers/, if the method needs data
    codebooks: tuple[str, ...] = (*_UNIFORM_ONLY, "trellis", *LEVEL_CODEBOOKS, *BLOCK_CODEBOOKS)
    has_input_scale: bool = False
    has_fractional_zero_points: bool = False
    compensates_errors: bool = False  # passes each input's rounding error on to the others, as GPTQ does
    folds_scales: bool = False  # takes `awq_results` and `scale_only`
    learns: bool = False  # takes `tuning_steps`, and holds out samples to check itself on
    # For the dry run's estimate, fitted to timings of Llama blocks on a CPU.
    forward_passes: float = 0.0  # the cost of one token, in dense forward passes
    roundings: float = 1.0  # the cost of one weight, in calls of `quantize`

    @property
    def needs_data(self) -> bool:
        return self.driver is not None

    def quantize(self, weight: "Tensor", scheme: "Scheme") -> "QuantWeight":
        """Rounds an `[out, in]` matrix without data."""
        rounding = _OWN_ROUNDING.get(scheme.codebook, self.rounding)
        function: Callable[[Tensor, Scheme], QuantWeight] = resolve_name(f"{__name__}.{rounding}")
        return function(weight, scheme)


METHODS = {
    "rtn": Method("rtn:rtn"),
    "hqq": Method("hqq:hqq", codebooks=_UNIFORM_ONLY, has_fractional_zero_points=True),
    "sinq": Method("sinq:sinq", has_input_scale=True, has_fractional_zero_points=True),
    "awq": Method(
        driver="awq:AwqDriver",
        codebooks=(*_UNIFORM_ONLY, *BLOCK_CODEBOOKS),
        folds_scales=True,
        forward_passes=2.0,
        roundings=26.0,
    ),
    "gptq": Method(driver="gptq:GptqDriver", compensates_errors=True, forward_passes=4.5, roundings=9.0),
    "tuned": Method(
        driver="tuned:TunedDriver", compensates_errors=True, learns=True, forward_passes=4.5, roundings=9.0
    ),
}
# What `method="auto"` stands for.
DEFAULT_WITHOUT_DATA, DEFAULT_WITH_DATA, DEFAULT_WITH_SCALES = "sinq", "gptq", "awq"
# Without data, for other codebooks than the uniform one. Their exports cannot hold an input scale.
DEFAULT_FOR_LEVELS = "rtn"


def method_traits(name: str) -> Method:
    """A name that is not in the table, such as that of an imported checkpoint, has no special trait."""
    return METHODS.get(name, Method())
