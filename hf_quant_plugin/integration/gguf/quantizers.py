"""The quantizers for a GGUF file: one keeps its blocks packed, and one quantizes a file that holds only floats."""

import copy
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...compat.call import Request, current_request
from ...config import QuantConfig
from ...formats.gguf.block_types import EXACT_SCHEMES
from ...formats.gguf.header import Header
from ...formats.gguf.routes import Route, find_routes
from ...formats.gguf.tensors import TensorReader, scheme_of
from ...formats.settings import Foreign, Rounding
from ...log import warn_once
from ...nn.convert import can_pack
from ...structure.stacks import StackLayout, packed_name
from ...tensor.weight import QuantWeight
from .. import conversions
from ..importing import ImportingQuantizer, native_index
from ..quantizer import Quantizer
from .tokenizer import load_tokenizer

# An attribute of the model: the path of its file, whose metadata an export keeps.
GGUF_SOURCE = "_hf_quant_gguf_file"


class PackedGgufQuantizer(ImportingQuantizer):
    def __init__(self, passed: QuantConfig, header: Header, name: str) -> None:
        assert header.main_type
        scheme = header.main_type.scheme
        rounding = Rounding(scheme.bits, scheme.group_size, scheme.symmetric)
        super().__init__(passed, Foreign("gguf", header.main_type.name, (rounding,)))
        self._header, self._name = header, name

    def _read(self, model: PreTrainedModel, request: Request) -> tuple[Request, Mapping[str, QuantWeight]]:
        _note_source(model, self._name, self._header)
        routes, reader = find_routes(self.__dict__.pop("_header"), model), TensorReader(model.config)
        weights: dict[str, QuantWeight] = {}
        layouts: dict[str, StackLayout] = {}
        dense = _state_dict_to_fill(request)
        for name, route in routes.items():
            if not _stays_packed(model, name, route):
                dense[name] = reader.read_dense(route).clone()  # which lets go of the file
            elif route.is_stack:
                layout = StackLayout(len(route.matrices), route.rows, route.columns, route.is_transposed)
                layouts[packed_name(name)], weights[packed_name(name)] = (
                    layout,
                    reader.read_packed(route, layout.height),
                )
            else:
                weights[name.removesuffix(".weight")] = reader.read_packed(route, route.rows)
        _warn_of_growth(routes, dense)
        return conversions.with_joined_index(model, request, dense, native_index(weights, layouts)), weights


class DenseGgufQuantizer(Quantizer):
    def __init__(self, passed: QuantConfig, header: Header, name: str) -> None:
        if passed.calibration is not None and passed.tokenizer is None:
            with suppress(ValueError):  # token ids need none, and texts get an error later
                passed = copy.copy(passed)
                passed.tokenizer = load_tokenizer(header)
        super().__init__(passed, pre_quantized=False)
        self._header, self._name = header, name

    def _process_model_before_weight_loading(self, model: PreTrainedModel, *args: object, **kwargs: Any) -> None:
        _note_source(model, self._name, self._header)
        with torch.device("cpu"):
            routes, reader = find_routes(self.__dict__.pop("_header"), model), TensorReader(model.config)
            dense = {name: reader.read_dense(route) for name, route in routes.items()}
        _state_dict_to_fill(current_request()).update(dense)
        super()._process_model_before_weight_loading(model, *args, **kwargs)


def _note_source(model: PreTrainedModel, name: str, header: Header) -> None:
    model.name_or_path = model.config.name_or_path = name
    setattr(model, GGUF_SOURCE, header.paths[0].absolute())


def _state_dict_to_fill(request: Request) -> MutableMapping[str, Tensor]:
    assert isinstance(request.state_dict, dict)
    return request.state_dict


def _stays_packed(model: PreTrainedModel, name: str, route: Route) -> bool:
    if any(band.tensor.type.is_float for band in route.bands) or route.change.values:
        return False
    holder, _, leaf = name.rpartition(".")
    return len(route.shape) == 3 if route.is_stack else leaf == "weight" and can_pack(model.get_submodule(holder))


def _warn_of_growth(routes: Mapping[str, Route], dense: Mapping[str, Tensor]) -> None:
    """Gives one warning for each reason that tensors take more memory than they do in the file."""
    packed = [route for name, route in routes.items() if name not in dense]
    tensors = {band.tensor for route in packed for band in route.bands}
    if rounded := [tensor for tensor in tensors if tensor.type.name not in EXACT_SCHEMES]:
        warn_once(
            f"{len(rounded)} tensors of this file are {', '.join(sorted({each.type.name for each in rounded}))}, which "
            "cannot run packed. They are held at 8 bits, which takes more memory. A K-quant file keeps its size."
        )
    if mixed := [route for route in packed if scheme_of(route) != route.bands[0].tensor.type.scheme]:
        names = " and ".join(f"{band.tensor.name} ({band.tensor.type.name})" for band in mixed[0].bands)
        warn_once(
            f"the model joins tensors of different types in {len(mixed)} places, such as {names}. They keep their "
            "values in a wider form, which takes more memory."
        )
    expanded = [band.tensor.name for name in dense for band in routes[name].bands if not band.tensor.type.is_float]
    if expanded:
        warn_once(f"{len(expanded)} quantized tensors, such as {expanded[0]}, are held dense, as the model needs them.")
