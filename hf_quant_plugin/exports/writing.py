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
from ..nn.layer import QuantLayer
from ..structure.roles import quantized_part
from ..tensor.codebooks import CODEBOOKS
from ..tensor.scheme import UNIFORM
from ..tensor.weight import QuantWeight
from . import global_scales, layers
from .checks import check_in_memory, check_layer

_SHARD_BYTES = 400_000_000  # one file's tensors are in memory at once


def check_architecture(model: PreTrainedModel) -> None:
    """These formats hold any architecture whose layers they hold."""


def check_plan(model: PreTrainedModel, format: str, blanks: Mapping[str, QuantWeight], group_size: int) -> None:
    """Raises and warns as an export would once the dense `model` had these layers and stacks packed."""
    encoder, packed = exporters()[format].encoder, {}
    assert encoder
    for layer in layers.planned_weights(model, blanks):
        check_layer(format, layer.name, layer.weight, layer.kind)
        packed[layer.name] = _describe_layer(layer, group_size)
    contents = Contents(packed, layers.dense_layers(model, {}) - blanks.keys(), model.dtype)
    encoder.make_config(contents)  # it may have one setting for all layers
    for warning in encoder.reader_warnings(contents):
        warn_once(warning)


def prepare(model: nn.Module, format: str) -> Callable[[Path], None]:
    """Checks that the format holds the model, and returns a function that writes it into an empty folder."""
    encoder, quantized = exporters()[format].encoder, quantized_part(model)
    assert encoder and quantized
    _check_self_contained(model, quantized)
    dense = layers.dense_tensors(quantized)
    contents = _describe_contents(quantized, format, dense)
    settings = encoder.make_config(contents)

    def tensors_by_layer() -> Iterator[dict[str, Tensor]]:
        yield from ({key: tensor} for key, tensor in dense.items())
        for layer in layers.packed_weights(quantized):
            weight, global_scale = layer.weight, contents.packed[layer.name].global_scale
            if global_scale is not None:
                weight = global_scales.with_global_scale(weight, global_scale)
            yield {f"{layer.name}.{leaf}": tensor for leaf, tensor in encoder.encode(weight, contents).items()}

    def write(folder: Path) -> None:
        _save_configs(quantized, settings, contents, folder)
        if encoder.side_file:
            _save_json(settings, folder / encoder.side_file)
        _save_shards(tensors_by_layer(), folder)
        for warning in encoder.reader_warnings(contents):
            warn_once(warning)

    return write


def _check_self_contained(model: nn.Module, quantized: PreTrainedModel) -> None:
    """Raises unless the parameters of `quantized`, as they are in this process, are all there is to `model`."""
    is_wrapped = any("peft_config" in vars(module) for module in model.modules() if module is not quantized)
    if is_wrapped or any(name.endswith(".base_layer") for name, _ in quantized.named_modules()):
        raise ValueError("This model has adapters, which the format cannot hold. Merge or unload them first.")
    check_in_memory(quantized)
    if any(isinstance(layer, QuantLayer) and layer.quant.gain != 1 for layer in quantized.modules()):
        remote_code.check_no_dense_rescale(quantized, quantized.hf_quantizer.write_counts_at_load)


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


def _describe_contents(model: PreTrainedModel, format: str, dense: Mapping[str, Tensor]) -> Contents:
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


def _save_shards(tensors_by_layer: Iterable[Mapping[str, Tensor]], folder: Path) -> None:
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
        _save_json(index, folder / "model.safetensors.index.json")


def _save_json(settings: Mapping[str, object], path: Path) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n")


def _save_configs(model: PreTrainedModel, settings: Mapping[str, object], contents: Contents, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    registration.remove_notice(config)
    config.quantization_config = settings
    config.dtype = model.dtype
    config.architectures = [type(model).__name__]
    if any(layer.kind == "head" for layer in contents.packed.values()):
        config.tie_word_embeddings = config.get_text_config(decoder=True).tie_word_embeddings = False
    if model._auto_class is not None:  # its code came with the checkpoint, and must go along
        remote_code.copy_remote_code(model, folder)
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    _save_json(with_older_rope_keys(json.loads((folder / "config.json").read_bytes())), folder / "config.json")
    if model.can_generate() and model.generation_config is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")
