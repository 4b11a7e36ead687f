"""Writes a quantized model in another library's format, one layer at a time."""

import copy
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.dynamic_module_utils import custom_object_save

from ..compat.portable import with_older_rope_keys
from ..formats import exchange, vllm
from ..formats.exchange import Contents, Kind, Unfit
from ..formats.layouts import LAYOUTS
from ..integration import conversions, registration
from ..log import warn_once
from ..nn.convert import LINEAR_KINDS, is_transposed
from ..nn.experts import QuantExperts
from ..nn.layer import ANCHOR, QuantLayer
from ..structure.stacks import stack_name
from ..tensor.weight import TENSOR_NAMES, QuantWeight

# One file's tensors are in memory at once.
_SHARD_BYTES = 400_000_000


def check_layer(format: str, name: str, weight: QuantWeight, kind: Kind) -> None:
    try:
        if weight.input_scale is not None:
            raise Unfit(
                "has an input scale, as method='sinq', the default without calibration, gives. Quantize with "
                f"method={'hqq' if format == 'hqq' else 'rtn'!r}, 'awq', 'gptq' or 'tuned', or export to 'onnx'"
            )
        LAYOUTS[format].check(weight, kind)
    except Unfit as fault:
        raise ValueError(f"Cannot export to {format!r} without loss: {name} {fault}.") from None


def _kind(model: Any, layer: nn.Module) -> Kind:
    if isinstance(layer, nn.Embedding):
        return "embedding"
    return "head" if layer is model.get_output_embeddings() else "conv1d" if is_transposed(layer) else "linear"


def _family_weights(model: Any, family: dict[str, Any]) -> Iterator[tuple[str, QuantWeight, Kind]]:
    """`family` is the packed layers within one module, which are all that a conversion can join."""
    probes: dict[str, Tensor] = {}
    parts: list[tuple[Any, int | None]] = []  # a layer, and which of its experts
    heights: list[int] = []
    for name, layer in family.items():
        if isinstance(layer, QuantExperts):
            experts, rows, _, transposed = layer.layout
            probe = conversions.probe(sum(heights), experts, rows)
            probes[stack_name(name)] = probe.mT if transposed else probe
            parts += [(layer, number) for number in range(experts)]
            heights += [rows] * experts
        else:
            probes[f"{name}.weight"] = conversions.probe(sum(heights), layer.quant.out_features)
            parts.append((layer, None))
            heights.append(layer.quant.out_features)

    @lru_cache(maxsize=1)
    def part(number: int) -> QuantWeight:
        layer, expert = parts[number]
        return (layer.stored() if expert is None else layer.expert(expert)).to("cpu")

    ends = torch.tensor(heights).cumsum(0)
    for key, probe in conversions.outgoing(model, probes).items():
        route = conversions.route_of(probe)
        if not route or route.transposed or route.rows.dim() != 1 or not key.endswith(".weight"):
            raise ValueError(
                f"Cannot export {' and '.join(probes)}: this architecture's checkpoints do not store such weights as "
                "linear layers, so no reader would unpack them. Name them in skip."
            )
        name, (layer, _) = key.removesuffix(".weight"), parts[int((ends <= route.rows[0]).sum())]
        yield name, exchange.gathered(name, part, heights, route.rows), _kind(model, layer)


def _packed_weights(model: Any) -> Iterator[tuple[str, QuantWeight, Kind]]:
    """By the files' names. A tied weight comes under each of its names, as no reader ties packed layers."""
    families: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantLayer):
            families[name.rpartition(".")[0]][name] = module
    for family in families.values():
        yield from _family_weights(model, family)


def _dense_tensors(model: Any) -> dict[str, Tensor]:
    """The state dict less the packed tensors, of which `state_dict()` would make a second copy."""
    tensors: dict[int, tuple[str, Tensor]] = {}
    for name, module in sorted(model.named_modules(), key=lambda pair: not isinstance(pair[1], nn.Embedding)):
        left_out = {*module._non_persistent_buffers_set, *((*TENSOR_NAMES, ANCHOR) * isinstance(module, QuantLayer))}
        for leaf, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and leaf not in left_out:
                tensors.setdefault(id(tensor), (f"{name}.{leaf}".lstrip("."), tensor.detach()))
    unsaved = model._keys_to_ignore_on_save or ()
    return conversions.outgoing(model, {name: tensor for name, tensor in tensors.values() if name not in unsaved})


def _dense_layers(model: Any, tensors: dict[str, Tensor]) -> set[str]:
    """What a reader may build as a linear layer. That is any matrix, since a router is one in some releases."""
    modules = [(name, module) for name, module in model.named_modules() if not isinstance(module, QuantLayer)]
    tables = {module.weight.data_ptr() for _, module in modules if isinstance(module, nn.Embedding)}
    matrices = (key for key, tensor in tensors.items() if tensor.dim() == 2 and tensor.data_ptr() not in tables)
    layers = {key.removesuffix(".weight") for key in matrices if key.endswith(".weight")}
    return layers | {name for name, module in modules if isinstance(module, LINEAR_KINDS)}


def _contents(model: Any, format: str, dense: dict[str, Tensor]) -> Contents:
    """Raises if the format cannot hold some layer."""
    packed = {}
    for name, weight, kind in _packed_weights(model):
        check_layer(format, name, weight, kind)
        if f"{name}.weight" in dense:
            raise ValueError(f"Cannot export {name}: only some of its parts are quantized. Change skip.")
        packed[name] = exchange.layer_of(weight, kind, model.hf_quantizer.quantization_config.group_size)
    symmetric = all(layer.rounding[2] for layer in packed.values())
    return Contents(packed, _dense_layers(model, dense), model.dtype, symmetric)


def _save_shards(layers: Iterator[dict[str, Tensor]], folder: Path) -> None:
    files: list[tuple[Path, list[str]]] = []
    shard: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        files.append((folder / f"{len(files)}.part", list(shard)))
        save_file(shard, files[-1][0], metadata={"format": "pt"})
        shard.clear()

    for tensors in layers:
        added = sum(tensor.nbytes for tensor in tensors.values())
        if shard and size + added > _SHARD_BYTES:
            flush()
            size = 0
        # Tensors that share memory cannot be saved. One that fills a file alone shares with none, and is not copied.
        options: dict[str, Any] = {"memory_format": torch.contiguous_format, "copy": added <= _SHARD_BYTES}
        shard |= {key: tensor.to("cpu", **options).contiguous() for key, tensor in tensors.items()}
        size, total = size + added, total + added
    flush()
    weight_map: dict[str, str] = {}
    for number, (path, keys) in enumerate(files, 1):
        name = "model.safetensors" if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
        path.rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    if len(files) > 1:
        _save_json(
            {"metadata": {"total_size": total}, "weight_map": weight_map}, folder / "model.safetensors.index.json"
        )


def _save_json(settings: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n")


def _save_configs(model: Any, settings: dict[str, Any], contents: Contents, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    registration.remove_notice(config)
    config.quantization_config, config.dtype, config.architectures = settings, model.dtype, [type(model).__name__]
    if any(layer.kind == "head" for layer in contents.packed.values()):
        config.tie_word_embeddings = config.get_text_config(decoder=True).tie_word_embeddings = False
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    _save_json(with_older_rope_keys(json.loads((folder / "config.json").read_bytes())), folder / "config.json")
    if model.can_generate() and model.generation_config is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")
    if settings["quant_method"] == "gptq":  # where AutoGPTQ and GPTQModel look first
        _save_json(settings, folder / "quantize_config.json")


def writer(model: Any, format: str) -> Callable[[Path], None]:
    """Checks that `format` holds the model, and returns what writes it into an empty folder."""
    layout, dense = LAYOUTS[format], _dense_tensors(model)
    contents = _contents(model, format, dense)
    settings = layout.settings(contents)

    def layers() -> Iterator[dict[str, Tensor]]:
        yield from ({key: tensor} for key, tensor in dense.items())
        for name, weight, _ in _packed_weights(model):
            yield {f"{name}.{leaf}": tensor for leaf, tensor in layout.write(weight, contents).items()}

    def write(folder: Path) -> None:
        _save_configs(model, settings, contents, folder)
        _save_shards(layers(), folder)
        if objections := sorted(set(vllm.objections(format, contents))):
            warn_once(f"vLLM may not serve this {format} export: {'. Also, '.join(objections)}.")

    return write
