"""The names under which a model's code takes its key-value cache."""

import inspect

from torch import nn


def takes_old_cache(module: nn.Module) -> bool:
    """Whether `forward` calls its cache `past_key_values`. Later releases call it `cache`."""
    return "past_key_values" in inspect.signature(module.forward).parameters
