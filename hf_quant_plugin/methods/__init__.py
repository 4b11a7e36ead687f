"""Ways to round a matrix. Each is mathematics on tensors: `[out, in]` in, a `QuantWeight` out."""

from collections.abc import Callable

from torch import Tensor

from ..tensor.weight import QuantWeight, Scheme
from .hqq import hqq
from .rtn import rtn
from .sinq import sinq

DATA_FREE: dict[str, Callable[[Tensor, Scheme], QuantWeight]] = {"rtn": rtn, "hqq": hqq, "sinq": sinq}
BEST_DATA_FREE = "sinq"
CALIBRATED = ("awq", "gptq", "tuned")
BEST_ONE_PASS = "gptq"
WITH_INPUT_SCALE = frozenset({"sinq"})
