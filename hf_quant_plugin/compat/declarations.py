"""Reads what a model's class declares about its tensors: which may be absent, and which must stay in fp32."""

import re

import torch
from transformers import PreTrainedModel

from .loader import HAS_CONVERSIONS, is_custom_code


def may_be_absent(model: PreTrainedModel, name: str) -> bool:
    """Whether the model says that a checkpoint need not hold the tensor called `name`."""
    patterns = (*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ()))
    return any(re.search(pattern, name) for pattern in patterns)


def fp32_patterns(model: PreTrainedModel, dtype: torch.dtype | None = None) -> set[str]:
    """The modules that the model keeps in fp32 when it is loaded in `dtype`. With None, those for any dtype."""
    always = set(model._keep_in_fp32_modules_strict or ())
    if dtype in (None, torch.float16):
        return always | set(model._keep_in_fp32_modules or ())
    return always


def keeps_fp32(model: PreTrainedModel, name: str, dtype: torch.dtype) -> bool:
    """Whether the tensor called `name` stays in fp32 when the model is loaded in `dtype`.

    Version 5 looks for a pattern anywhere in a name. Code written for version 4 expects whole parts of the name to
    match, and fails if `time_decay` also catches `time_decay_w1`.
    """
    form = "{}" if HAS_CONVERSIONS and not is_custom_code(model) else r"(^|\.){}($|\.)"
    return any(re.search(form.format(pattern.replace("*", ".*")), name) for pattern in fp32_patterns(model, dtype))
