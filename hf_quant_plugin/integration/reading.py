"""Reads the packed layers of another library's checkpoint, and matches them to the layers of a model."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..formats import FORMATS, decoding
from ..formats.headers import FLOATS, Sizes, StoredLayer, join_key, missing_tensor
from ..formats.interface import DecodedLayer
from ..formats.rows import gather_rows, unify_zero_points
from ..formats.settings import Foreign
from ..nn.convert import can_pack, is_transposed, matrix_shape
from ..nn.experts import stack_weights
from ..structure.stacks import StackLayout, packed_name, possible_stacks
from ..tensor.weight import QuantWeight
from . import conversions
from .stored_stacks import JoinedStack, SeparateExperts, find_experts


class _ActivationScale(NamedTuple):
    """A tensor that divides the output of an activation, which is the input of the layer after it."""

    key: str
    divisor: Tensor


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _cut_rows(weight: QuantWeight, count: int) -> list[QuantWeight]:
    """Cuts a weight into `count` views of the same height."""
    height = weight.out_features // count
    return [weight.rows(slice(start, start + height)) for start in range(0, weight.out_features, height)]


class Reading:
    """Decodes every packed layer of a checkpoint. A "source" is a layer under the name that the files give it.

    Attributes:
        weights: The decoded weights, by the names of the model's packed layers.
        layouts: The layouts of those that are stacks of experts.
        dense: Parameters that the loader cannot take from the files as they are, such as a packed router's weight.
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
        self.dense: dict[str, Tensor] = {}
        self.used: set[str] = set()
        self._decoded: list[DecodedLayer] = []
        self._modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            module, leaf = self.layout.split_key(key)
            self._modules[module][leaf] = tensor

        sources = [name for name, leaves in self._modules.items() if self.layout.is_packed(leaves, decoding.dtype_name)]
        if not sources:
            raise ValueError(
                f"The config says that this checkpoint is already quantized with {foreign.format}, but no layer has "
                f"a {self.layout.markers[0]} in its files. If they are dense, remove quantization_config from "
                "config.json, and any quantize_config.json or quant_config.json."
            )
        # Every header is checked before any layer is decoded, which takes time and memory.
        self._measured = {source: self._measure(source) for source in sources}
        stacked = {source: sizes.stack_shape for source, (_, sizes) in self._measured.items() if sizes.stack_shape}
        whole, merges = conversions.incoming(model, [each for each in sources if each not in stacked], key_mapping)
        experts = list(find_experts(model, stacked, tensors, key_mapping)) if stacked else []
        if not whole and not merges and not experts:
            raise ValueError(
                f"{type(model).__name__} has none of this {foreign.format} checkpoint's packed layers, such as "
                f"{sources[0]}. If its writer renamed them, pass key_mapping to from_pretrained."
            )
        for name, source in whole.items():
            self._check_fits(name, source, self._measured[source][1][:2])

        self._activation_scales = self._find_activation_scales(sources)
        for name, source in whole.items():
            self._add_layer(name, self._decode(source, name.removesuffix(".weight")), [source])
        for merge in merges:
            self._add_merged(merge)
        for each in experts:
            if isinstance(each, JoinedStack):
                self._add_joined_stack(each)
            else:
                self._add_separate_experts(each)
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

    def _measure(self, source: str) -> tuple[StoredLayer, Sizes]:
        tensors = self._modules[source]
        if unknown := sorted(tensors.keys() - {*self.importer.tensors, *self.importer.ignored_tensors, "bias"}):
            raise ValueError(
                f"{source}.{unknown[0]} is no part of the {self.foreign.format} layout that hf_quant_plugin reads, and "
                "the layer may be wrong without it. Use another version of the model, or quantize the original."
            )
        layer = decoding.describe_layer(source, tensors, self.layout, self.foreign)
        layer.check_dtype("bias", (*FLOATS, "float64"))
        return layer, self.layout.measure(layer)

    def _decode(self, source: str, module_name: str | None = None) -> QuantWeight:
        tensors, (layer, sizes) = self._modules[source], self._measured[source]
        self.used |= {join_key(source, leaf) for leaf in tensors if leaf != "bias"}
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

    def _check_fits(self, weight_name: str, source: str, shape: tuple[int, ...]) -> None:
        module = self.model.get_submodule(_parent(weight_name))
        is_matrix = weight_name.endswith(".weight") and self.model.get_parameter(weight_name).dim() == 2
        if not is_matrix or (is_transposed(module) and not self.importer.packs_conv1d):
            raise ValueError(f"{source} is packed, but a {type(module).__name__} cannot run {self.foreign.format}.")
        if shape != matrix_shape(module):
            raise ValueError(
                f"{source} holds a {list(shape)} matrix; the model needs {list(matrix_shape(module))}. "
                "Are the sizes and bits in config.json right?"
            )

    def _add_layer(self, weight_name: str, weight: QuantWeight, sources: list[str]) -> None:
        self._check_fits(weight_name, sources[0], (weight.out_features, weight.in_features))
        module = self.model.get_submodule(_parent(weight_name))
        if getattr(module, "bias", None) is None:
            self._drop_biases(sources)
        if can_pack(module):
            self.weights[weight_name.removesuffix(".weight")] = weight
        else:  # such as a router, which is a linear layer to other libraries
            self.dense[weight_name] = weight.dequantize()

    def _add_stack(self, name: str, layout: StackLayout, experts: list[QuantWeight]) -> None:
        try:
            self.weights[packed_name(name)] = stack_weights(unify_zero_points(experts))
        except ValueError as error:
            raise ValueError(f"{name}: {error} transformers 4 keeps experts apart.") from error
        self.layouts[packed_name(name)] = layout

    def _add_joined_stack(self, stack: JoinedStack) -> None:
        name, layout, sources, _ = stack
        parts, order = [self._decode(source) for source in sources], stack.row_order()
        if len(parts) == 1 and layout.rows == layout.height:  # it needs no copy
            self.weights[packed_name(name)], self.layouts[packed_name(name)] = parts[0], layout
        else:
            heights = [layout.rows // len(parts)] * len(parts)
            by_expert = zip(*(_cut_rows(part, layout.experts) for part in parts), strict=True)
            self._add_stack(name, layout, [gather_rows(name, each.__getitem__, heights, order) for each in by_expert])
        holder, _, leaf = name.rpartition(".")
        if getattr(self.model.get_submodule(holder), f"{leaf}_bias", None) is None:
            self._drop_biases(sources)
        elif any("bias" in self._modules[source] for source in sources):
            for source in sources:
                self._measured[source][0].require_shape("bias", (layout.experts, len(order) // len(parts)), *FLOATS)
            self.dense[f"{name}_bias"] = torch.cat([self._modules[source]["bias"] for source in sources], 1)[:, order]
            self.used |= {f"{source}.bias" for source in sources}

    def _add_separate_experts(self, experts: SeparateExperts) -> None:
        weights = _cut_rows(self._decode(experts.source), len(experts.layers))
        for layer, weight in zip(experts.layers, weights, strict=True):
            self._add_layer(f"{layer}.weight", weight, [experts.source])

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
                    self._add_stack(name, layout, experts)
                    self._drop_biases(sources)
                    continue
            elif route and route.rows.dim() == 1 and not route.transposed:
                self._add_layer(name, gather_rows(name, parts.__getitem__, heights, route.rows), sources)
                continue
            raise ValueError(
                f"{name} cannot be made from the {len(sources)} packed layers {sources[0]} to {sources[-1]}. "
                "Are all its parts packed, are the files whole, and are the sizes in config.json right?"
            )
