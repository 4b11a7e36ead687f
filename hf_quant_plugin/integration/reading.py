"""Reads the packed layers of another library's checkpoint, for the layers of one model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..formats import exchange
from ..formats.foreign import Foreign
from ..formats.layouts import LAYOUTS
from ..nn.convert import can_pack, is_transposed, matrix_shape
from ..nn.experts import stack_weights
from ..structure.stacks import StackLayout, packed_name, possible_stacks
from ..tensor.weight import QuantWeight
from . import conversions


class Reading:
    """`weights` and `layouts` go by the names of the model's packed layers. `used` names the files' tensors that
    the loader must leave alone."""

    def __init__(self, model: Any, foreign: Foreign, tensors: Mapping[str, Tensor], key_mapping: Any) -> None:
        self.model, self.foreign, self.format = model, foreign, LAYOUTS[foreign.format]
        self.weights: dict[str, QuantWeight] = {}
        self.layouts: dict[str, StackLayout] = {}
        self.used: set[str] = set()
        self.modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            module, _, leaf = key.rpartition(".")
            self.modules[module][leaf] = tensor
        layers = [name for name, leaves in self.modules.items() if self.format.TENSORS[0] in leaves]
        whole, merges = conversions.incoming(model, layers, key_mapping)
        if not whole and not merges:
            raise ValueError(
                f"The config says that this checkpoint is already quantized with {foreign.format}, but no layer has "
                f"a {self.format.TENSORS[0]} in its files. If they are dense, remove quantization_config from "
                "config.json, and any quantize_config.json or quant_config.json."
            )
        self.divisors = dict(self._activation_scales(layers))
        for name, layer in whole.items():
            self._add_layer(name, self._read(layer), [layer])
        for merge in merges:
            self._add_merged(merge)
        for key, _ in self.divisors.values():
            raise ValueError(f"{key} scales an activation, but no one packed layer beside it takes that many inputs.")

    def _activation_scales(self, layers: list[str]) -> Iterator[tuple[str, tuple[str, Tensor]]]:
        """AWQ divides some activations' outputs by `scales`. They go by the name of the module around them."""
        parents = {layer.rpartition(".")[0] for layer in layers}
        for name, leaves in self.modules.items():
            parent = name.rpartition(".")[0]
            if self.foreign.format == "awq" and leaves.keys() == {"scales"} and parent in parents:
                exchange.check_floats(name, leaves, "scales")
                yield parent, (f"{name}.scales", leaves["scales"].flatten())

    def _read(self, layer: str) -> QuantWeight:
        tensors = self.modules[layer]
        for leaf in tensors.keys() - {*self.format.TENSORS, "bias"}:
            raise ValueError(
                f"{layer}.{leaf} is no part of the {self.foreign.format} layout that hf_quant_plugin reads, and the "
                "layer may be wrong without it. Use another version of the model, or quantize the original."
            )
        self.used |= {f"{layer}.{leaf}" for leaf in tensors if leaf != "bias"}
        weight = self.format.read(layer, tensors, self.foreign)
        parent = layer.rpartition(".")[0]
        key, divisor = self.divisors.get(parent, (None, None))
        if key and divisor is not None and len(divisor) == weight.in_features != weight.out_features:
            del self.divisors[parent]
            self.used.add(key)
            return weight if (divisor == 1).all() else replace(weight, input_scale=divisor.float().reciprocal())
        return weight

    def _drop_biases(self, layers: list[str]) -> None:
        """AutoGPTQ gives every layer a bias."""
        for layer in (layer for layer in layers if "bias" in self.modules[layer]):
            if self.modules[layer]["bias"].any():
                raise ValueError(f"{layer}.bias is not zero, but the model has no such bias. Is config.json right?")
            self.used.add(f"{layer}.bias")

    def _add_layer(self, name: str, weight: QuantWeight, sources: list[str]) -> None:
        module = self.model.get_submodule(name.rpartition(".")[0])
        # Only these two formats transpose a Conv1D before they pack it.
        if not can_pack(module) or (is_transposed(module) and self.foreign.format not in ("gptq", "awq")):
            raise ValueError(f"{sources[0]} is packed, but a {type(module).__name__} cannot run {self.foreign.format}.")
        if (shape := (weight.out_features, weight.in_features)) != matrix_shape(module):
            raise ValueError(
                f"{sources[0]} holds a {list(shape)} matrix; the model needs {list(matrix_shape(module))}. "
                "Are the sizes and bits in config.json right?"
            )
        if getattr(module, "bias", None) is None:
            self._drop_biases(sources)
        self.weights[name.removesuffix(".weight")] = weight

    def _add_merged(self, merge: conversions.Merge) -> None:
        sources = [layer for layer, _ in merge.sources]
        parts = [self._read(layer) for layer in sources]
        heights, stacks = [part.out_features for part in parts], possible_stacks(self.model)
        for name, route in merge.routes(self.model, heights).items():
            stack = stacks.get(name)
            layout = StackLayout.of(stack, route.transposed) if route and stack is not None else None
            if route and layout and route.rows.shape == layout[:2] and parts[0].in_features == layout.in_features:
                experts = [exchange.gathered(name, parts.__getitem__, heights, rows) for rows in route.rows]
                try:
                    self.weights[packed_name(name)] = stack_weights(exchange.with_like_zeros(experts))
                except ValueError as error:
                    raise ValueError(f"{name}: {error} transformers 4 keeps experts apart.") from error
                self.layouts[packed_name(name)] = layout
                self._drop_biases(sources)
            elif route and stack is None and route.rows.dim() == 1 and not route.transposed:
                self._add_layer(name, exchange.gathered(name, parts.__getitem__, heights, route.rows), sources)
            else:
                raise ValueError(
                    f"{name} cannot be made from the {len(sources)} packed layers {sources[0]} to {sources[-1]}. "
                    "Are all its parts packed, are the files whole, and are the sizes in config.json right?"
                )

    def index(self) -> dict[str, Tensor]:
        """The headers of a checkpoint of our own that held these weights."""
        index = {f"{name}.layout": torch.tensor(layout, dtype=torch.int32) for name, layout in self.layouts.items()}
        for name, w in self.weights.items():
            index[f"{name}.weight"] = torch.tensor([w.out_features, w.in_features, w.bits, w.group_size]).int()
            index |= {f"{name}.{leaf}": tensor for leaf, tensor in w.to("meta").tensors().items()}
        return index
