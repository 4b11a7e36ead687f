"""Counts the tensors of a checkpoint's packed layers, so that a lost or retyped one is noticed.

A layer runs without its `input_order` or `input_scale`, or with its zero points cast to floats, and gives wrong
numbers. Where `quantization_config` does not say which layers have these, config.json holds the counts beside it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TypeGuard

from torch import Tensor
from transformers import PretrainedConfig

from ..config import IMPORTED, QuantConfig
from ..log import warn_once
from ..methods import method_traits

# It is not in `quantization_config`, where the first release would refuse it.
KEY = "hf_quant_plugin_tensors"
_VERSION = 1
_COUNTED = ("scale", "zero_point", "input_scale", "input_order")


def _packed_layers(tensors: Mapping[str, Tensor]) -> list[str]:
    return [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]


def _dtypes(tensors: Mapping[str, Tensor], leaf: str) -> dict[str, str]:
    """The dtype of the tensor called `leaf` in each packed layer that has one, by the tensor's full name."""
    names = (f"{layer}.{leaf}" for layer in _packed_layers(tensors))
    return {name: str(tensors[name].dtype).removeprefix("torch.") for name in names if name in tensors}


def record(model_config: PretrainedConfig, config: QuantConfig, tensors: Mapping[str, Tensor]) -> None:
    """Puts the counts of the `tensors` to be saved in the model's config, unless `config` already implies them."""
    counts = {leaf: dict(Counter(_dtypes(tensors, leaf).values())) for leaf in _COUNTED}
    has_optional_scales = counts["input_scale"] and not method_traits(config.method).has_input_scale
    take(model_config)
    if config.method == IMPORTED or has_optional_scales or counts["input_order"]:
        vars(model_config)[KEY] = {"version": _VERSION, **counts}


def take(model_config: PretrainedConfig) -> object:
    """Removes the counts from a model's config, and returns them. Gives None if it has none."""
    return vars(model_config).pop(KEY, None)


def check(recorded: object, tensors: Mapping[str, Tensor]) -> None:
    """Raises if a checkpoint's `tensors` are not those that were counted when it was saved."""
    if not _is_readable(recorded):
        raise ValueError(f"{KEY} in config.json is damaged, or from a later release. Upgrade hf_quant_plugin.")
    for leaf in _COUNTED:
        found, saved = _dtypes(tensors, leaf), Counter(recorded[leaf])
        counts = Counter(found.values())
        if counts == saved:
            continue
        if len(found) < saved.total():
            suspects = [name for layer in _packed_layers(tensors) if (name := f"{layer}.{leaf}") not in found]
            fault = f"{_one_of(suspects, f'A {leaf}')} is missing from the checkpoint"
        else:
            suspects = [name for name, dtype in found.items() if counts[dtype] > saved[dtype]]
            fault = f"{_one_of(suspects, f'A {leaf}')} has the wrong dtype, or does not belong in the checkpoint"
        raise ValueError(
            f"{fault}: {KEY} in config.json counts {dict(saved)} tensors called {leaf}, and the files hold "
            f"{dict(counts)}. Copy or download it again. If the files were changed on purpose, remove that key."
        )


def _is_readable(recorded: object) -> TypeGuard[dict[str, dict[str, int]]]:
    if not isinstance(recorded, dict) or recorded.get("version") != _VERSION:
        return False
    tables = (recorded.get(leaf) for leaf in _COUNTED)
    return all(isinstance(table, dict) and all(type(count) is int for count in table.values()) for table in tables)


def _one_of(names: list[str], unnamed: str) -> str:
    if len(names) == 1:
        return names[0]
    return f"One of {', '.join(names)}" if 1 < len(names) <= 4 else unnamed


def warn_of_gaps(tensors: Mapping[str, Tensor]) -> None:
    """For a checkpoint with no counts. A layer may rightly differ from those like it, so this cannot be an error."""
    alike = defaultdict(list)
    for layer in _packed_layers(tensors):
        alike[re.sub(r"\d+", "*", layer)].append(layer)
    for layers in alike.values():
        for leaf in ("input_order", "input_scale"):
            without = [layer for layer in layers if f"{layer}.{leaf}" not in tensors]
            if 0 < len(without) < len(layers):
                warn_once(
                    f"{without[0]} has no {leaf}, though the same layer in other blocks has one. If it was lost from "
                    "the checkpoint, the model's results are wrong: copy or download it again."
                )
                return
