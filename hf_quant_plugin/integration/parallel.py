"""Tensor parallelism and FSDP2, asked for in `from_pretrained`.

Every rank loads and packs the whole model on the CPU, so its weights are exactly those of a single process.
transformers then shards what is dense and adds the collectives, and packed layers are cut here.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels import reference
from ..nn.layer import QuantLayer
from ..tensor.packing import pack
from ..tensor.weight import QuantWeight
from . import distributed

# transformers' names for how a layer is split. Those in `_SELF_CONTAINED` take and give whole activations.
_BY_OUTPUTS = ("colwise", "colwise_gather_output", "colwise_rep")
_BY_INPUTS = ("rowwise", "rowwise_split_input", "rowwise_rep")
_SELF_CONTAINED = (*_BY_OUTPUTS[1:], *_BY_INPUTS[1:], "embedding_rowwise", "embedding_colwise")
_UNSPLIT = (None, "replicate", "mla_kv_a_proj")


def prepare(model: Any) -> None:
    """Before any weight is loaded."""
    if not distributed.CAN_DEFER or getattr(model.config, "distributed_config", None) is None:
        raise ValueError(
            "Sharded loading of a quantized model needs transformers 5, and distributed_config=DistributedConfig(...)."
        )
    asked = distributed.sizes(model)
    if asked.keys() != {"tp_size"} and not asked.keys() <= {"fsdp_size", "dp_replicate_size"}:
        options = ", ".join(f"{name}={size}" for name, size in asked.items())
        raise ValueError(f"A quantized model cannot be loaded with {options}. Use tp_size alone, or fsdp_size alone.")
    distributed.defer(model)


def distribute(model: Any, device_map: Any) -> None:
    """Once the model is packed."""
    device = torch.device(device_map[""] if isinstance(device_map, dict) else device_map)
    shard_dense = partial(_untied, model, distributed.deferred(model))
    layers = {name: module for name, module in model.named_modules() if isinstance(module, QuantLayer)}
    if ranks := distributed.sizes(model).get("tp_size"):
        _split_tensors(model, layers, shard_dense, torch.distributed.get_rank(), ranks)
    else:
        for layer in layers.values() if device.type != "cpu" else ():  # FSDP moves tensors behind the layer's back
            layer.swap_data(reference.to_resident(layer.stored()).tensors())
        shard_dense()
        distributed.save_what_the_quantizer_gives(model)
    model.to(device)


def _untied(model: nn.Module, shard: Callable[[], Any]) -> None:
    """transformers expects to shard a model before it ties it."""
    slots: dict[Tensor, list[tuple[dict[str, Any], str]]] = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                slots.setdefault(parameter, []).append((module._parameters, name))
    ties = [group for group in slots.values() if len(group) > 1]
    slots.clear()  # or every whole tensor would outlive its sharding
    for table, name in (slot for _, *others in ties for slot in others):
        table[name] = nn.Parameter(table[name].detach(), table[name].requires_grad)
    shard()
    for (owner, leaf), *others in ties:
        for table, name in others:
            if getattr(table[name], "placements", None) == getattr(owner[leaf], "placements", None):
                table[name] = owner[leaf]


def _split_tensors(
    model: Any, layers: dict[str, QuantLayer], shard_dense: Callable[[], Any], rank: int, ranks: int
) -> None:
    tables = {id(layer.quant) for layer in layers.values() if isinstance(layer, nn.Embedding)}
    held = {layer: dict(layer._parameters) for layer in layers.values()}
    for layer in layers.values():  # out of transformers' sight; only a bias is for it to cut
        hidden = (name for name in held[layer] if name != "bias" or id(layer.quant) in tables)
        layer._parameters.update(dict.fromkeys(hidden))
    shard_dense()
    for name, layer in layers.items():
        layer._parameters.update({key: held[layer][key] for key, value in layer._parameters.items() if value is None})
        style = distributed.style_of(model, name)
        _check_style(model, name, layer, style, id(layer.quant) in tables)
        if id(layer.quant) in tables:  # a packed table, and a head tied to it, stay whole on every rank
            vars(layer).pop("forward", None)
        elif style not in _UNSPLIT:
            _keep_part(name, layer, style in _BY_OUTPUTS, rank, ranks)


def _check_style(model: Any, name: str, layer: QuantLayer, style: str | None, is_table: bool) -> None:
    known = _SELF_CONTAINED if is_table else (*_BY_OUTPUTS, *_BY_INPUTS) if isinstance(layer, nn.Linear) else ()
    # A rule on what holds a stack of experts adds up the ranks' outputs, as if each had a part of them.
    around = None if isinstance(layer, nn.Linear | nn.Embedding) else name.rpartition(".")[0]
    style = style or (around and distributed.style_of(model, around)) or None
    if style not in (*known, *_UNSPLIT):
        raise ValueError(
            f"The tensor-parallel plan splits {name} as {style!r}, which a packed layer does not support. "
            "Leave it dense with skip, or pass a tp_plan without that rule."
        )


def _keep_part(name: str, layer: QuantLayer, by_outputs: bool, rank: int, ranks: int) -> None:
    weight = layer.stored()
    size = weight.out_features if by_outputs else weight.in_features
    step = -(-size // ranks)  # as torch.chunk cuts
    if step * (ranks - 1) >= size:
        raise ValueError(f"{name} has {size} features to split, too few for {ranks} ranks. Lower tp_size.")
    start, stop = rank * step, min(size, (rank + 1) * step)
    if by_outputs:
        part = weight.rows(slice(start, stop))
    elif weight.input_order is not None:
        raise ValueError(
            f"{name} was quantized in activation order, so its groups lie across all ranks' inputs and it cannot be "
            "split. Use device_map, or quantize the original model."
        )
    else:
        part = columns(weight, start, stop)
    layer.quant = replace(
        layer.quant,
        out_features=part.out_features,
        in_features=part.in_features,
        group_size=part.group_size,
        is_shard=True,
    )
    copies: dict[str, Any] = {key: tensor.clone() for key, tensor in part.tensors().items()}  # to let go of the whole
    layer.hold(copies)
    layer.store(replace(part, **copies))
    vars(layer)["_hf_quantized_needs_local_tp"] = True


def columns(weight: QuantWeight, start: int, stop: int) -> QuantWeight:
    """Exactly those inputs of a weight. Where `start` is inside a group, groups become as much smaller as they
    must to begin there, and repeat their scales."""
    weight, size = weight.rows(slice(None)), weight.group_size
    one_group = start // size == (stop - 1) // size
    smaller = stop - start if one_group else min(math.gcd(size, start), stop - start)
    groups = torch.arange(start, stop, smaller) // size
    return replace(
        weight,
        qweight=pack(weight.codes()[:, start:stop].contiguous(), weight.bits),
        scale=weight.scale[:, groups],
        zero_point=None if weight.zero_point is None else weight.zero_point[:, groups],
        input_scale=None if weight.input_scale is None else weight.input_scale[start:stop],
        in_features=stop - start,
        group_size=smaller,
    )
