"""Writes a quantized model as safetensors in another library's layout, one layer at a time."""

import copy
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from ..compat.portable import with_older_rope_keys
from ..formats import exporters
from ..formats.contents import Contents, PackedLayer
from ..formats.settings import Rounding
from ..integration import registration, remote_code
from ..log import warn_once
from ..structure.roles import quantized_part
from ..tensor.codebooks import CODEBOOKS
from ..tensor.scheme import UNIFORM
from ..tensor.weight import QuantWeight
from . import global_scales, layers
from .checks import check_layer, check_self_contained
from .sources import Sources

_SHARD_BYTES = 400_000_000  # one file's tensors are in memory at once


def check_architecture(model: PreTrainedModel, sources: Sources) -> None:
    """These formats hold any architecture whose layers they hold."""


def describe_plan(model: PreTrainedModel, format: str, blanks: Mapping[str, QuantWeight], group_size: int) -> Contents:
    """Stands in for `describe_contents` while the model is dense. `blanks` are the weights that are to be packed."""
    packed = {}
    for layer in layers.planned_weights(model, blanks):
        check_layer(format, layer.name, layer.weight, layer.kind)
        packed[layer.name] = _describe_layer(layer, group_size)
    return Contents(packed, layers.dense_layers(model, {}) - blanks.keys(), model.dtype)


def check_plan(
    model: PreTrainedModel, format: str, blanks: Mapping[str, QuantWeight], group_size: int, sources: Sources
) -> None:
    """Raises and warns as an export would once the dense `model` had these layers and stacks packed."""
    encoder, contents = exporters()[format].encoder, describe_plan(model, format, blanks, group_size)
    assert encoder
    encoder.make_config(contents)  # it may have one setting for all layers
    for warning in encoder.reader_warnings(contents):
        warn_once(warning)


def prepare(model: nn.Module, format: str, sources: Sources) -> Callable[[Path], None]:
    """Checks that the format holds the model, and returns a function that writes it into an empty folder."""
    encoder, quantized = exporters()[format].encoder, quantized_part(model)
    assert encoder and quantized
    check_self_contained(model, quantized)
    dense = layers.dense_tensors(quantized)
    contents = describe_contents(quantized, format, dense)
    settings = encoder.make_config(contents)

    def tensors_by_layer() -> Iterator[dict[str, Tensor]]:
        yield from ({key: tensor} for key, tensor in dense.items())
        for layer in layers.packed_weights(quantized):
            weight, global_scale = layer.weight, contents.packed[layer.name].global_scale
            if global_scale is not None:
                weight = global_scales.with_global_scale(weight, global_scale)
            yield {f"{layer.name}.{leaf}": tensor for leaf, tensor in encoder.encode(weight, contents).items()}

    def write(folder: Path) -> None:
        save_configs(quantized, settings, folder, any(layer.kind == "head" for layer in contents.packed.values()))
        if encoder.side_file:
            save_json(settings, folder / encoder.side_file)
        save_shards(tensors_by_layer(), folder)
        for warning in encoder.reader_warnings(contents):
            warn_once(warning)

    return write


def _stated_group_size(weight: QuantWeight, usual_group_size: int) -> int:
    """Returns the group size that a config gives for this weight."""
    if weight.shares_scales:
        return weight.out_features // len(weight.scale)
    intended = usual_group_size if weight.codebook == UNIFORM else CODEBOOKS[weight.codebook].group_size
    if weight.group_size == weight.in_features != intended:
        return -1  # so that per-channel layers of different widths have the same rounding
    return weight.group_size


def _describe_layer(layer: layers.OutgoingWeight, usual_group_size: int) -> PackedLayer:
    weight, group_size = layer.weight, _stated_group_size(layer.weight, usual_group_size)
    return PackedLayer(
        kind=layer.kind,
        inputs=weight.in_features,
        rounding=Rounding(weight.bits, group_size, symmetric=weight.zero_point is None),
        has_order=weight.input_order is not None,
        shares_scales=weight.shares_scales,
        codebook=weight.codebook,
        module_names=layer.module_names,
        published_stacked=layer.published_stacked,
    )


def describe_contents(model: PreTrainedModel, format: str, dense: Mapping[str, Tensor]) -> Contents:
    """Raises if the format cannot hold some layer."""
    usual_group_size = model.hf_quantizer.quantization_config.group_size
    packed, scales = {}, {}
    for layer in layers.packed_weights(model):
        check_layer(format, layer.name, layer.weight, layer.kind)
        if f"{layer.name}.weight" in dense:
            raise ValueError(f"Cannot export {layer.name}: only some of its parts are quantized. Change skip.")
        packed[layer.name] = _describe_layer(layer, usual_group_size)
        if layer.weight.codebook == global_scales.CODEBOOK:
            scales[layer.name] = global_scales.list_scales(layer.weight)
    for name, global_scale in global_scales.choose(scales).items():
        packed[name] = replace(packed[name], global_scale=global_scale)
    return Contents(
        packed=packed,
        dense=layers.dense_layers(model, dense),
        dtype=model.dtype,
        dense_stacks=layers.dense_stacks(model),
        dense_embeddings=layers.dense_embeddings(model),
    )


def save_shards(tensors_by_layer: Iterable[Mapping[str, Tensor]], folder: Path) -> None:
    """Keeps each layer's tensors in one file. The files get their names at the end, when their number is known."""
    files: dict[Path, list[str]] = {}
    shard: dict[str, Tensor] = {}
    shard_bytes = total_bytes = 0

    def flush() -> None:
        path = folder / f"{len(files)}.part"
        files[path] = list(shard)
        save_file(shard, path, metadata={"format": "pt"})
        shard.clear()

    for tensors in tensors_by_layer:
        layer_bytes = sum(tensor.nbytes for tensor in tensors.values())
        if shard and shard_bytes + layer_bytes > _SHARD_BYTES:
            flush()
            shard_bytes = 0
        # Tensors that share memory cannot be saved. One that fills a file alone shares with none, and is not copied.
        needs_copy = layer_bytes <= _SHARD_BYTES
        for key, tensor in tensors.items():
            shard[key] = tensor.to("cpu", copy=needs_copy, memory_format=torch.contiguous_format).contiguous()
        shard_bytes += layer_bytes
        total_bytes += layer_bytes
    flush()
    _name_shards(files, total_bytes, folder)


def _name_shards(files: Mapping[Path, Collection[str]], total_bytes: int, folder: Path) -> None:
    """Gives the files the names that transformers looks for, and an index if there are several."""
    weight_map: dict[str, str] = {}
    for number, (path, keys) in enumerate(files.items(), 1):
        name = "model.safetensors" if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
        path.rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    if len(files) > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        save_json(index, folder / "model.safetensors.index.json")


def save_json(settings: Mapping[str, object], path: Path) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n")


def save_configs(model: PreTrainedModel, settings: Mapping[str, object], folder: Path, is_untied: bool) -> None:
    config = copy.deepcopy(model.config)
    registration.remove_notice(config)
    config.quantization_config = settings
    config.dtype = model.dtype
    config.architectures = [type(model).__name__]
    if is_untied:
        config.tie_word_embeddings = config.get_text_config(decoder=True).tie_word_embeddings = False
    if model._auto_class is not None:  # its code came with the checkpoint, and must go along
        remote_code.copy_remote_code(model, folder)
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    save_json(with_older_rope_keys(json.loads((folder / "config.json").read_bytes())), folder / "config.json")
    if model.can_generate() and model.generation_config is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")
