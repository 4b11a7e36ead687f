"""Tells whether a model's outputs are usable numbers, for every job that must stop when they are not."""

from torch import Tensor

from ..tensor.weight import all_finite
from .nested import leaves


def has_finite_logits(logits: Tensor) -> bool:
    """Whether each row gives a distribution. A model may rule some tokens out with -inf, but not all of them."""
    return all_finite(logits.amax(-1))


def has_finite_output(output: object) -> bool:
    """Looks at the logits of a whole model's output, or at its first float tensor if it has none."""
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor):
        return has_finite_logits(logits)
    first = next((tensor for tensor in leaves(output) if tensor.is_floating_point()), None)
    return first is None or not first.dim() or has_finite_logits(first)


def not_finite_error(what: str) -> ValueError:
    """Returns the error for an output, named by `what`, that holds NaN or infinity."""
    return ValueError(
        f"{what} is not finite: it holds NaN or infinite values. In fp16 the model may overflow, so try bfloat16 or "
        "float32. Otherwise its weights, its code or the data are at fault; check that it runs unquantized."
    )
