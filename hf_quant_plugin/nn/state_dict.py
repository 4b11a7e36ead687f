"""Converts between a packed layer's parameters and a state dict, which has the checkpoint's layout."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..kernels import ops
from ..kernels.aten.layouts import with_layout
from ..kernels.resident import Layout, ResidentWeight, to_stream
from ..tensor.codebooks import require_codebook
from ..tensor.descriptor import MAX_BYTES, Descriptor
from ..tensor.scheme import UNIFORM
from ..tensor.weight import TENSOR_NAMES, QuantWeight
from .packed_module import ANCHOR, PackedModule
from .shards import gather_shards, is_sharded, sharded_like


def describe(weight: QuantWeight | ResidentWeight, names: Iterable[str], version: int) -> Tensor:
    """Returns the descriptor of a weight with the tensors called `names`, as that version of the format stores it."""
    sizes = (weight.out_features, weight.in_features, weight.bits, weight.group_size)
    if version == 1:
        require_codebook(weight.codebook, [UNIFORM], "Checkpoint format 1")
        return torch.tensor(sizes, dtype=torch.int32, device="cpu")
    text = Descriptor(*sizes, weight.codebook, tuple(sorted(names))).to_json()
    return torch.tensor(list(text), dtype=torch.uint8, device="cpu")


def describe_layer(layer: PackedModule, version: int) -> Tensor:
    if layer.quant.is_shard:
        raise ValueError("A tensor-parallel quantized model cannot be saved. Load it without tp_size to save it.")
    return describe(layer.resident(), [name for name in TENSOR_NAMES if layer._parameters[name] is not None], version)


def save(layer: PackedModule, state_dict: dict[str, Tensor], prefix: str) -> None:
    """Replaces the layer's parameters in `state_dict`, which nn.Module has put there as they are."""
    state_dict.pop(prefix + ANCHOR, None)
    if not layer.quant.loading:
        for name, tensor in layer.stored().tensors().items():
            state_dict[prefix + name] = sharded_like(tensor.detach(), layer._parameters[name])


def load(
    layer: PackedModule, state_dict: dict[str, Tensor], prefix: str, copy_in: Callable[[], None], errors: list[str]
) -> None:
    """Loads the layer's tensors, or adds to `errors` and leaves it as it was. `copy_in` is nn.Module's own load."""
    if (anchor := layer._parameters.get(ANCHOR)) is not None:
        state_dict[prefix + ANCHOR] = anchor
    incoming = {name: gather_shards(state_dict[prefix + name]) for name in TENSOR_NAMES if prefix + name in state_dict}
    if not incoming and prefix + "weight" not in state_dict:
        copy_in()
        return
    current, held = layer.stored(), layer.resident()
    try:
        current.check_replacement(incoming, prefix)
        if prefix + "weight" in state_dict:
            _check_descriptor(layer, state_dict.pop(prefix + "weight"), prefix)
    except ValueError as error:
        errors.append(str(error))
        return
    if is_sharded(held.qweight):
        shards = _shards_in_held_layout(layer, current.with_tensors(incoming))
        state_dict.update({prefix + name: shard for name, shard in shards.items()})
        copy_in()
        return
    # Loading copies into new tensors of the incoming dtypes, which leaves the old ones whole.
    layer.swap_data({name: torch.empty_like(tensor, device=held.qweight.device) for name, tensor in incoming.items()})
    copy_in()
    layer.store(layer.stored())


def _shards_in_held_layout(layer: PackedModule, weight: QuantWeight) -> dict[str, Tensor]:
    """FSDP2 holds on to the layer's parameters, so their layout has to stay."""
    layout = layer.resident().layout
    resident = ops.to_resident(weight.to("cpu")) if layout is Layout.TILES else with_layout(to_stream(weight), layout)
    return {name: sharded_like(tensor, layer._parameters[name]) for name, tensor in resident.tensors().items()}


def _check_descriptor(layer: PackedModule, found: Tensor, prefix: str) -> None:
    version = 2 if found.dtype == torch.uint8 or layer.quant.codebook != UNIFORM else 1
    expected = describe_layer(layer, version)
    if found.shape != expected.shape or found.tolist() != expected.tolist():
        raise ValueError(
            f"{prefix}weight is {_as_text(found)}; this layer's descriptor is {_as_text(expected)}. "
            "Load the checkpoint with from_pretrained."
        )


def _as_text(descriptor: Tensor) -> str:
    if descriptor.dtype == torch.uint8 and descriptor.dim() == 1:
        return bytes(descriptor[:MAX_BYTES].tolist()).decode(errors="replace")
    return str(descriptor.tolist()) if descriptor.shape == (4,) else f"a tensor of shape {list(descriptor.shape)}"
