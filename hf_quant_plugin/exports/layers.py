"""Lists a model's tensors under the names of its architecture's published checkpoints, which other tools expect."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..formats.contents import LayerKind
from ..formats.rows import gather_rows
from ..integration import conversions
from ..nn.convert import LINEAR_KINDS, is_transposed
from ..nn.experts import QuantExperts
from ..nn.layer import QuantLayer
from ..nn.packed_module import ANCHOR
from ..structure.stacks import stack_name
from ..structure.vocabulary import find_output_embeddings
from ..tensor.weight import TENSOR_NAMES, QuantWeight


class OutgoingWeight(NamedTuple):
    name: str  # of the layer, in the files
    weight: QuantWeight
    kind: LayerKind


class _Part(NamedTuple):
    """A matrix of the model: a packed layer, or one expert of a stack."""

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


def _make_probes(siblings: Mapping[str, QuantLayer]) -> tuple[dict[str, Tensor], list[_Part]]:
    """Returns stand-ins for the layers' dense weights, which number the rows through the parts that are returned."""
    probes: dict[str, Tensor] = {}
    parts: list[_Part] = []
    for name, layer in siblings.items():
        first_row = sum(part.height for part in parts)
        if isinstance(layer, QuantExperts):
            layout = layer.layout
            probe = conversions.probe(first_row, layout.experts, layout.rows)
            probes[stack_name(name)] = probe.mT if layout.transposed else probe
            parts += [_Part(layer, expert, layout.rows) for expert in range(layout.experts)]
        else:
            probes[f"{name}.weight"] = conversions.probe(first_row, layer.quant.out_features)
            parts.append(_Part(layer, None, layer.quant.out_features))
    return probes, parts


def _convert_siblings(model: PreTrainedModel, siblings: Mapping[str, QuantLayer]) -> Iterator[OutgoingWeight]:
    """Renames, cuts and joins the packed layers within one module. No conversion joins layers from further apart."""
    probes, parts = _make_probes(siblings)
    heights = [part.height for part in parts]
    ends = torch.tensor(heights).cumsum(0)

    @lru_cache(maxsize=1)
    def get_part(number: int) -> QuantWeight:
        return parts[number].weight()

    for key, probe in conversions.outgoing(model, probes).items():
        route = conversions.route_of(probe)
        if not route or route.transposed or route.rows.dim() != 1 or not key.endswith(".weight"):
            raise ValueError(
                f"Cannot export {' and '.join(probes)}: this architecture's checkpoints do not store such weights as "
                "linear layers, so no reader would unpack them. Name them in skip."
            )
        name, first_part = key.removesuffix(".weight"), parts[int((ends <= route.rows[0]).sum())]
        yield OutgoingWeight(name, gather_rows(name, get_part, heights, route.rows), kind_of(model, first_part.layer))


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
