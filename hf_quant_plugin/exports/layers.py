"""Lists a model's tensors under the names of its architecture's published checkpoints, which other tools expect."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..compat.loader import HAS_CONVERSIONS
from ..formats.contents import LayerKind, expert_set_of
from ..formats.rows import gather_rows
from ..integration import conversions
from ..nn.convert import LINEAR_KINDS, is_transposed
from ..nn.experts import QuantExperts
from ..nn.layer import QuantLayer
from ..nn.packed_module import ANCHOR
from ..structure.stacks import StackLayout, find_stacks, stack_name
from ..structure.vocabulary import find_output_embeddings
from ..tensor.weight import TENSOR_NAMES, QuantWeight

_EXPERT_LAYERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}  # by stack


class OutgoingWeight(NamedTuple):
    name: str  # of the layer, in the files
    weight: QuantWeight
    kind: LayerKind
    module_names: tuple[str, ...]  # of the model's layers that it is made from, or of its set of experts
    published_stacked: bool = False  # an expert's layer, where the architecture's checkpoints have 3-D parameters


class _Rows(NamedTuple):
    """A linear layer of the files, as the numbers of the probes' rows that make it up."""

    name: str
    rows: Tensor
    published_stacked: bool = False


class _Part(NamedTuple):
    """A matrix of the model: a packed layer, or one expert of a stack."""

    module_name: str
    layer: QuantLayer
    expert: int | None
    height: int

    def weight(self) -> QuantWeight:
        if isinstance(self.layer, QuantExperts) and self.expert is not None:
            return self.layer.expert(self.expert).to("cpu")
        return self.layer.stored().to("cpu")


def kind_of(model: PreTrainedModel, layer: nn.Module) -> LayerKind:
    if isinstance(layer, nn.Embedding):
        return "embedding"
    if layer is find_output_embeddings(model):
        return "head"
    return "conv1d" if is_transposed(layer) else "linear"


def _make_stack_probe(layout: StackLayout, first_row: int = 0) -> Tensor:
    probe = conversions.probe(first_row, layout.experts, layout.rows)
    return probe.mT if layout.transposed else probe


def _make_probes(siblings: Mapping[str, QuantLayer]) -> tuple[dict[str, Tensor], list[_Part]]:
    """Returns stand-ins for the layers' dense weights, which number the rows through the parts that are returned."""
    probes: dict[str, Tensor] = {}
    parts: list[_Part] = []
    for name, layer in siblings.items():
        first_row = sum(part.height for part in parts)
        if isinstance(layer, QuantExperts):
            layout = layer.layout
            probes[stack_name(name)] = _make_stack_probe(layout, first_row)
            parts += [_Part(name.rpartition(".")[0], layer, expert, layout.rows) for expert in range(layout.experts)]
        else:
            probes[f"{name}.weight"] = conversions.probe(first_row, layer.quant.out_features)
            parts.append(_Part(name, layer, None, layer.quant.out_features))
    return probes, parts


def _convert_siblings(model: PreTrainedModel, siblings: Mapping[str, QuantLayer]) -> Iterator[OutgoingWeight]:
    """Renames, cuts and joins the packed layers within one module. No conversion joins layers from further apart."""
    probes, parts = _make_probes(siblings)
    heights = [part.height for part in parts]
    ends = torch.tensor(heights).cumsum(0)

    @lru_cache(maxsize=1)
    def get_part(number: int) -> QuantWeight:
        return parts[number].weight()

    for name, rows, published_stacked in _find_rows(model, probes):
        sources = [parts[number] for number in torch.bucketize(rows, ends, right=True).unique().tolist()]
        module_names = tuple(dict.fromkeys(part.module_name for part in sources))
        weight = gather_rows(name, get_part, heights, rows)
        yield OutgoingWeight(name, weight, kind_of(model, sources[0].layer), module_names, published_stacked)


def _find_rows(model: PreTrainedModel, probes: Mapping[str, Tensor]) -> Iterator[_Rows]:
    """Gives each linear layer that the files will have in place of the probes."""
    for key, probe in conversions.outgoing(model, probes).items():
        route = conversions.route_of(probe)
        if route and route.rows.dim() == 1 and not route.transposed and key.endswith(".weight"):
            yield _Rows(key.removesuffix(".weight"), route.rows)
        elif route and (leaves := _find_expert_layers(model, probes, route.rows)):
            for expert, rows in enumerate(route.rows):
                for leaf, part in zip(leaves, rows.chunk(len(leaves)), strict=True):
                    yield _Rows(f"{_set_of_stack(key)}.{expert}.{leaf}", part, published_stacked=True)
        else:
            raise ValueError(
                f"Cannot export {' and '.join(probes)}: this architecture's checkpoints do not store such weights as "
                "linear layers, so no reader would unpack them. Name them in skip."
            )


def _find_expert_layers(model: PreTrainedModel, probes: Mapping[str, Tensor], rows: Tensor) -> tuple[str, ...]:
    """Returns the layers that other libraries cut each expert into, if `rows` are a whole stack of the usual kind."""
    for name, probe in probes.items():
        route = conversions.route_of(probe)
        if HAS_CONVERSIONS and route and rows.dim() == 2 and torch.equal(route.rows, rows):
            path, _, leaf = name.rpartition(".")
            holder = model.get_submodule(path)
            has_bias = any("bias" in each for each, _ in holder.named_parameters(recurse=False))
            if path.endswith(".experts") and getattr(holder, "is_concatenated", True) and not has_bias:
                return _EXPERT_LAYERS.get(leaf, ())
    return ()


def _set_of_stack(key: str) -> str:
    """Readers call a set "experts", even where each stack has a holder of its own, as "input_linear.weight" does."""
    return f"{key.rsplit('.', 2)[0]}.experts"


def planned_weights(model: PreTrainedModel, blanks: Mapping[str, QuantWeight]) -> Iterator[OutgoingWeight]:
    """Stands in for `packed_weights` before a model is quantized. `blanks` go by the names of its layers and stacks."""
    stacks = find_stacks(model)
    by_holder: dict[str, list[str]] = defaultdict(list)
    for name, blank in blanks.items():
        if name in stacks:
            by_holder[name.rpartition(".")[0]].append(name)
        else:
            yield OutgoingWeight(name, blank, kind_of(model, model.get_submodule(name)), (name,))
    for holder, names in by_holder.items():
        starts = list(accumulate((stacks[name].experts * stacks[name].rows for name in names), initial=0))
        probes = {name: _make_stack_probe(stacks[name], start) for name, start in zip(names, starts, strict=False)}
        for layer, rows, published_stacked in _find_rows(model, probes):
            blank = blanks[names[bisect(starts, int(rows[0])) - 1]].rows(slice(len(rows)))
            yield OutgoingWeight(layer, blank, "linear", (holder,), published_stacked)


def packed_weights(model: PreTrainedModel) -> Iterator[OutgoingWeight]:
    """Gives one weight at a time. A tied weight comes under each of its names, as no reader ties packed layers."""
    by_parent: dict[str, dict[str, QuantLayer]] = defaultdict(dict)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantLayer):
            by_parent[name.rpartition(".")[0]][name] = module
    for siblings in by_parent.values():
        yield from _convert_siblings(model, siblings)


def dense_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """Returns the state dict without the packed tensors, of which `state_dict()` would make a second copy."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    # Embeddings go first, so that a tied weight is saved under their name.
    for name, module in sorted(model.named_modules(), key=lambda pair: not isinstance(pair[1], nn.Embedding)):
        left_out = set(module._non_persistent_buffers_set)
        if isinstance(module, QuantLayer):
            left_out |= {*TENSOR_NAMES, ANCHOR}
        for leaf, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and leaf not in left_out:
                first_names.setdefault(id(tensor), (f"{name}.{leaf}".lstrip("."), tensor.detach()))
    unsaved = model._keys_to_ignore_on_save or ()
    return conversions.outgoing(model, {name: tensor for name, tensor in first_names.values() if name not in unsaved})


def dense_layers(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> set[str]:
    """Names what a reader may build as a linear layer. That is any matrix, since a router is one in some releases."""
    modules = {name: module for name, module in model.named_modules() if not isinstance(module, QuantLayer)}
    tables = {module.weight.data_ptr() for module in modules.values() if isinstance(module, nn.Embedding)}
    in_files = {
        key.removesuffix(".weight")
        for key, tensor in tensors.items()
        if key.endswith(".weight") and tensor.dim() == 2 and tensor.data_ptr() not in tables
    }
    return in_files | {name for name, module in modules.items() if isinstance(module, LINEAR_KINDS)}


def dense_embeddings(model: PreTrainedModel) -> set[str]:
    """Names the embeddings that are not packed, as the model and the files do."""
    tables = {
        f"{name}.weight": module.weight.to("meta")
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.Embedding) and not isinstance(module, QuantLayer)
    }
    return {key.removesuffix(".weight") for key in (*tables, *conversions.outgoing(model, tables))}


def dense_stacks(model: PreTrainedModel, to_pack: Collection[str] = ()) -> set[str]:
    """Names each set of experts with a stack that stays dense, as the model and the files do."""
    stacks = {name: model.get_parameter(name).to("meta") for name in find_stacks(model) if name not in to_pack}
    return {
        expert_set_of(key.removesuffix(".weight")) or _set_of_stack(key)
        for key in (*stacks, *conversions.outgoing(model, stacks))
    }
