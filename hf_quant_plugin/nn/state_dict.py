"""Converts between a packed layer's parameters and a state dict, which has the checkpoint's layout."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels import ops
from ..kernels.resident import to_stream
from ..tensor.codebooks import require_codebook
from ..tensor.scheme import UNIFORM
from ..tensor.weight import TENSOR_NAMES, QuantWeight
from .packed_module import ANCHOR, PackedModule
from .shards import gather_shards, is_sharded, sharded_like


def descriptor(layer: PackedModule) -> Tensor:
    """Returns what a checkpoint stores as `<layer>.weight`: the sizes that packed shapes leave open."""
    state = layer.quant
    require_codebook(state.codebook, [UNIFORM], "Checkpoint format 1")
    if state.is_shard:
        raise ValueError("A tensor-parallel quantized model cannot be saved. Load it without tp_size to save it.")
    sizes = [state.out_features, state.in_features, state.bits, state.group_size]
    return torch.tensor(sizes, dtype=torch.int32, device="cpu")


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
    resident = ops.to_resident(weight.to("cpu")) if layer.resident().is_tiled else to_stream(weight)
    return {name: sharded_like(tensor, layer._parameters[name]) for name, tensor in resident.tensors().items()}


def _check_descriptor(layer: PackedModule, found: Tensor, prefix: str) -> None:
    expected = descriptor(layer).tolist()
    if found.shape != (4,) or found.tolist() != expected:
        described = found.tolist() if found.shape == (4,) else f"a tensor of shape {list(found.shape)}"
        raise ValueError(
            f"{prefix}weight is {described}; this layer's [out, in, bits, group_size] is {expected}. "
            "Load the checkpoint with from_pretrained."
        )
