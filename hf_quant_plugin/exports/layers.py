"""Lists a model's tensors under the names of its architecture's published checkpoints, which other tools expect."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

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


class OutgoingWeight(NamedTuple):
    name: str  # of the layer, in the files
    weight: QuantWeight
    kind: LayerKind
    module_names: tuple[str, ...]  # of the model's layers that it is made from, or of its set of experts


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

    for name, rows in _find_rows(model, probes).items():
        sources = [parts[number] for number in torch.bucketize(rows, ends, right=True).unique().tolist()]
        module_names = tuple(dict.fromkeys(part.module_name for part in sources))
        weight = gather_rows(name, get_part, heights, rows)
        yield OutgoingWeight(name, weight, kind_of(model, sources[0].layer), module_names)


def _find_rows(model: PreTrainedModel, probes: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the numbers of the probes' rows that make up each linear layer of the files."""
    found = {}
    for key, probe in conversions.outgoing(model, probes).items():
        route = conversions.route_of(probe)
        if not route or route.transposed or route.rows.dim() != 1 or not key.endswith(".weight"):
            raise ValueError(
                f"Cannot export {' and '.join(probes)}: this architecture's checkpoints do not store such weights as "
                "linear layers, so no reader would unpack them. Name them in skip."
            )
        found[key.removesuffix(".weight")] = route.rows
    return found


def split_planned_stacks(model: PreTrainedModel, blanks: Mapping[str, QuantWeight]) -> dict[str, QuantWeight]:
    """Takes blanks by the names of a dense model's stacks, and returns one for each expert's layer in the files."""
    stacks, layers = find_stacks(model), {}
    by_holder: dict[str, list[str]] = defaultdict(list)
    for name in blanks:
        by_holder[name.rpartition(".")[0]].append(name)
    for names in by_holder.values():
        starts = list(accumulate((stacks[name].experts * stacks[name].rows for name in names), initial=0))
        probes = {name: _make_stack_probe(stacks[name], start) for name, start in zip(names, starts, strict=False)}
        for layer, rows in _find_rows(model, probes).items():
            layers[layer] = blanks[names[bisect(starts, int(rows[0])) - 1]].rows(slice(len(rows)))
    return layers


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


def dense_stacks(model: PreTrainedModel) -> set[str]:
    """Names each set of experts with a dense stack, in the model and the files.

    Readers call the set "experts" even where the stacks have holders of their own, as "input_linear.weight" does.
    """
    stacks = {name: model.get_parameter(name).to("meta") for name in find_stacks(model)}
    return {
        expert_set_of(key.removesuffix(".weight")) or f"{key.rsplit('.', 2)[0]}.experts"
        for key in (*stacks, *conversions.outgoing(model, stacks))
    }
