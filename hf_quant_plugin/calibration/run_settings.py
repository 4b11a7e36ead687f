"""Describes all that shapes a calibration's result, so that a work folder serves only the run that filled it."""

import hashlib
import json
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from ..config import QuantConfig
from ..data.samples import Inputs
from .work_dir import digest

# Entries of a model's config that do not change what the model computes.
_IGNORED_IN_CONFIG = ("_name_or_path", "transformers_version", "quantization_config")


def describe_run(
    model: PreTrainedModel, config: QuantConfig, samples: list[Inputs] | None, device: torch.device
) -> dict[str, object]:
    """Returns the settings of a run on a loaded, dense model. An error shows the keys to the user."""
    options = {name: value for name, value in config.to_dict().items() if name != "format_version"}
    return {
        **options,
        "codebook": config.codebook,
        "scale_only": config.scale_only,
        "awq_results": config.awq_results,
        "calibration": digest_samples(samples),
        "model": digest(model.state_dict().items()),
        "model config": _digest_config(model),
        "model code": _digest_classes(model),
        "attn_implementation": getattr(model.config, "_attn_implementation", None),
        "device": device.type,
        **code_versions(),
    }


@cache
def code_versions() -> dict[str, str]:
    """Identifies the code that calibrates. This package's version number can stay the same while its source changes."""
    return {
        "version of hf_quant_plugin": _digest_files(sorted(Path(__file__).parents[1].rglob("*.py"))),
        "version of torch": str(torch.__version__),
        "version of transformers": transformers.__version__,
    }


def digest_samples(samples: list[Inputs] | None) -> str:
    """Hashes each argument of each sample, with its name. None stands for samples that the model is to write."""
    if samples is None:
        return "self"
    return digest(
        (f"{number} {name}", torch.as_tensor(value))
        for number, sample in enumerate(samples)
        for name, value in sorted(sample.items())
        if isinstance(value, torch.Tensor | int | float)
    )


def _digest_config(model: PreTrainedModel) -> str:
    def drop_ignored(entries: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in entries.items() if key not in _IGNORED_IN_CONFIG}

    entries = json.loads(model.config.to_json_string(use_diff=False), object_hook=drop_ignored)
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()


def _digest_classes(model: nn.Module) -> str:
    """Hashes the files that define the model's modules. Remote code has no version number."""
    names = sorted({type(module).__module__ for module in model.modules()})
    files = (getattr(sys.modules.get(name), "__file__", None) for name in names)
    return _digest_files(Path(file) for file in files if file and Path(file).is_file())


def _digest_files(paths: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in paths:
        total.update(path.read_bytes())
    return total.hexdigest()
