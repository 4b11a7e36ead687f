"""`target_bits`: measures what each layer's rounding costs, and chooses its width."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from ..config import QuantConfig, has_fixed_bits
from ..data.samples import Inputs
from ..methods import METHODS, Method
from ..methods.allocation import Option, allocate
from ..methods.ggml_types import GGML_TYPES
from ..methods.gptq import factorise
from ..methods.rtn import rtn
from ..methods.trellis import DISTORTION
from ..methods.widths import list_choices, signal_to_noise, stored_bits
from ..nn.convert import matrix_shape
from ..structure.blocks import input_groups
from ..structure.roles import vocabulary_layers
from ..tensor.groups import sum_groups
from ..tensor.scheme import TRELLIS, Scheme
from .experts import SplitExperts
from .layers import LayerPlan, weight_matrix
from .stand_in import backpropagate_samples, predict
from .statistics import as_rows

MEASURED_TOKENS = 4096
# A batch with no token ids, such as an image, counts as this many tokens.
_TOKENS_IN_OTHER_BATCH = 256
# Squared rounding error falls by a factor of about four for each bit, so one measurement serves every width.
_MEASURED_BITS = 4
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
    return stored_bits(*matrix_shape(layer), scheme, method.has_input_scale)


def _choices(layer: nn.Module, scheme: Scheme) -> list[Scheme]:
    return list_choices(scheme, matrix_shape(layer)[1])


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
    narrowest = {name: _choices(modules[name], scheme)[0] for name, scheme in free.items()}
    least = fixed_bits + sum(_stored_bits(modules[name], scheme, method) for name, scheme in narrowest.items())
    if target * weights < least:
        is_ggml = any(scheme.codebook in GGML_TYPES for scheme in free.values())
        advice = "Raise it. Rows that are not a multiple of 256 take 4.5." if is_ggml else "Raise it, or group_size."
        width = "its smallest types" if is_ggml else "2 bits"
        if fixed_bits:
            advice += " Widths set by embedding_bits or overrides count towards it, so you may also lower those."
        raise ValueError(
            f"target_bits is {target}, but this model needs {least / weights + 0.005:.2f} with scales at {width}. "
            + advice
        )
    return BitBudget(free, target * weights - fixed_bits)


class _Curvature:
    """Measures how fast the KL grows with one layer's rounding error."""

    def __init__(self, group_size: int, compensates_errors: bool) -> None:
        self.group_size = group_size
        self.compensates_errors = compensates_errors
        # Each sum starts as a scalar zero, and takes its shape from the first batch. All are on the CPU.
        self.fisher = torch.zeros(())  # [out, groups]: the weight of each group's squared error
        self.energy = torch.zeros(())  # the mean of the Hessian's diagonal
        self.hessian = torch.zeros(())  # of a sample of the inputs, as GPTQ will see it
        self.weighted_hessian = torch.zeros(())  # the same, with each token weighted by its effect on the KL

    @property
    def is_measured(self) -> bool:
        return self.fisher.dim() > 0

    def watch(self, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """A forward hook, which arranges for the backward pass to add this call to the sums."""
        if not torch.is_grad_enabled():  # the backward pass will run this block again
            return output
        x = as_rows(args[0].detach())
        stride = math.ceil(x.shape[1] / _SAMPLED_INPUTS)
        sampled = x[:, ::stride].clone() if self.compensates_errors else None
        squares = x.square_()
        group_squares = sum_groups(squares, self.group_size)
        self.energy = self.energy + squares.sum().cpu() / squares.shape[1]

        def add(grad: Tensor) -> None:
            grad_squares = as_rows(grad).square_()
            if sampled is not None:
                sizes = grad_squares.sum(1, keepdim=True)
                grad_squares *= (_HEAVIEST_TOKEN * sizes.median() / sizes).clamp_(max=1).nan_to_num_(1.0)
                self.hessian = self.hessian + (sampled.T @ sampled).cpu()
                self.weighted_hessian = self.weighted_hessian + ((sampled.T * grad_squares.sum(1)) @ sampled).cpu()
            self.fisher = self.fisher + (grad_squares.T @ group_squares).cpu()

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
    with ExitStack() as hooks:
        for name, curvature in curvatures.items():
            hooks.enter_context(stand_in.get_submodule(name).register_forward_hook(curvature.watch))
        for batch in tqdm(_first_batches(batches), desc="Measuring sensitivity"):
            backpropagate_samples(stand_in, batch, device)


def _width_groups(stand_in: PreTrainedModel, budget: BitBudget, probe: Inputs, device: torch.device) -> list[list[str]]:
    """Groups the layers that must share a width: those that share an input, and the experts of a stack.

    GGUF has a type for each tensor, so there only the experts of a block are grouped.
    """
    in_ggml = defaultdict(list)
    names = {}
    for name, scheme in budget.schemes.items():
        if scheme.codebook in GGML_TYPES:
            in_ggml[re.sub(r"(\.\d+\..*)\.\d+\b", r"\1", name)].append(name)
        else:
            names[stand_in.get_submodule(name)] = name
    stacks = [list(each) for each in stand_in.modules() if isinstance(each, SplitExperts) and each[0] in names]
    experts = {layer for stack in stacks for layer in stack}
    others = [layer for layer in names if layer not in experts]
    groups = input_groups(lambda: predict(stand_in, probe, device), others)
    return [*([names[layer] for layer in group] for group in (*groups, *stacks)), *in_ggml.values()]


def _rounding_error(weight: Tensor, scheme: Scheme) -> Tensor:
    """Returns `[out, groups]`: the mean squared error in each group, at `_MEASURED_BITS`."""
    if scheme.codebook == TRELLIS:  # the rotation spreads outliers, so only a row's power counts
        return weight.float().square().mean(1, keepdim=True) * DISTORTION[_MEASURED_BITS]
    rounded = rtn(weight, Scheme(_MEASURED_BITS, scheme.group_size, scheme.symmetric)).dequantize()
    return sum_groups((rounded - weight).square_(), scheme.group_size) / scheme.group_size


def choose_schemes(
    model: PreTrainedModel,
    stand_in: PreTrainedModel,
    budget: BitBudget,
    batches: list[Inputs],
    method: Method,
    device: torch.device,
) -> dict[str, Scheme]:
    """Returns the scheme of each layer of the budget, chosen for the least estimated KL."""
    schemes = budget.schemes
    layers = {name: model.get_submodule(name) for name in schemes}
    groups = _width_groups(stand_in, budget, batches[0], device)
    curvatures = {name: _Curvature(scheme.group_size, method.compensates_errors) for name, scheme in schemes.items()}
    _measure_curvatures(stand_in, curvatures, batches, device)
    losses = {
        name: curvature.estimate_loss(_rounding_error(weight_matrix(layers[name]).to(device), schemes[name]).cpu())
        for name, curvature in curvatures.items()
        if curvature.is_measured
    }
    mean_loss = sum(losses.values()) / max(len(losses), 1)  # stands for a layer that the data does not reach

    choices = {name: _choices(layers[name], scheme) for name, scheme in schemes.items()}

    def options(group: list[str]) -> list[Option]:
        loss = sum(losses.get(name, mean_loss) for name in group)
        if method.compensates_errors:
            # That estimate is rough, so take its geometric mean with a loss that is the same for every weight.
            weights = sum(math.prod(matrix_shape(layers[name])) for name in group)
            loss = math.sqrt(max(loss, 0) * weights)
        found = []
        for together in zip(*(choices[name] for name in group), strict=False):
            size = sum(_stored_bits(layers[name], each, method) for name, each in zip(group, together, strict=True))
            found.append(Option(size, loss / signal_to_noise(together[0])))
        return found

    chosen = allocate([options(group) for group in groups], budget.bits)
    return {name: choices[name][index] for group, index in zip(groups, chosen, strict=True) for name in group}
