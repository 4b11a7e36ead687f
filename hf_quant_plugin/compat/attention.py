"""Switches a model from an attention kernel for 16-bit floats on a GPU to one that runs anywhere."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

_SETTING = "_attn_implementation_internal"  # the public setter would also change every config inside this one


def _needs_a_gpu(config: PretrainedConfig) -> bool:
    """Kernels from the Hub have names such as `kernels-community/flash-attn`."""
    name = str(getattr(config, "_attn_implementation", None))
    return "flash" in name or "flex" in name


def _models_in(model: nn.Module) -> list[PreTrainedModel]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def fixed_gpu_attention(model: nn.Module) -> str | None:
    """Returns the name of such a kernel if the model cannot leave it, as old code picks a class for it when built."""
    if not any("Flash" in type(module).__name__ for module in model.modules()):
        return None
    models = (each for each in _models_in(model) if _needs_a_gpu(each.config))
    fixed = (each for each in models if not each._can_set_attn_implementation())
    return next((each.config._attn_implementation for each in fixed), None)


@contextmanager
def using_portable_attention(model: nn.Module) -> Iterator[None]:
    """Has the model run on torch's own attention for a while, if its code can switch."""
    portable = "sdpa" if all(each._supports_sdpa for each in _models_in(model)) else "eager"
    found = (vars(module).get("config") for module in model.modules())
    configs = {id(each): each for each in found if isinstance(each, PretrainedConfig) and _needs_a_gpu(each)}
    before = [] if fixed_gpu_attention(model) else [(each, getattr(each, _SETTING)) for each in configs.values()]
    for config, _ in before:
        setattr(config, _SETTING, portable)
    try:
        yield
    finally:
        for config, name in before:
            setattr(config, _SETTING, name)
