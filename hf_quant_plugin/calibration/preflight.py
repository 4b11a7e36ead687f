"""The checks of a calibration that need no weights. They run on a model on the meta device, and leave it as it was."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..compat.attention import fixed_gpu_attention
from ..config import QuantConfig
from ..data.general_text import general_samples
from ..data.samples import Inputs, read_samples
from ..methods import METHODS
from ..structure.roles import context_length
from ..structure.stacks import StackLayout
from ..tensor.scheme import Scheme
from . import experts
from .drivers import Driver, make_driver
from .layers import LayerPlan, Names
from .sensitivity import BitBudget, plan_budget


@dataclass(frozen=True)
class Preflight:
    """A calibration that has passed its checks."""

    plan: LayerPlan
    driver: Driver | None  # None if the method needs no data, and only `target_bits` does
    budget: BitBudget | None  # None without `target_bits`
    samples: list[Inputs] | None  # None if the model is to write them
    sample_length: int


def check_calibration(
    model: PreTrainedModel,
    config: QuantConfig,
    schemes: Mapping[Names, Scheme],
    stacks: Mapping[str, StackLayout],
    tokenizer: Callable[[], PreTrainedTokenizerBase],
    processor: Callable[[], object] | None = None,
) -> Preflight:
    """Raises if the options, the saved AWQ results or the data do not fit the model.

    Args:
        config: Its defaults must be resolved.
        schemes: The scheme of each weight to pack, under all the names of its layer, or the name of its stack.
        stacks: The model's stacks of experts.
        tokenizer: Loads the tokenizer. It is only called if there is text to tokenize.
        processor: The same, for images or sound.
    """
    if kernel := fixed_gpu_attention(model):
        raise ValueError(
            f"Calibration runs in fp32, which {kernel} cannot, and this model's code cannot switch from it. "
            'Quantize with attn_implementation="eager". The saved result can be loaded with any.'
        )
    plan = LayerPlan.of(schemes, stacks)
    driver = make_driver(model, config, plan)
    budget = None
    if config.target_bits is not None:
        with experts.splitting(model, plan.stacks):
            budget = plan_budget(model, config, plan, config.target_bits)

    tokenizer = cache(tokenizer)
    length = min(config.calibration_length, context_length(model.config))
    data = driver.default_data() if driver and config.calibration is None else config.calibration
    if data is None or (isinstance(data, str) and data == "self"):
        _check_can_write_samples(model)
        samples = None
    else:
        samples = read_samples(data, model, tokenizer, config.calibration_samples, length, config.seed, processor)

    count = len(samples) if samples else config.calibration_samples
    if driver and count < driver.min_samples:
        raise ValueError(
            f"method={config.method!r} needs at least {driver.min_samples} samples, and there is only {count}. "
            "Pass more data, or lower calibration_length."
        )
    if samples and METHODS[config.method].compensates_errors:
        samples += general_samples(samples, model, tokenizer, length)
    return Preflight(plan, driver, budget, samples, length)


def _check_can_write_samples(model: PreTrainedModel) -> None:
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError("Only a causal language model can write its own calibration data. Pass calibration.")
