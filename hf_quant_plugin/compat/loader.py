"""Steers transformers' loader of tensors, in the same way on versions 4 and 5."""

import importlib.util
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from . import patches

# transformers 5 loads through "conversions": renamings, and ops that split or merge tensors.
HAS_CONVERSIONS = importlib.util.find_spec("transformers.core_model_loading") is not None


def is_custom_code(model: nn.Module) -> bool:
    """Whether the model's class comes from outside transformers, and so may be written for an older loader."""
    return not type(model).__module__.startswith("transformers.")


def keep_stored_dtypes(model: PreTrainedModel) -> None:
    """Stops version 4 from casting every float that it loads, scales included, to the model's dtype."""
    patches.require("stored_dtypes")
    model.config._pre_quantization_dtype = None


def finish_on_version_4(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Undoes `keep_stored_dtypes`, and refuses a model that version 4 has offloaded to disk."""
    if HAS_CONVERSIONS:
        return
    model.config._pre_quantization_dtype = dtype
    # Version 4 reads such layers straight from the checkpoint, unquantized or with their scales cast.
    if "disk" in getattr(model, "hf_device_map", {}).values():
        raise ValueError("Offloading a quantized model to disk needs transformers 5. Upgrade, or change device_map.")


def ignore_unexpected(model: PreTrainedModel, names: Iterable[str]) -> None:
    """Keeps `names` out of the load report, with or without the base model's prefix."""
    if not patches.check("load_report"):
        return
    bare_names = (name.removeprefix(f"{model.base_model_prefix}.") for name in names)
    patterns = {r"(^|\.)" + re.sub(r"\d+", r"\\d+", re.escape(name)) + "$" for name in bare_names}
    existing = model._keys_to_ignore_on_load_unexpected
    patterns.update(existing or ())
    model._keys_to_ignore_on_load_unexpected = patterns if isinstance(existing, set) else sorted(patterns)


class _FailedResult(dict[str, Tensor]):
    """An op's result that raises the op's error when it is read.

    The loader catches an op's exception, loads everything else, and then raises a general one. It reads the result
    outside that guard, so this gives the user the real error at once.
    """

    def __init__(self, error: Exception) -> None:
        self.error = error

    def items(self) -> NoReturn:
        raise self.error


@dataclass(frozen=True)
class QuantizeOp:
    """The op that version 5 calls for each weight that is to be quantized."""

    quantize: Callable[[str, Tensor], dict[str, Tensor]]  # a weight's name and values -> the tensors to store
    all_names: Callable[[str], Iterable[str]]  # a weight's name -> every name that the model has for it

    def convert(
        self, tensors: dict[str, Tensor | list[Tensor]], missing_keys: set[str] | None = None, **_: object
    ) -> dict[str, Tensor]:
        result: dict[str, Tensor] = {}
        try:
            for name, value in tensors.items():
                result.update(self.quantize(name, value[0] if isinstance(value, list) else value))
                if missing_keys is not None:
                    missing_keys.difference_update(self.all_names(name))
        except ValueError as error:
            return _FailedResult(error)
        return result
