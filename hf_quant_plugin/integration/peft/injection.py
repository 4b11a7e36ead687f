"""Wrappers for adding an adapter to a model."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import nn

from ...compat import patches
from ...log import warn_once
from ...nn.experts import stack_views
from .base_record import compare_with_base
from .experts import showing_as_parameters
from .layers import packed_layers
from .merging import reporting_writes

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from peft.tuners.tuners_utils import BaseTuner


def inject_adapter(
    original: Callable[..., None],
    tuner: "BaseTuner",
    model: nn.Module,
    adapter_name: str,
    *args: object,
    **kwargs: object,
) -> None:
    """Checks an adapter against its base, and reports any change that its initialisation makes to packed weights."""
    config = tuner.peft_config[adapter_name]
    _prepare_base(config, model)
    paths = {module: name for name, module in model.named_modules()}
    stacks = {
        f".{paths[holder].replace('.base_layer', '')}.{leaf}": (holder, leaf) for holder, leaf, _ in stack_views(model)
    }
    asked = _targets_among(config, list(stacks))
    if asked:
        patches.require("peft_experts")
    targeted = [stack for name, stack in stacks.items() if any(name.endswith(f".{target}") for target in asked)]
    with (
        reporting_writes(model, "initialising this adapter", "Use an initialisation that leaves the base alone."),
        showing_as_parameters(targeted),
    ):
        original(tuner, model, adapter_name, *args, **kwargs)
    if stacks and not asked:
        leaves = sorted({name.split(".", name.count(".") - 1)[-1] for name in stacks})
        warn_once(
            f"this adapter leaves the model's packed experts alone. To train them, set target_parameters={leaves}."
        )
    # PEFT adds these for names such as up_proj. They got no adapter, so they must not be saved.
    if added := set(_targets_among(config, list(stacks))) - set(asked):
        config.target_parameters = sorted(set(config.target_parameters) - added)


def add_adapter(
    original: Callable[..., None],
    model: "PeftModel",
    adapter_name: str,
    peft_config: "PeftConfig",
    *args: object,
    **kwargs: object,
) -> None:
    """Checks a learned prompt against its base. Nothing is injected for one, so `inject_adapter` does not run."""
    if peft_config.is_prompt_learning:
        _prepare_base(peft_config, model.base_model)
    return original(model, adapter_name, peft_config, *args, **kwargs)


def _prepare_base(config: "PeftConfig", model: nn.Module) -> None:
    layers = packed_layers(model).values()
    if any(layer.quant.is_shard for layer in layers):
        raise ValueError("Adapters cannot be added to a tensor-parallel quantized model. Use DDP or FSDP2.")
    for layer in layers:
        layer.quant.has_adapter = True
    compare_with_base(config, model)


def _targets_among(config: "PeftConfig", names: list[str]) -> list[str]:
    """The adapter's `target_parameters` that match one of `names`."""
    targets = getattr(config, "target_parameters", None) or ()
    return [target for target in targets if any(name.endswith(f".{target}") for name in names)]
