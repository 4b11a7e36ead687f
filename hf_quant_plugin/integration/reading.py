"""Reads the packed layers of another library's checkpoint, and matches them to the layers of a model."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from ..formats import FORMATS, decoding
from ..formats.headers import FLOATS, missing_tensor
from ..formats.interface import DecodedLayer
from ..formats.rows import gather_rows, unify_zero_points
from ..formats.settings import Foreign
from ..nn.convert import can_pack, is_transposed, matrix_shape
from ..nn.experts import stack_weights
from ..structure.stacks import StackLayout, packed_name, possible_stacks
from ..tensor.weight import QuantWeight
from . import conversions


class _ActivationScale(NamedTuple):
    """A tensor that divides the output of an activation, which is the input of the layer after it."""

    key: str
    divisor: Tensor


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


class Reading:
    """Decodes every packed layer of a checkpoint. A "source" is a layer under the name that the files give it.

    Attributes:
        weights: The decoded weights, by the names of the model's packed layers.
        layouts: The layouts of those that are stacks of experts.
        used: The names of the files' tensors that were read, which transformers' loader must leave alone.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        foreign: Foreign,
        tensors: Mapping[str, Tensor],
        key_mapping: dict[str, str] | None,
    ) -> None:
        format = FORMATS[foreign.format]
        assert format.layout and format.importer
        self.model, self.foreign, self.layout, self.importer = model, foreign, format.layout, format.importer
        self.weights: dict[str, QuantWeight] = {}
        self.layouts: dict[str, StackLayout] = {}
        self.used: set[str] = set()
        self._decoded: list[DecodedLayer] = []
        self._modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            module, leaf = self.layout.split_key(key)
            self._modules[module][leaf] = tensor

        sources = [name for name, leaves in self._modules.items() if self.layout.is_packed(leaves)]
        whole, merges = conversions.incoming(model, sources, key_mapping)
        if not whole and not merges:
            raise ValueError(
                f"The config says that this checkpoint is already quantized with {foreign.format}, but no layer has "
                f"a {self.layout.markers[0]} in its files. If they are dense, remove quantization_config from "
                "config.json, and any quantize_config.json or quant_config.json."
            )
        self._activation_scales = self._find_activation_scales(sources)
        for name, source in whole.items():
            self._add_layer(name, self._decode(source, name.removesuffix(".weight")), [source])
        for merge in merges:
            self._add_merged(merge)
        self.importer.check_complete(self._decoded, foreign)
        if unused := next(iter(self._activation_scales.values()), None):
            raise ValueError(
                f"{unused.key} scales an activation, but no one packed layer beside it takes that many inputs."
            )

    def _find_activation_scales(self, sources: list[str]) -> dict[str, _ActivationScale]:
        """Returns them by the name of the module around the activation, which also holds the layer after it."""
        leaf, parents = self.importer.activation_scale, set(map(_parent, sources))
        found = {}
        for name, tensors in self._modules.items():
            if leaf and tensors.keys() == {leaf} and _parent(name) in parents:
                decoding.describe_layer(name, tensors, self.layout, self.foreign).check_dtype(leaf, FLOATS)
                decoding.check_finite(name, tensors, leaf)
                found[_parent(name)] = _ActivationScale(f"{name}.{leaf}", tensors[leaf].flatten())
        self._check_no_scale_is_lost(found, sources)
        return found

    @staticmethod
    def _check_no_scale_is_lost(scales: Mapping[str, _ActivationScale], sources: list[str]) -> None:
        """If one block's activation has a scale, so has that of each block with the same packed layers around it."""
        children: dict[str, set[str]] = defaultdict(set)
        for source in sources:
            parent, _, child = source.rpartition(".")
            children[parent].add(child)
        kinds = {parent: (re.sub(r"\d+", "*", parent), *sorted(names)) for parent, names in children.items()}
        endings = {kinds[parent]: scale.key.removeprefix(f"{parent}.") for parent, scale in scales.items()}
        for parent, kind in kinds.items():
            if kind in endings and parent not in scales:
                raise missing_tensor(parent, endings[kind], "other blocks have one")

    def _decode(self, source: str, module_name: str | None = None) -> QuantWeight:
        tensors = self._modules[source]
        if unknown := sorted(tensors.keys() - {*self.importer.tensors, "bias"}):
            raise ValueError(
                f"{source}.{unknown[0]} is no part of the {self.foreign.format} layout that hf_quant_plugin reads, and "
                "the layer may be wrong without it. Use another version of the model, or quantize the original."
            )
        self.used |= {f"{source}.{leaf}" for leaf in tensors if leaf != "bias"}
        layer = decoding.describe_layer(source, tensors, self.layout, self.foreign)
        layer.check_dtype("bias", (*FLOATS, "float64"))
        sizes = self.layout.measure(layer)
        weight = self.importer.decode(layer, sizes, tensors)
        self._decoded.append(DecodedLayer(layer, sizes, weight.input_order is not None, module_name))
        return self._apply_activation_scale(source, weight)

    def _apply_activation_scale(self, source: str, weight: QuantWeight) -> QuantWeight:
        """Gives `weight` the inverse as its input scale, if it is the layer that takes the activation's output."""
        scale = self._activation_scales.get(_parent(source))
        if scale is None or not len(scale.divisor) == weight.in_features != weight.out_features:
            return weight
        del self._activation_scales[_parent(source)]
        self.used.add(scale.key)
        if (scale.divisor == 1).all():
            return weight
        return replace(weight, input_scale=scale.divisor.float().reciprocal())

    def _drop_biases(self, sources: list[str]) -> None:
        """AutoGPTQ gives every layer a bias, which is zero where the model has none."""
        for source in sources:
            if (bias := self._modules[source].get("bias")) is None:
                continue
            if bias.any():
                raise ValueError(f"{source}.bias is not zero, but the model has no such bias. Is config.json right?")
            self.used.add(f"{source}.bias")

    def _add_layer(self, weight_name: str, weight: QuantWeight, sources: list[str]) -> None:
        module = self.model.get_submodule(_parent(weight_name))
        if not can_pack(module) or (is_transposed(module) and not self.importer.packs_conv1d):
            raise ValueError(f"{sources[0]} is packed, but a {type(module).__name__} cannot run {self.foreign.format}.")
        if (shape := (weight.out_features, weight.in_features)) != matrix_shape(module):
            raise ValueError(
                f"{sources[0]} holds a {list(shape)} matrix; the model needs {list(matrix_shape(module))}. "
                "Are the sizes and bits in config.json right?"
            )
        if getattr(module, "bias", None) is None:
            self._drop_biases(sources)
        self.weights[weight_name.removesuffix(".weight")] = weight

    def _add_stack(self, name: str, layout: StackLayout, experts: list[QuantWeight], sources: list[str]) -> None:
        try:
            self.weights[packed_name(name)] = stack_weights(unify_zero_points(experts))
        except ValueError as error:
            raise ValueError(f"{name}: {error} transformers 4 keeps experts apart.") from error
        self.layouts[packed_name(name)] = layout
        self._drop_biases(sources)

    def _add_merged(self, merge: conversions.Merge) -> None:
        """Joins or cuts layers, as transformers would have done with their dense weights."""
        sources = [source for source, _ in merge.sources]
        parts = [self._decode(source) for source in sources]
        heights, stacks = [part.out_features for part in parts], possible_stacks(self.model)
        for name, route in merge.routes(self.model, heights).items():
            if route and name in stacks:
                layout = StackLayout.of(stacks[name], route.transposed)
                if (*route.rows.shape, parts[0].in_features) == (layout.experts, layout.rows, layout.in_features):
                    experts = [gather_rows(name, parts.__getitem__, heights, rows) for rows in route.rows]
                    self._add_stack(name, layout, experts, sources)
                    continue
            elif route and route.rows.dim() == 1 and not route.transposed:
                self._add_layer(name, gather_rows(name, parts.__getitem__, heights, route.rows), sources)
                continue
            raise ValueError(
                f"{name} cannot be made from the {len(sources)} packed layers {sources[0]} to {sources[-1]}. "
                "Are all its parts packed, are the files whole, and are the sizes in config.json right?"
            )
