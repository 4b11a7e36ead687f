"""Rounds without data the layers that are still dense when calibration ends, and ties them again."""

from collections.abc import Mapping

from torch import Tensor
from transformers import PreTrainedModel

from ..log import warn_once
from ..methods import Method
from ..nn.layer import QuantLayer
from ..structure.roles import vocabulary_layers
from ..tensor.scheme import Scheme
from .layers import LayerPlan, Names, install, weight_matrix
from .workspace import Workspace


def pack_remainder(
    model: PreTrainedModel, method: Method, plan: LayerPlan, schemes: Mapping[str, Scheme], workspace: Workspace
) -> None:
    """Packs every layer of the plan that is still dense. If the method needs data, `report` lists those layers."""
    vocabulary = vocabulary_layers(model)
    unreached = []
    for names in (*plan.tied_groups, *((name,) for name in plan.experts)):
        rounded = _pack_tied_group(model, names, method, schemes[names[0]], workspace)
        if not method.needs_data:
            continue
        workspace.notes.update(dict.fromkeys(rounded, "rounded without data, as calibration does not reach it"))
        if vocabulary.isdisjoint(map(model.get_submodule, names)):  # embeddings and heads are never calibrated
            unreached += rounded
    if unreached:
        warn_once(
            f"calibration does not reach {len(unreached)} layers, such as {unreached[0]}; "
            "they are rounded without data."
        )


def _pack_tied_group(
    model: PreTrainedModel, names: Names, method: Method, scheme: Scheme, workspace: Workspace
) -> list[str]:
    """Packs the dense members of one tied group. Returns the names of those that got a weight of their own."""
    # Layers that are declared tied, but were loaded with different values, stay apart. So each packed layer is
    # listed with the dense weight that it had, or with None if calibration packed it.
    owners: list[tuple[QuantLayer, Tensor | None]] = []
    rounded = []
    for name in names:
        layer = model.get_submodule(name)
        dense = layer._parameters.get("weight")
        if not isinstance(layer, QuantLayer):
            owner = next((packed for packed, source in owners if source is None or source is dense), None)
            if owner is None:
                install(layer, method.quantize(weight_matrix(layer).to(workspace.device), scheme).to("cpu"))
                rounded.append(name)
            else:
                install(layer, owner.stored())
                layer.tie_to(owner)
        owners.append((layer, dense))
    return rounded
