"""Measures what an error in each layer's outputs costs the whole model, as GuidedQuant and YAQA (2025) do."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from ..data.samples import Inputs
from ..methods.grid import reciprocal
from . import ranks
from .stand_in import backpropagate_samples
from .statistics import as_rows

# A token's gradient comes from one draw of labels and is noisy, so its square is taken to this power.
_TOKEN_POWER = 0.5
# Every output counts for at least this share of the mean.
_LIGHTEST_OUTPUT = 0.05
# No token counts for more than this many median ones.
_HEAVIEST_TOKEN = 20


@dataclass(frozen=True)
class Impact:
    """Two sums of the squared gradient at one layer's outputs. They are on the CPU."""

    by_output: Tensor  # [out]
    by_token: dict[int, Tensor]  # [tokens] for each batch

    def output_weights(self) -> Tensor:
        """Returns how much each output's squared error counts. One that the samples never moved still counts."""
        return self.by_output * reciprocal(self.by_output.mean()) + _LIGHTEST_OUTPUT


def token_weights(impacts: Sequence[Impact], batch: int, tokens: int) -> Tensor | None:
    """Returns how much each token counts for layers that share an input, or None if other tokens were measured."""
    found = [impact.by_token[batch] for impact in impacts if len(impact.by_token.get(batch, ())) == tokens]
    if not found:
        return None
    total = torch.stack(found).sum(0).pow(_TOKEN_POWER)
    return total / total.mean() if total.any() else None


def measure_impacts(
    stand_in: nn.Module, names: Collection[str], batches: list[Inputs], device: torch.device
) -> dict[str, Impact]:
    """Takes one backward pass over each batch. Returns the impact of each of the named layers that it reaches."""
    by_output: dict[str, Tensor] = {}
    by_token: dict[str, dict[int, Tensor]] = defaultdict(dict)
    # On a GPU the backward pass runs in another thread, which does not know how the batches were split.
    counted = [ranks.counts_batch(batch) for batch in range(len(batches))]

    def add(name: str, batch: int, grad: Tensor) -> None:
        squares = as_rows(grad).square_().nan_to_num_(0.0, 0.0, 0.0)
        sizes = squares.sum(1)
        limited = sizes.clamp(max=_HEAVIEST_TOKEN * sizes.median()) if sizes.median() > 0 else sizes
        by_token[name][batch] = limited.cpu()
        by_output[name] = by_output.get(name, 0) + (limited * reciprocal(sizes)) @ squares * counted[batch]

    def watch(name: str, batch: int, layer: nn.Module, args: object, output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # the backward pass will run this block again
            return output
        if not output.requires_grad:
            output = output.detach().requires_grad_().clone()
        if output.numel():
            output.register_hook(partial(add, name, batch))
        return output

    for batch, inputs in enumerate(tqdm(batches, desc="Measuring what errors cost")):
        with ExitStack() as hooks:
            for name in names:
                hooks.enter_context(stand_in.get_submodule(name).register_forward_hook(partial(watch, name, batch)))
            backpropagate_samples(stand_in, inputs, device)
    totals = {name: ranks.total(by_output[name].cpu() if name in by_output else torch.zeros(())) for name in names}
    return {name: Impact(total, by_token[name]) for name, total in totals.items() if total.dim()}
