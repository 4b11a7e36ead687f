"""Tensor parallelism and FSDP2, asked for in `from_pretrained`.

Every rank loads and packs the whole model on the CPU, so its weights are exactly those of a single process.
transformers then shards what is dense and adds the collectives, and packed layers are cut here.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..compat import patches
from ..compat.call import Request, require_call
from ..kernels.resident import to_stream
from ..nn.layer import QuantLayer
from ..nn.state import Margins
from ..tensor.codebooks.trellis import HISTORY
from ..tensor.rotation import BLOCK
from ..tensor.scheme import TRELLIS
from ..tensor.weight import QuantWeight
from . import distributed
from .placement import DeviceMap

# transformers' names for how a layer is split. Those in `_SELF_CONTAINED` take and give whole activations.
_BY_OUTPUTS = ("colwise", "colwise_gather_output", "colwise_rep")
_BY_INPUTS = ("rowwise", "rowwise_split_input", "rowwise_rep")
_SELF_CONTAINED = (*_BY_OUTPUTS[1:], *_BY_INPUTS[1:], "embedding_rowwise", "embedding_colwise")
_UNSPLIT = (None, "replicate", "mla_kv_a_proj")


def prepare(model: PreTrainedModel, request: Request) -> None:
    """Checks the parallelism that was asked for, if any, and puts it off. Call it before any weight is loaded."""
    has_settings = getattr(model.config, "distributed_config", None) is not None
    if not request.is_distributed:
        if has_settings:
            require_call()  # without it, there is no telling whether transformers will shard the model
        return
    patches.require("defer_sharding")
    if not distributed.CAN_DEFER or not has_settings:
        raise ValueError(
            "Sharded loading of a quantized model needs transformers 5, and distributed_config=DistributedConfig(...)."
        )
    asked = distributed.requested_sizes(model)
    if asked.keys() != {"tp_size"} and not asked.keys() <= {"fsdp_size", "dp_replicate_size"}:
        options = ", ".join(f"{name}={size}" for name, size in asked.items())
        raise ValueError(f"A quantized model cannot be loaded with {options}. Use tp_size alone, or fsdp_size alone.")
    patches.require("local_shards" if "tp_size" in asked else "gather_for_save")
    distributed.defer_sharding(model)


def distribute(model: PreTrainedModel, device_map: DeviceMap) -> None:
    """Shards a packed model for tensor parallelism or FSDP2, and moves it to this rank's device."""
    device = torch.device(device_map[""] if isinstance(device_map, Mapping) else device_map)
    shard_dense = partial(_shard_while_untied, model, distributed.take_deferred_sharding(model))
    layers = {name: module for name, module in model.named_modules() if isinstance(module, QuantLayer)}
    if ranks := distributed.requested_sizes(model).get("tp_size"):
        _split_layers(model, layers, shard_dense, torch.distributed.get_rank(), ranks)
    else:
        if device.type != "cpu":  # FSDP2 will move the tensors without telling the layers
            for layer in layers.values():
                layer.swap_data(to_stream(layer.stored()).tensors())
        shard_dense()
        distributed.keep_descriptors_on_save(model)
    model.to(device)


class _Slot(NamedTuple):
    """One place where a module holds a parameter."""

    parameters: dict[str, Any]
    name: str

    def get(self) -> nn.Parameter:
        return self.parameters[self.name]

    def set(self, parameter: nn.Parameter) -> None:
        self.parameters[self.name] = parameter


def _tied_slots(model: nn.Module) -> list[list[_Slot]]:
    """The slots of each parameter that has several. The result keeps no tensor alive."""
    slots: dict[Tensor, list[_Slot]] = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                slots.setdefault(parameter, []).append(_Slot(module._parameters, name))
    return [group for group in slots.values() if len(group) > 1]


def _shard_while_untied(model: nn.Module, shard: Callable[[], object]) -> None:
    """Unties the parameters for `shard`, as transformers expects to shard a model before it ties it. Those that
    were sharded alike are then tied again."""
    ties = _tied_slots(model)
    for _, *others in ties:
        for slot in others:
            slot.set(nn.Parameter(slot.get().detach(), slot.get().requires_grad))
    shard()
    for owner, *others in ties:
        for slot in others:
            if getattr(slot.get(), "placements", None) == getattr(owner.get(), "placements", None):
                slot.set(owner.get())


def _split_layers(
    model: PreTrainedModel, layers: dict[str, QuantLayer], shard_dense: Callable[[], object], rank: int, ranks: int
) -> None:
    """Has transformers apply its tensor-parallel plan without seeing the packed tensors, and then cuts those."""
    table_states = {id(layer.quant) for layer in layers.values() if isinstance(layer, nn.Embedding)}
    # A packed table, and a head that is tied to it, stay whole on every rank.
    tables = {layer for layer in layers.values() if id(layer.quant) in table_states}
    held = {layer: dict(layer._parameters) for layer in layers.values()}
    for layer in layers.values():
        hidden = [name for name in held[layer] if name != "bias" or layer in tables]  # transformers cuts the biases
        layer._parameters.update(dict.fromkeys(hidden))
    shard_dense()
    for name, layer in layers.items():
        layer._parameters.update({key: held[layer][key] for key, value in layer._parameters.items() if value is None})
        style = distributed.style_of(model, name)
        _check_style(model, name, layer, style, is_table=layer in tables)
        if layer in tables:
            vars(layer).pop("forward", None)  # which transformers has wrapped in collectives
        elif style not in _UNSPLIT:
            _keep_part(name, layer, style in _BY_OUTPUTS, rank, ranks)


def _check_style(model: PreTrainedModel, name: str, layer: QuantLayer, style: str | None, is_table: bool) -> None:
    """Raises if the plan splits a packed layer in a way that `_split_layers` does not follow."""
    supported: tuple[str, ...] = ()
    if is_table:
        supported = _SELF_CONTAINED
    elif isinstance(layer, nn.Linear):
        supported = (*_BY_OUTPUTS, *_BY_INPUTS)
    elif not style:
        # A rule on the module that holds a stack of experts adds up the ranks' outputs, as if each had a part of it.
        style = distributed.style_of(model, name.rpartition(".")[0])
    if style and style not in (*supported, *_UNSPLIT):
        raise ValueError(
            f"The tensor-parallel plan splits {name} as {style!r}, which a packed layer does not support. "
            "Leave it dense with skip, or pass a tp_plan without that rule."
        )


def _keep_part(name: str, layer: QuantLayer, by_outputs: bool, rank: int, ranks: int) -> None:
    """Cuts a layer down to this rank's share of its outputs, or of its inputs."""
    weight = layer.stored()
    size = weight.out_features if by_outputs else weight.in_features
    step = -(-size // ranks)  # as torch.chunk cuts
    if step * (ranks - 1) >= size:
        raise ValueError(f"{name} has {size} features to split, too few for {ranks} ranks. Lower tp_size.")
    start, stop = rank * step, min(size, (rank + 1) * step)
    margins = None
    if weight.codebook == TRELLIS:
        part, margins = _cut_trellis(weight, by_outputs, start, stop)
    elif by_outputs:
        part = weight.rows(slice(start, stop))
    elif weight.input_order is not None:
        raise ValueError(
            f"{name} was quantized in activation order, so its groups lie across all ranks' inputs and it cannot be "
            "split. Use device_map, or quantize the original model."
        )
    else:
        part = weight.columns(start, stop)
    layer.quant = replace(
        layer.quant,
        out_features=part.out_features,
        in_features=part.in_features,
        group_size=part.group_size,
        is_shard=True,
        margins=margins,
    )
    # These are copies, since views would keep the whole weight in memory.
    copies = {key: tensor.clone() for key, tensor in part.tensors().items()}
    layer.hold(copies)
    layer.store(part.with_tensors(copies))
    vars(layer)["_hf_quantized_needs_local_tp"] = True


def _cut_trellis(weight: QuantWeight, by_outputs: bool, start: int, stop: int) -> tuple[QuantWeight, Margins]:
    """Keeps the rows before `start` that the others depend on, or all of each Hadamard block that is cut."""
    if by_outputs:
        first = max(0, start - HISTORY)
        tensors = {name: tensor[first:stop] for name, tensor in weight.row_tensors().items()}
        return weight.with_tensors(tensors), Margins(rows_before=start - first)
    first, last = start - start % BLOCK, min(weight.in_features, stop + -stop % BLOCK)
    return weight.columns(first, last), Margins(inputs_before=start - first, inputs_after=last - stop)
