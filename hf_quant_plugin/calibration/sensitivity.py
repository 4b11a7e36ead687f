"""`target_bits`: measures what each layer's rounding costs, and chooses its width."""

import math
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from ..data.samples import Inputs
from ..methods import METHODS
from ..methods.allocation import Option, allocate
from ..methods.gptq import factorise
from ..methods.rtn import rtn
from ..nn.convert import matrix_shape
from ..structure.blocks import input_groups
from ..tensor.weight import Scheme, blank_weight, sum_groups
from .distillation import predict
from .experts import SplitExperts
from .visit import as_rows, matrix

MEASURED_TOKENS = 4096
# Rounding error falls by about four for each bit, so one measurement serves every width.
_MEASURED_BITS = 4
_SAMPLED_INPUTS = 600
# Times the median token. An attention sink's error is the same in every sample, so later layers correct it.
_HEAVIEST_TOKEN = 20


def _size(layer: nn.Module, scheme: Scheme, has_input_scale: bool) -> int:
    blank = blank_weight(*matrix_shape(layer), scheme, has_input_scale)
    return 8 * sum(tensor.nbytes for tensor in blank.tensors().values())


def budget(
    model: nn.Module, schemes: Mapping[str, Scheme], free: Collection[str], target: float, has_input_scale: bool
) -> float:
    """The stored bits that the `free` layers may take together. Raises if `target` cannot be met."""
    layers = {name: model.get_submodule(name) for name in schemes}
    weights = sum(out * in_ for out, in_ in map(matrix_shape, layers.values()))
    fixed = sum(_size(layers[name], schemes[name], has_input_scale) for name in schemes if name not in free)
    least = fixed + sum(_size(layers[name], replace(schemes[name], bits=2), has_input_scale) for name in free)
    if target * weights < least:
        raise ValueError(
            f"target_bits is {target}, but this model needs {least / weights + 0.005:.2f} with scales at 2 bits. "
            "Raise it, or group_size."
        )
    return target * weights - fixed


class _Curvature:
    """How fast the KL grows with one layer's rounding error."""

    def __init__(self, group_size: int, compensates: bool) -> None:
        self.group_size, self.compensates = group_size, compensates
        self.fisher: Any = 0  # [out, groups]: for the squared error of a group's weights
        self.energy: Any = 0  # the mean of the Hessian's diagonal
        # Of a sample of the inputs: as GPTQ will see it, and with each token weighted by its effect on the KL.
        self.hessian: Any = 0
        self.weighted: Any = 0

    def watch(self, layer: nn.Module, args: Any, y: Tensor) -> Tensor:
        x = as_rows(args[0].detach())
        some = x[:, :: -(-x.shape[1] // _SAMPLED_INPUTS)].clone() if self.compensates else None
        squares, self.energy = sum_groups(x.square_(), self.group_size), self.energy + x.sum() / x.shape[1]

        def add(grad: Tensor) -> None:
            grad = as_rows(grad).square_()
            if some is not None:
                sizes = grad.sum(1, keepdim=True)
                grad *= (_HEAVIEST_TOKEN * sizes.median() / sizes).clamp_(max=1).nan_to_num_(1.0)
                self.hessian += some.T @ some
                self.weighted += (some.T * grad.sum(1)) @ some
            self.fisher += grad.T @ squares

        y = y if y.requires_grad else y.detach().requires_grad_().clone()
        y.register_hook(add)
        return y

    def loss(self, error: Tensor) -> float:
        """`error` is `[out, groups]`: the mean squared error of plain rounding in each group."""
        if not self.compensates:
            return (self.fisher * error).nan_to_num(0.0, 0.0, 0.0).sum().item()
        # GPTQ passes an input's error on to the inputs that predict it, and only the rest counts. That is a
        # small part in some layers and most of it in others.
        order, upper = factorise(self.hessian, self.energy)
        passed_on = upper / upper.diagonal()[:, None]
        left = (passed_on @ self.weighted[order][:, order]).mul_(passed_on).sum(1).mean()
        rows = self.fisher.sum(1)
        return ((rows / rows.sum()) @ error.sum(1) * self.group_size * left).nan_to_num(0.0, 0.0, 0.0).item()


def _measure(stand_in: Any, curvatures: Mapping[str, _Curvature], batches: list[Inputs], device: torch.device) -> None:
    chosen, tokens = [], 0
    for batch in batches:
        chosen.append(batch)
        if (tokens := tokens + (batch["input_ids"].numel() if "input_ids" in batch else 256)) >= MEASURED_TOKENS:
            break
    with ExitStack() as stack, torch.enable_grad():
        for name, curvature in curvatures.items():
            stack.enter_context(stand_in.get_submodule(name).register_forward_hook(curvature.watch))
        for batch in tqdm(chosen, desc="Measuring sensitivity"):
            values, is_distribution = predict(stand_in, batch, device)
            if is_distribution:  # labels drawn from the model itself give the Fisher matrix, the KL's curvature
                values = values.flatten(0, -2)
                values.gather(1, values.detach().exp().multinomial(1)).sum().backward()
            else:
                (values * torch.randn_like(values)).sum().backward()


def choose_bits(
    model: nn.Module,
    stand_in: Any,
    schemes: Mapping[str, Scheme],
    batches: list[Inputs],
    bits: float,
    method: str,
    device: torch.device,
) -> dict[str, int]:
    """Widths for the layers of `schemes`, within `bits` in all. Layers that share an input share a width, as
    do the experts of a stack."""
    compensates = METHODS[method].compensates_errors
    names = {stand_in.get_submodule(name): name for name in schemes}
    stacks = [list(each) for each in stand_in.modules() if isinstance(each, SplitExperts) and each[0] in names]
    experts = {layer for stack in stacks for layer in stack}
    others = input_groups(lambda: predict(stand_in, batches[0], device), [m for m in names if m not in experts])
    groups = [[names[layer] for layer in group] for group in (*others, *stacks)]
    curvatures = {name: _Curvature(scheme.group_size, compensates) for name, scheme in schemes.items()}
    _measure(stand_in, curvatures, batches, device)
    has_input_scale, losses = METHODS[method].has_input_scale, {}
    for name in (name for name, curvature in curvatures.items() if isinstance(curvature.fisher, Tensor)):
        weight, scheme = matrix(model.get_submodule(name)).to(device), replace(schemes[name], bits=_MEASURED_BITS)
        error = sum_groups((rtn(weight, scheme).dequantize() - weight).square_(), scheme.group_size)
        losses[name] = curvatures[name].loss(error / scheme.group_size)
    unreached = sum(losses.values()) / max(len(losses), 1)

    def option(group: list[str], width: int) -> Option:
        size = sum(_size(model.get_submodule(n), replace(schemes[n], bits=width), has_input_scale) for n in group)
        loss = sum(losses.get(name, unreached) for name in group)
        if METHODS[
            method
        ].compensates_errors:  # that estimate is rough, so it is taken halfway to the same for every weight
            loss = math.sqrt(max(loss, 0) * sum(math.prod(matrix_shape(model.get_submodule(n))) for n in group))
        return Option(size, loss / (2**width - 1) ** 2)

    widths = allocate([{width: option(group, width) for width in range(2, 9)} for group in groups], bits)
    return {name: width for group, width in zip(groups, widths, strict=True) for name in group}
