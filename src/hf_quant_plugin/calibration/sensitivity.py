"""`target_bits`: measures what each layer's rounding costs, and chooses its width."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from ..methods import rtn
from ..methods.allocation import Option, allocate
from ..nn.convert import matrix_shape
from ..structure.blocks import input_groups
from ..weight import Scheme, blank_weight, sum_groups
from .data import Inputs
from .distillation import predict
from .experts import SplitExperts
from .visit import as_rows, matrix

MEASURED_TOKENS = 4096
# Rounding error falls by about four for each bit, so one measurement serves every width.
_MEASURED_BITS = 4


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


def _fisher(
    stand_in: Any, schemes: Mapping[str, Scheme], batches: list[Inputs], device: torch.device
) -> dict[str, Tensor]:
    """`[out, groups]` for each layer: how fast the KL grows with the squared error of a group's weights."""
    fisher: dict[str, Tensor] = {}

    def watch(name: str) -> Any:
        def hook(layer: nn.Module, args: Any, y: Tensor) -> Tensor:
            x = sum_groups(as_rows(args[0].detach()).square_(), schemes[name].group_size)
            y = y if y.requires_grad else y.detach().requires_grad_().clone()
            y.register_hook(lambda grad: fisher.update({name: as_rows(grad).square_().T @ x + fisher.get(name, 0)}))
            return y

        return stand_in.get_submodule(name).register_forward_hook(hook)

    chosen, tokens = [], 0
    for batch in batches:
        chosen.append(batch)
        if (tokens := tokens + (batch["input_ids"].numel() if "input_ids" in batch else 256)) >= MEASURED_TOKENS:
            break
    with ExitStack() as stack, torch.enable_grad():
        for name in schemes:
            stack.enter_context(watch(name))
        for batch in tqdm(chosen, desc="Measuring sensitivity"):
            values, is_distribution = predict(stand_in, batch, device)
            if is_distribution:  # labels drawn from the model itself give the Fisher matrix, the KL's curvature
                values = values.flatten(0, -2)
                values.gather(1, values.detach().exp().multinomial(1)).sum().backward()
            else:
                (values * torch.randn_like(values)).sum().backward()
    return fisher


def choose_bits(
    model: nn.Module,
    stand_in: Any,
    schemes: Mapping[str, Scheme],
    batches: list[Inputs],
    bits: float,
    has_input_scale: bool,
    device: torch.device,
) -> dict[str, int]:
    """Widths for the layers of `schemes`, within `bits` in all. Layers that share an input share a width, as
    do the experts of a stack."""
    names = {stand_in.get_submodule(name): name for name in schemes}
    stacks = [list(each) for each in stand_in.modules() if isinstance(each, SplitExperts) and each[0] in names]
    experts = {layer for stack in stacks for layer in stack}
    others = input_groups(lambda: predict(stand_in, batches[0], device), [m for m in names if m not in experts])
    groups = [[names[layer] for layer in group] for group in (*others, *stacks)]
    fisher = _fisher(stand_in, schemes, batches, device)
    losses = {}
    for name in fisher:
        weight, scheme = matrix(model.get_submodule(name)).to(device), replace(schemes[name], bits=_MEASURED_BITS)
        error = sum_groups((rtn(weight, scheme).dequantize() - weight).square_(), scheme.group_size)
        losses[name] = (fisher[name] * error).nan_to_num(0.0, 0.0, 0.0).sum().item() / scheme.group_size
    unreached = sum(losses.values()) / max(len(losses), 1)

    def option(group: list[str], width: int) -> Option:
        size = sum(_size(model.get_submodule(n), replace(schemes[n], bits=width), has_input_scale) for n in group)
        return Option(size, sum(losses.get(name, unreached) for name in group) / (2**width - 1) ** 2)

    widths = allocate([{width: option(group, width) for width in range(2, 9)} for group in groups], bits)
    return {name: width for group, width in zip(groups, widths, strict=True) for name in group}
