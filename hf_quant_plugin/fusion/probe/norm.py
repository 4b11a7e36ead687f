"""Recognises a norm."""

from contextlib import suppress
from itertools import product

import torch
from torch import Tensor, nn

from ...structure.nested import agree
from ..calls import Call, NotFusable
from ..formulas import apply_norm
from ..plan import NormPlan
from .run import BATCH, LONG_CONTEXT, Probe, ProbeSettings
from .trace import ARITHMETIC

_OPERATIONS = ARITHMETIC | {"pow", "square", "mean", "sqrt", "rsqrt", "layer_norm", "rms_norm"}
# The sizes of the probe's tokens run from where eps is all that counts to where it is nothing.
_TOKEN_SIZES = (1e-5, 1e-3, 1.0, 1e4)


def find_norm(parent: nn.Module, name: str, width: int, settings: ProbeSettings) -> NormPlan:
    """Returns the plan of the child called `name`, which normalises runs of `width` values."""
    module = parent.get_submodule(name)
    unknown = NotFusable(f"{name} is not an RMS norm or a layer norm over the last dimension")
    parameters = dict(module.named_parameters())
    if len(parameters) > 2 or any("." in each or tensor.shape != (width,) for each, tensor in parameters.items()):
        raise unknown

    short = Probe(_OPERATIONS, settings, is_long=False)
    x = (short.random(BATCH, len(_TOKEN_SIZES), width) + 1) * torch.tensor(_TOKEN_SIZES, device="cpu")[:, None]
    copied = short.copy(module, {})
    output = short.run(copied, _call_with(x))
    long = Probe(_OPERATIONS, settings, is_long=True)
    long.run(long.copy(module, {}), _call_with(long.random(BATCH, LONG_CONTEXT, width)))
    short.trace.check_same_arithmetic(long.trace)
    if any(each.dtype != settings.dtype for each in parameters.values()):
        _check_keeps_dtype(module, name, width, settings)

    weight, bias, *_ = *parameters, None, None
    for eps, offset, centre in product(sorted(short.trace.constants()), (0.0, 1.0), (False, True)):
        plan = NormPlan(name, weight, bias, width, eps, offset, centre)
        if agree(output, apply_norm(plan, copied, x)):
            return plan
    raise unknown


def computes_a_norm(module: nn.Module, settings: ProbeSettings) -> bool:
    """Tells a norm that has no parameters from an activation."""
    probe = Probe(_OPERATIONS, settings, is_long=False)
    with suppress(NotFusable, RuntimeError):  # the width may be wrong, but an operation is traced before it runs
        probe.run(probe.copy(module, {}), _call_with(probe.random(BATCH, 1, 8)))
    return bool(probe.trace.steps_named("mean", "layer_norm", "rms_norm"))


def _check_keeps_dtype(module: nn.Module, name: str, width: int, settings: ProbeSettings) -> None:
    """Refuses a norm whose parameters, which have another dtype than its input, promote its output."""
    probe = Probe(_OPERATIONS, settings, is_long=True)
    copied = probe.copy(module, {})
    for each, parameter in module.named_parameters():
        copied._parameters[each] = nn.Parameter(probe.random(width).to(parameter.dtype), requires_grad=False)
    output = probe.run(copied, _call_with(probe.random(BATCH, 1, width)))
    if not isinstance(output, Tensor) or output.dtype != settings.dtype:
        raise NotFusable(f"{name} has weights of another dtype than its input")


def _call_with(x: Tensor) -> Call:
    return Call({"x": x}, positional=1, roles={"x": "hidden"})


def scramble(name: str, x: Tensor) -> Tensor:
    """Stands in for the norm called `name`, in the probe of the module around it.

    It commutes with nothing, so a formula passes only if it applies this norm at the right place.
    """
    if x.is_meta:
        return torch.empty_like(x)
    generator = torch.Generator().manual_seed(int.from_bytes(name.encode(), "little") % 1_000_003)
    return (x.roll(1, -1) + torch.randn(x.shape[-1], generator=generator, device="cpu")).sin() * 2
