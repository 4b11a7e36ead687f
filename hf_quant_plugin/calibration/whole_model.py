"""The work that needs the model in one piece: writing its own samples, and measuring its sensitivity."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache

import torch
from transformers import PreTrainedModel

from ..config import QuantConfig
from ..data.samples import Inputs, into_batches
from ..methods import METHODS
from ..tensor.scheme import Scheme
from . import ranks
from .preflight import Preflight
from .sensitivity import choose_schemes
from .stand_in import using_stand_in, write_samples
from .workspace import Workspace

# A few samples still make this many batches, so that tuning has some to hold out.
_FEWEST_BATCHES = 8
# The samples that the model writes when `target_bits` comes with no data.
_SAMPLES_FOR_SENSITIVITY = 8


def run_whole_model_passes(
    model: PreTrainedModel, config: QuantConfig, preflight: Preflight, workspace: Workspace
) -> tuple[list[Inputs], dict[str, Scheme]]:
    """Returns this rank's batches, and each layer's final scheme. The 8-bit stand-in is freed on return."""
    with ExitStack() as stack:
        stand_in = cache(lambda: stack.enter_context(using_stand_in(model, workspace)))
        return _run_passes(model, config, preflight, workspace, stand_in)


def _run_passes(
    model: PreTrainedModel,
    config: QuantConfig,
    preflight: Preflight,
    workspace: Workspace,
    stand_in: Callable[[], PreTrainedModel],
) -> tuple[list[Inputs], dict[str, Scheme]]:
    samples = preflight.samples
    if samples is None:
        count = _SAMPLES_FOR_SENSITIVITY if config.calibration is None else config.calibration_samples
        written = write_samples(stand_in(), count, preflight.sample_length, config.seed, workspace)
        samples = ranks.from_first_rank(written)
    batch_tokens = min(workspace.limits.batch_tokens, preflight.sample_length * max(1, len(samples) // _FEWEST_BATCHES))
    batches = into_batches(samples, model, batch_tokens)

    schemes = dict(preflight.plan.schemes)
    if (budget := preflight.budget) and budget.schemes:
        torch.manual_seed(config.seed)
        chosen = choose_schemes(model, stand_in(), budget, batches, METHODS[config.method], workspace.device)
        schemes |= ranks.from_first_rank(chosen)

    if preflight.driver:
        batches = ranks.share_batches(batches)
        preflight.driver.prepare(workspace, stand_in, batches)
    return batches, schemes
