"""Exports a folder for mlx-lm, and runs it there if that is installed."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...formats import mlx_writer
from ...formats.contents import Contents, expert_set_of
from ...log import warn_once
from ...structure.roles import quantized_part
from ...structure.vocabulary import find_input_embeddings, find_output_embeddings
from ...tensor.weight import QuantWeight
from .. import layers, writing
from ..checks import check_self_contained
from ..other_runtime import check_logits, probe_tokens, run_script
from ..sources import Sources
from .config_keys import published_keys

_EXPERT = re.compile(r"(?P<holder>.*)\.experts\.(?P<number>\d+)\.(?P<leaf>[^.]+)")
_EXPERT_LEAVES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_NOT_CHECKED = "the export was not checked in mlx-lm, which has code for only some architectures"


def check_architecture(model: PreTrainedModel, sources: Sources) -> None:
    if model.config.is_encoder_decoder or not model.can_generate():
        raise ValueError(
            f"{type(model).__name__} cannot be exported to MLX: mlx-lm runs decoder-only language models. "
            "If this is one, load it with AutoModelForCausalLM."
        )


def check_plan(
    model: PreTrainedModel, format: str, blanks: Mapping[str, QuantWeight], group_size: int, sources: Sources
) -> None:
    """Raises what `prepare` would once the dense `model` had these layers and stacks packed."""
    contents = writing.describe_plan(model, format, blanks, group_size)
    _check_experts(replace(contents, dense_stacks=layers.dense_stacks(model, blanks)))


def prepare(model: nn.Module, format: str, sources: Sources) -> Callable[[Path], None]:
    """Checks that MLX holds the model, and returns a function that writes it into an empty folder."""
    quantized = quantized_part(model)
    assert quantized
    check_self_contained(model, quantized)
    check_architecture(quantized, sources)
    dense = layers.dense_tensors(quantized)
    _check_experts(writing.describe_contents(quantized, format, dense))

    def write(folder: Path) -> None:
        entries: dict[str, dict[str, object]] = {}
        outgoing = (each for each in layers.packed_weights(quantized) if each.kind != "head" or not _is_tied(quantized))
        packed = _stack_experts(_encode(outgoing, quantized.dtype, entries))
        writing.save_shards(_chain(dense, packed), folder)
        _save_configs(quantized, mlx_writer.make_config(entries), folder)
        _verify(folder, quantized, sources)

    return write


def _check_experts(contents: Contents) -> None:
    """mlx-lm stacks each projection of a block's experts, and converts dense experts only if all of them are."""
    schemes = defaultdict(set)
    for name, layer in contents.packed.items():
        schemes[_stacked_name(name)].add(layer.scheme)
    dense = {*contents.dense_stacks, *filter(expert_set_of, contents.dense)} if contents.packed_experts else set()
    if faulty := dense | {name for name, found in schemes.items() if len(found) > 1}:
        raise ValueError(
            "Cannot export to 'mlx': it needs every expert packed, and one scheme for each projection of a block's "
            f"experts, unlike {min(faulty)}. Change skip or overrides."
        )


def _is_tied(model: PreTrainedModel) -> bool:
    vocabulary = filter(None, (find_output_embeddings(model), find_input_embeddings(model)))
    weights = [getattr(layer, "quant", layer._parameters.get("weight")) for layer in vocabulary]
    return len(weights) == 2 and weights[0] is weights[1]


def _encode(
    outgoing: Iterable[layers.OutgoingWeight], dtype: torch.dtype, entries: dict[str, dict[str, object]]
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yields each layer's name and tensors, and adds its settings to `entries`."""
    for layer in outgoing:
        tensors, entries[_stacked_name(layer.name)] = mlx_writer.encode(layer.weight, dtype)
        if tensors["scales"].dtype == torch.float32 != dtype:
            warn_once(
                f"{dtype} cannot hold some scales exactly, so they are written in fp32, which MLX then computes in. "
                "For a smaller and faster model, quantize with export_format='mlx' (--format mlx)."
            )
        yield layer.name, tensors


def _stacked_name(name: str) -> str:
    match = _EXPERT.fullmatch(name)
    return f"{match['holder']}.switch_mlp.{_EXPERT_LEAVES.get(match['leaf'], match['leaf'])}" if match else name


def _stack_experts(encoded: Iterable[tuple[str, dict[str, Tensor]]]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Joins each block's experts, which come one after another."""
    waiting: dict[str, dict[int, dict[str, Tensor]]] = {}

    def flush() -> Iterator[tuple[str, dict[str, Tensor]]]:
        while waiting:
            name, experts = waiting.popitem()
            yield (
                name,
                {leaf: torch.stack([experts[number][leaf] for number in sorted(experts)]) for leaf in experts[0]},
            )

    for name, tensors in encoded:
        if match := _EXPERT.fullmatch(name):
            if not all(other.startswith(f"{match['holder']}.") for other in waiting):
                yield from flush()
            waiting.setdefault(_stacked_name(name), {})[int(match["number"])] = tensors
        else:
            yield name, tensors
    yield from flush()


def _chain(dense: Mapping[str, Tensor], packed: Iterable[tuple[str, dict[str, Tensor]]]) -> Iterator[dict[str, Tensor]]:
    yield from ({name: tensor} for name, tensor in dense.items())
    yield from ({f"{name}.{leaf}": tensor for leaf, tensor in tensors.items()} for name, tensors in packed)


def _save_configs(model: PreTrainedModel, settings: Mapping[str, object], folder: Path) -> None:
    writing.save_configs(model, settings, folder, is_untied=not _is_tied(model))
    saved = json.loads((folder / "config.json").read_bytes())
    saved.get("text_config", saved).update(published_keys(model.config.get_text_config(decoder=True)))
    saved |= {"tie_word_embeddings": _is_tied(model), "quantization": settings}
    writing.save_json(saved, folder / "config.json")


def _verify(folder: Path, model: PreTrainedModel, sources: Sources) -> None:
    if find_spec("mlx_lm") is None:
        warn_once(f"{_NOT_CHECKED}. To have that done, run: pip install mlx-lm (on Linux, 'mlx-lm[cpu]')")
        return
    tokenizer = None
    with suppress(ValueError):
        tokenizer = sources.load_tokenizer(model)
    tokens = probe_tokens(model, tokenizer)
    run = run_script(Path(__file__).with_name("run_mlx.py"), folder, {"tokens": tokens})
    if run.arrays is None:
        raise ValueError(f"mlx-lm cannot run the export, so it was not kept: {run.faults}")
    check_logits(model, tokens, run.arrays["logits"], "mlx-lm")
