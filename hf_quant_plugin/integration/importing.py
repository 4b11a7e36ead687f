"""Loads another library's checkpoint.

Its packed layers are read into our weights first. The load then goes on as for a checkpoint of our own,
except that transformers sees only the dense tensors.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from ..compat.call import Request, current_request
from ..compat.loader import ignore_unexpected
from ..compat.ties import tied_names
from ..config import IMPORTED, QuantConfig, matches, merge_configs, without_options
from ..formats import native
from ..formats.settings import Foreign
from ..nn.layer import QuantLayer
from ..nn.state_dict import describe
from ..structure.stacks import StackLayout, stack_name
from ..tensor.codebooks import CODEBOOKS
from ..tensor.scheme import UNIFORM, Scheme
from ..tensor.weight import TENSOR_NAMES, QuantWeight
from . import conversions
from .loading import PackedLoading
from .quantizer import Quantizer
from .reading import Reading

_WEIGHTS_ALONE = "runs as weights alone, without the checkpoint's quantization of activations"


class ImportingQuantizer(Quantizer):
    def __init__(self, passed: QuantConfig, foreign: Foreign) -> None:
        super().__init__(_config_for(foreign, passed), pre_quantized=True)
        self.foreign = foreign
        self._skip = passed.skip
        self._hooks: list[RemovableHandle] = []
        self._made_dense: dict[str, Tensor] = {}  # see `Reading.dense`

    def _loads_on_the_cpu(self) -> bool:
        """Layers are converted there, and the model is placed afterwards."""
        return True

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, *args: object, checkpoint_files: Sequence[str] | None = None, **kwargs: object
    ) -> None:
        request = current_request(checkpoint_files)
        if request.is_distributed:
            raise ValueError(
                f"A {self.foreign.format} checkpoint cannot be sharded as it loads. Load it in one process, call "
                "save_pretrained, and shard that."
            )
        with torch.device("cpu"):
            request, weights = self._read(model, request)
        self._check_skip(weights)
        _untie_if_half_packed(model, weights, request.state_dict or ())
        self._record_schemes(model, weights)
        self._loading = PackedLoading(model, self.quantization_config, request)
        for name in (*weights, *self._loading.aliases):  # transformers compares tied tensors, so neither may be empty
            model.get_submodule(name).hold(weights[self._loading.aliases.get(name, name)].tensors())
        layers = (module for module in model.modules() if isinstance(module, QuantLayer))
        self._hooks = [layer.register_state_dict_post_hook(partial(_hide_names, TENSOR_NAMES)) for layer in layers]
        if self._made_dense:
            self._hooks.append(model.register_state_dict_post_hook(partial(_hide_names, list(self._made_dense))))
        if self.foreign.quantizes_activations:
            self._loading.reasons |= dict.fromkeys(weights, _WEIGHTS_ALONE)

    def _read(self, model: PreTrainedModel, request: Request) -> tuple[Request, Mapping[str, QuantWeight]]:
        """Returns the packed weights by layer, after a request whose state dict has a native checkpoint's headers."""
        index = dict(request.state_dict or native.read_index(request.files))
        tensors = request.state_dict or _map_tensors(request.files)
        reading = Reading(model, self.foreign, tensors, request.key_mapping)
        dense = {key: tensor for key, tensor in index.items() if key not in reading.used}
        packed = native_index(reading.weights, reading.layouts)
        self._made_dense = reading.dense
        packed |= {name: tensor.to("meta") for name, tensor in reading.dense.items()}
        ignore_unexpected(model, _endings_of_used_tensors(reading))
        return conversions.with_joined_index(model, request, dense, packed), reading.weights

    def _check_skip(self, packed_layers: Collection[str]) -> None:
        for pattern in self._skip:
            if name := next((name for name in packed_layers if matches(name, pattern)), None):
                raise ValueError(
                    f"skip has {pattern!r}, but the checkpoint is already quantized, and {name} is packed in it. "
                    "Leave skip out, or quantize the original model."
                )

    def _record_schemes(self, model: PreTrainedModel, weights: Mapping[str, QuantWeight]) -> None:
        """Replaces the other library's settings in the model's config with ours, which list every scheme in use."""
        config = self.quantization_config
        usual = Scheme(config.bits, config.group_size, config.symmetric, config.codebook)
        if {usual.codebook, *(weight.codebook for weight in weights.values())} != {UNIFORM}:
            usual = Counter(_scheme_in_config(weight, usual) for weight in weights.values()).most_common(1)[0][0]
            config.__dict__.update(asdict(usual))
        config.overrides = _overrides_for(weights, usual) or None
        vars(model.config.get_text_config(decoder=True)).pop("quantization_config", None)
        model.config.quantization_config = config

    def _process_model_after_weight_loading(
        self, model: PreTrainedModel, *args: object, **kwargs: object
    ) -> PreTrainedModel:
        while self._hooks:
            self._hooks.pop().remove()
        while self._made_dense:
            name, values = self._made_dense.popitem()
            holder, _, leaf = name.rpartition(".")
            model.get_submodule(holder).register_parameter(leaf, nn.Parameter(values))
        return super()._process_model_after_weight_loading(model, *args, **kwargs)


def _config_for(foreign: Foreign, passed: QuantConfig) -> QuantConfig:
    """Our config for the checkpoint. Raises if `passed` contradicts it, apart from `skip`, which can be judged
    only once the layers are known."""
    if passed.method not in ("auto", IMPORTED, foreign.format):
        raise ValueError(
            f"method={passed.method!r} was passed, but the checkpoint is already quantized, as {foreign.format}. "
            "Leave method out, or quantize the original model."
        )
    saved = QuantConfig(method=IMPORTED, codebook=foreign.codebook, **foreign.roundings[0]._asdict())
    return merge_configs(saved, without_options(passed, "method", "skip"))


def native_index(weights: Mapping[str, QuantWeight], layouts: Mapping[str, StackLayout]) -> dict[str, Tensor]:
    """Returns the headers that a native checkpoint would have for these layers, some of which are stacks."""
    index = {f"{name}.layout": torch.tensor(layout, dtype=torch.int32) for name, layout in layouts.items()}
    for name, weight in weights.items():
        index[f"{name}.weight"] = describe(weight, weight.tensors(), version=2)
        index |= {f"{name}.{leaf}": tensor for leaf, tensor in weight.to("meta").tensors().items()}
    return index


def _map_tensors(files: Sequence[str]) -> dict[str, Tensor]:
    """All the files' tensors. They are mapped into memory, and not read."""
    return {key: tensor for file in files for key, tensor in load_state_dict(file).items()}


def _untie_if_half_packed(model: PreTrainedModel, packed_layers: Collection[str], stored: Collection[str]) -> None:
    """If the checkpoint holds both of a tied pair, and only one of them is packed, tying them would lose one."""
    for names in tied_names(model).values():
        is_packed = {name.removesuffix(".weight") in packed_layers for name in names if name in stored}
        if len(is_packed) > 1:
            for config in (model.config, model.config.get_text_config(decoder=True)):
                config.tie_word_embeddings = False


def _scheme_in_config(weight: QuantWeight, usual: Scheme) -> Scheme:
    """Returns `usual` if the weight has it. Otherwise the group size is the codebook's own, even for a short row."""
    if weight.scheme == usual.fitted(weight.in_features):
        return usual
    return replace(weight.scheme, group_size=CODEBOOKS[weight.codebook].group_size or weight.group_size)


def _overrides_for(weights: Mapping[str, QuantWeight], usual: Scheme) -> dict[str, dict[str, int | str]]:
    """The `overrides` for the layers whose scheme is not the usual one. Layers whose names differ only in their
    numbers share one pattern, if they all have the same scheme."""
    alike: dict[str, dict[str, Scheme]] = defaultdict(dict)
    for name, weight in weights.items():
        alike[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)][name] = _scheme_in_config(weight, usual)
    overrides: dict[str, Scheme] = {}
    for pattern, schemes in alike.items():
        if len(set(schemes.values())) == 1:
            overrides[pattern] = next(iter(schemes.values()))
        else:
            overrides |= schemes
    return {pattern: asdict(scheme) for pattern, scheme in overrides.items() if scheme != usual}


def _endings_of_used_tensors(reading: Reading) -> set[str]:
    """The ends of the names under which the loader would report the tensors that we have read.

    It renames them first, so whole names would not match. Some releases also take an expert's `weight_scale` for
    its `weight`, and call it `<stack>_scale`.
    """
    endings = {".".join(key.split(".")[-2:]) for key in reading.used}
    stacks = {stack_name(name).rpartition(".")[2] for name in reading.layouts}
    leaves = [leaf for leaf in reading.importer.tensors if leaf.startswith("weight")]
    renamed = {stack + leaf.removeprefix("weight") for stack in stacks for leaf in leaves}
    return {*endings, *renamed, *reading.dense, *reading.importer.ignored_tensors}


def _hide_names(
    names: Collection[str], module: nn.Module, state_dict: dict[str, Tensor], prefix: str, metadata: object
) -> None:
    """Keeps the loader from filling our tensors. Some in the files have the same names, with another meaning."""
    for name in names:
        state_dict.pop(prefix + name, None)
