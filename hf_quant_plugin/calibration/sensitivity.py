"""`target_bits`: measures what each layer's rounding costs, and chooses its width."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from ..config import QuantConfig, has_fixed_bits
from ..data.samples import Inputs
from ..methods import METHODS, Method
from ..methods.allocation import Option, allocate
from ..methods.gptq import factorise
from ..methods.rtn import rtn
from ..nn.convert import matrix_shape
from ..structure.blocks import input_groups
from ..structure.finite import not_finite_error
from ..structure.roles import vocabulary_layers
from ..tensor.groups import sum_groups
from ..tensor.scheme import Scheme
from ..tensor.weight import blank_weight
from .experts import SplitExperts
from .layers import LayerPlan, weight_matrix
from .stand_in import predict
from .statistics import as_rows

MEASURED_TOKENS = 4096
# A batch with no token ids, such as an image, counts as this many tokens.
_TOKENS_IN_OTHER_BATCH = 256
# Squared rounding error falls by a factor of about four for each bit, so one measurement serves every width.
_MEASURED_BITS = 4
CHOSEN_WIDTHS = range(2, 9)
# The most inputs of a layer whose correlations are measured.
_SAMPLED_INPUTS = 600
# No token counts for more than this many median ones. An attention sink's error is large, but it is the same in
# every sample, so later layers correct it.
_HEAVIEST_TOKEN = 20


@dataclass(frozen=True)
class BitBudget:
    schemes: dict[str, Scheme]  # the layers whose width is to be chosen
    bits: float  # the stored bits that those layers may take together


def _stored_bits(layer: nn.Module, scheme: Scheme, method: Method) -> int:
    blank = blank_weight(*matrix_shape(layer), scheme, method.has_input_scale)
    return 8 * sum(tensor.nbytes for tensor in blank.tensors().values())


def plan_budget(model: PreTrainedModel, config: QuantConfig, plan: LayerPlan, target: float) -> BitBudget:
    """Finds what is left of `target` after the layers of fixed width. Raises if the rest cannot fit in it."""
    method = METHODS[config.method]
    vocabulary = vocabulary_layers(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    free, fixed_bits = {}, 0
    for name, scheme in plan.schemes.items():
        names = plan.origins[name]
        if has_fixed_bits(config, names) or any(modules.get(each) in vocabulary for each in names):
            fixed_bits += _stored_bits(modules[name], scheme, method)
        else:
            free[name] = scheme
    weights = sum(math.prod(matrix_shape(modules[name])) for name in plan.schemes)
    narrowest = {name: replace(scheme, bits=CHOSEN_WIDTHS[0]) for name, scheme in free.items()}
    least = fixed_bits + sum(_stored_bits(modules[name], scheme, method) for name, scheme in narrowest.items())
    if target * weights < least:
        advice = "Raise it, or group_size."
        if fixed_bits:
            advice += " Widths set by embedding_bits or overrides count towards it, so you may also lower those."
        raise ValueError(
            f"target_bits is {target}, but this model needs {least / weights + 0.005:.2f} with scales at 2 bits. "
            + advice
        )
    return BitBudget(free, target * weights - fixed_bits)


class _Curvature:
    """Measures how fast the KL grows with one layer's rounding error."""

    def __init__(self, group_size: int, compensates_errors: bool) -> None:
        self.group_size = group_size
        self.compensates_errors = compensates_errors
        # Each sum starts as a scalar zero, and takes its shape from the first batch.
        self.fisher = torch.zeros(())  # [out, groups]: the weight of each group's squared error
        self.energy = torch.zeros(())  # the mean of the Hessian's diagonal
        self.hessian = torch.zeros(())  # of a sample of the inputs, as GPTQ will see it
        self.weighted_hessian = torch.zeros(())  # the same, with each token weighted by its effect on the KL

    @property
    def is_measured(self) -> bool:
        return self.fisher.dim() > 0

    def watch(self, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """A forward hook, which arranges for the backward pass to add this call to the sums."""
        x = as_rows(args[0].detach())
        stride = math.ceil(x.shape[1] / _SAMPLED_INPUTS)
        sampled = x[:, ::stride].clone() if self.compensates_errors else None
        squares = x.square_()
        group_squares = sum_groups(squares, self.group_size)
        self.energy = self.energy + squares.sum() / squares.shape[1]

        def add(grad: Tensor) -> None:
            grad_squares = as_rows(grad).square_()
            if sampled is not None:
                sizes = grad_squares.sum(1, keepdim=True)
                grad_squares *= (_HEAVIEST_TOKEN * sizes.median() / sizes).clamp_(max=1).nan_to_num_(1.0)
                self.hessian = self.hessian + sampled.T @ sampled
                self.weighted_hessian = self.weighted_hessian + (sampled.T * grad_squares.sum(1)) @ sampled
            self.fisher = self.fisher + grad_squares.T @ group_squares

        if not output.requires_grad:
            output = output.detach().requires_grad_().clone()
        output.register_hook(add)
        return output

    def estimate_loss(self, error: Tensor) -> float:
        """`error` is `[out, groups]`: the mean squared error of plain rounding in each group."""
        if not self.compensates_errors:
            return (self.fisher * error).nan_to_num(0.0, 0.0, 0.0).sum().item()
        # GPTQ passes an input's error on to the inputs that predict it, and only what remains counts. That is a
        # small part in some layers and most of it in others.
        order, upper = factorise(self.hessian, self.energy)
        passed_on = upper / upper.diagonal()[:, None]
        remaining = (passed_on @ self.weighted_hessian[order][:, order]).mul_(passed_on).sum(1).mean()
        rows = self.fisher.sum(1)
        return ((rows / rows.sum()) @ error.sum(1) * self.group_size * remaining).nan_to_num(0.0, 0.0, 0.0).item()


def _first_batches(batches: list[Inputs]) -> list[Inputs]:
    """Returns the fewest leading batches that hold `MEASURED_TOKENS`."""
    tokens = 0
    for count, batch in enumerate(batches, 1):
        tokens += batch["input_ids"].numel() if "input_ids" in batch else _TOKENS_IN_OTHER_BATCH
        if tokens >= MEASURED_TOKENS:
            return batches[:count]
    return batches


def _measure_curvatures(
    stand_in: PreTrainedModel, curvatures: Mapping[str, _Curvature], batches: list[Inputs], device: torch.device
) -> None:
    with ExitStack() as hooks, torch.enable_grad():
        for name, curvature in curvatures.items():
            hooks.enter_context(stand_in.get_submodule(name).register_forward_hook(curvature.watch))
        for batch in tqdm(_first_batches(batches), desc="Measuring sensitivity"):
            prediction = predict(stand_in, batch, device)
            if not prediction.is_finite:
                raise not_finite_error("The model's output on the calibration data")
            values = prediction.values
            if prediction.is_distribution:
                # Labels drawn from the model itself give the Fisher matrix, which is the KL's curvature.
                values = values.flatten(0, -2)
                values.gather(1, values.detach().exp().multinomial(1)).sum().backward()
            else:
                (values * torch.randn_like(values)).sum().backward()


def _width_groups(stand_in: PreTrainedModel, budget: BitBudget, probe: Inputs, device: torch.device) -> list[list[str]]:
    """Groups the layers that must share a width: those that share an input, and the experts of a stack."""
    names = {stand_in.get_submodule(name): name for name in budget.schemes}
    stacks = [list(each) for each in stand_in.modules() if isinstance(each, SplitExperts) and each[0] in names]
    experts = {layer for stack in stacks for layer in stack}
    others = [layer for layer in names if layer not in experts]
    groups = input_groups(lambda: predict(stand_in, probe, device), others)
    return [[names[layer] for layer in group] for group in (*groups, *stacks)]


def _rounding_error(weight: Tensor, scheme: Scheme) -> Tensor:
    """Returns `[out, groups]`: the mean squared error in each group, at `_MEASURED_BITS`."""
    rounded = rtn(weight, replace(scheme, bits=_MEASURED_BITS)).dequantize()
    return sum_groups((rounded - weight).square_(), scheme.group_size) / scheme.group_size


def choose_bits(
    model: PreTrainedModel,
    stand_in: PreTrainedModel,
    budget: BitBudget,
    batches: list[Inputs],
    method: Method,
    device: torch.device,
) -> dict[str, int]:
    """Returns the width of each layer of the budget, chosen for the least estimated KL."""
    schemes = budget.schemes
    layers = {name: model.get_submodule(name) for name in schemes}
    groups = _width_groups(stand_in, budget, batches[0], device)
    curvatures = {name: _Curvature(scheme.group_size, method.compensates_errors) for name, scheme in schemes.items()}
    _measure_curvatures(stand_in, curvatures, batches, device)
    losses = {
        name: curvature.estimate_loss(_rounding_error(weight_matrix(layers[name]).to(device), schemes[name]))
        for name, curvature in curvatures.items()
        if curvature.is_measured
    }
    mean_loss = sum(losses.values()) / max(len(losses), 1)  # stands for a layer that the data does not reach

    def option(group: list[str], width: int) -> Option:
        size = sum(_stored_bits(layers[name], replace(schemes[name], bits=width), method) for name in group)
        loss = sum(losses.get(name, mean_loss) for name in group)
        if method.compensates_errors:
            # That estimate is rough, so take its geometric mean with a loss that is the same for every weight.
            weights = sum(math.prod(matrix_shape(layers[name])) for name in group)
            loss = math.sqrt(max(loss, 0) * weights)
        return Option(size, loss / (2**width - 1) ** 2)

    widths = allocate([{width: option(group, width) for width in CHOSEN_WIDTHS} for group in groups], budget.bits)
    return {name: width for group, width in zip(groups, widths, strict=True) for name in group}
