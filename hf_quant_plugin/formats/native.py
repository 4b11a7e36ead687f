"""The plugin's own checkpoint, which docs/format.md specifies."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from ..structure.stacks import StackLayout
from ..tensor.codebooks import CODEBOOKS
from ..tensor.descriptor import Descriptor, is_descriptor, not_a_descriptor, parse_descriptor
from ..tensor.scheme import UNIFORM, Scheme
from ..tensor.validation import check_shapes
from ..tensor.weight import INPUT_TENSORS, TENSOR_NAMES, QuantWeight, blank_weight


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
            has_values = is_descriptor(_dtype_name(dtype), shape)
            index[name] = entry[...].clone() if has_values else torch.empty(shape, dtype=dtype, device="meta")
    return index


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
    """Returns a blank for the packed weight that the checkpoint holds for `layer`.

    Its sizes must agree with each other, and with the model's `[out, in]`.
    In format 1 they must be one of the config's `schemes` too, which say what the descriptor does not.
    """
    prefix = f"{layer}."
    descriptor = _read_descriptor(prefix + "weight", index.get(prefix + "weight"))
    if (descriptor.out_features, descriptor.in_features) != shape:
        raise ValueError(
            f"{prefix}qweight holds a [{descriptor.out_features}, {descriptor.in_features}] matrix; "
            f"the model needs {list(shape)}. Are the sizes in config.json right?"
        )
    tensors = {name: tensor for name in TENSOR_NAMES if (tensor := index.get(prefix + name)) is not None}
    if descriptor.tensors is None:
        scheme = _scheme_from_config(descriptor, schemes, "zero_point" in tensors, prefix)
    else:
        scheme = _scheme_from_descriptor(descriptor, tensors, prefix)
    blank = blank_weight(*shape, scheme, has_input_scale="input_scale" in tensors)
    if scheme.codebook != UNIFORM:  # the file says how many super-groups a row has
        blank = blank.with_tensors({name: tensors[name].to("meta") for name in blank.row_tensors() if name in tensors})
        check_shapes(blank, prefix)
    if experts is None:
        return blank.shaped_like(tensors, prefix)
    by_expert = {
        name: blank.qweight.new_empty((experts, descriptor.in_features), dtype=dtype)
        for name, dtype in {**dict.fromkeys(INPUT_TENSORS, torch.float32), "input_order": torch.int32}.items()
        if name in tensors
    }
    blank = blank.with_tensors(by_expert)
    blank.check_replacement(tensors, prefix)
    return blank.with_tensors({name: tensor.to(tensors[name].dtype) for name, tensor in blank.tensors().items()})


def _read_descriptor(name: str, tensor: Tensor | None) -> Descriptor:
    if tensor is None or tensor.is_meta or not is_descriptor(_dtype_name(tensor.dtype), tensor.shape):
        raise not_a_descriptor(name)
    return parse_descriptor(name, _dtype_name(tensor.dtype), tensor.tolist())


def _scheme_from_config(found: Descriptor, schemes: Collection[Scheme], has_zero_point: bool, prefix: str) -> Scheme:
    allowed = {scheme.fitted(found.in_features) for scheme in schemes}
    fitting = [scheme for scheme in allowed if (scheme.bits, scheme.group_size) == (found.bits, found.group_size)]
    if not fitting:
        raise ValueError(
            f"{prefix}qweight is stored with bits={found.bits} and group_size={found.group_size}, which "
            "quantization_config does not list. Are bits and group_size in config.json right?"
        )
    return next((scheme for scheme in fitting if scheme.symmetric != has_zero_point), fitting[0])


def _scheme_from_descriptor(found: Descriptor, tensors: Collection[str], prefix: str) -> Scheme:
    if found.codebook not in CODEBOOKS:
        raise ValueError(f"{prefix}weight has the codebook {found.codebook!r:.80}. Upgrade hf_quant_plugin to read it.")
    listed = found.tensors or ()
    if name := min({*listed} ^ {*tensors}, default=None):
        fault = "is missing from the checkpoint" if name in listed else "is in the checkpoint, but is not listed"
        raise ValueError(f"{prefix}{name} {fault}. Is the file whole?")
    return Scheme(found.bits, found.group_size, "zero_point" not in tensors, found.codebook)
