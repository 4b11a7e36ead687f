"""The plugin's own checkpoint, which docs/format.md specifies."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from ..structure.stacks import StackLayout
from ..tensor.weight import TENSOR_NAMES, QuantWeight, Scheme, blank_weight


def read_index(files: Sequence[str]) -> dict[str, Tensor]:
    """Every tensor in the files, on the meta device. Only descriptors are read."""
    index: dict[str, Tensor] = {}
    for file in files:
        if not Path(file).is_file():
            raise FileNotFoundError(f"{file} is part of the checkpoint, but is missing. Copy or download it again.")
        try:
            if str(file).endswith(".safetensors"):
                index.update(_read_header(file))
            elif str(file).endswith(".bin"):
                index.update(load_state_dict(file, map_location="meta", weights_only=True))
        except (SafetensorError, RuntimeError, EOFError) as error:
            raise ValueError(f"{file} is truncated or damaged ({error}). Copy or download it again.") from error
    return index


def _read_header(file: str) -> dict[str, Tensor]:
    index = {}
    with torch.device("cpu"), safe_open(file, framework="pt") as opened:
        for name in opened.keys():  # noqa: SIM118 (it is not a mapping)
            entry = opened.get_slice(name)
            shape, dtype = entry.get_shape(), str_to_torch_dtype.get(entry.get_dtype(), torch.bits8)
            is_descriptor = shape == [4] and dtype == torch.int32
            index[name] = entry[...].clone() if is_descriptor else torch.empty(shape, dtype=dtype, device="meta")
    return index


def declared_quantization(files: Sequence[str]) -> str | None:
    """The method named by the config.json beside the files, if it says that they are quantized."""
    path = Path(files[0]).parent / "config.json" if files else None
    settings = json.loads(path.read_bytes()).get("quantization_config") if path and path.is_file() else None
    return str(settings.get("quant_method", "an unnamed method")) if settings else None


def stored_layout(layer: str, index: Mapping[str, Tensor | None], stack: Tensor) -> StackLayout:
    """How the checkpoint's `layer` holds the model's `stack` of experts."""
    found = index.get(f"{layer}.layout")
    if found is None or found.shape != (4,) or found.dtype != torch.int32:
        raise ValueError(f"{layer}.layout is missing or is not the int32 [4] that describes packed experts.")
    layout = StackLayout.of(stack, bool(found[3]))
    if found.tolist() != list(layout):
        raise ValueError(
            f"{layer} holds {found[:3].tolist()} experts, rows and inputs; the model needs {list(layout[:3])}. "
            "Are the sizes in config.json right?"
        )
    return layout


def stored_weight(
    layer: str,
    index: Mapping[str, Tensor | None],
    shape: tuple[int, int],
    schemes: Collection[Scheme],
    experts: int | None = None,
) -> QuantWeight:
    """A blank for the packed weight that the checkpoint holds for `layer`, once all of its sizes agree:
    with each other, with the model's `[out, in]`, and with one of the config's `schemes`."""
    prefix = f"{layer}."
    descriptor = index.get(prefix + "weight")
    if descriptor is None or descriptor.shape != (4,) or descriptor.dtype != torch.int32:
        raise ValueError(f"{prefix}weight is missing or is not the int32 [4] that describes a packed layer.")
    out_features, in_features, bits, group_size = descriptor.tolist()
    if (out_features, in_features) != shape:
        raise ValueError(
            f"{prefix}qweight holds a [{out_features}, {in_features}] matrix; the model needs {list(shape)}. "
            "Are the sizes in config.json right?"
        )
    allowed = {scheme.fitted(in_features) for scheme in schemes}
    fitting = [scheme for scheme in allowed if (scheme.bits, scheme.group_size) == (bits, group_size)]
    if not fitting:
        raise ValueError(
            f"{prefix}qweight is stored with bits={bits} and group_size={group_size}, which quantization_config "
            "does not list. Are bits and group_size in config.json right?"
        )
    tensors = {name: tensor for name in TENSOR_NAMES if (tensor := index.get(prefix + name)) is not None}
    scheme = next((scheme for scheme in fitting if scheme.symmetric != ("zero_point" in tensors)), fitting[0])
    blank = blank_weight(out_features, in_features, scheme, has_input_scale="input_scale" in tensors)
    if experts is None:
        return blank.shaped_like(tensors, prefix)
    by_expert: dict[str, Any] = {
        name: blank.qweight.new_empty((experts, in_features), dtype=dtype)
        for name, dtype in (("input_scale", torch.float32), ("input_order", torch.int32))
        if name in tensors
    }
    blank = replace(blank, **by_expert)
    blank.check_replacement(tensors, prefix)
    cast: dict[str, Any] = {name: tensor.to(tensors[name].dtype) for name, tensor in blank.tensors().items()}
    return replace(blank, **cast)
