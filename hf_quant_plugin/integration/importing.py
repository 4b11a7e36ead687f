"""Loads another library's checkpoint.

Its packed layers are read into our weights first. The load then goes on as for a checkpoint of our own,
except that transformers sees only the dense tensors.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from ..compat import loader
from ..config import IMPORTED, QuantConfig, matches, merge_configs
from ..formats import native
from ..formats.foreign import Foreign
from ..nn.layer import QuantLayer
from ..structure.stacks import stack_name
from ..tensor.weight import TENSOR_NAMES, QuantWeight, Scheme
from . import conversions, registration
from .loading import Loading
from .quantizer import Quantizer
from .reading import Reading


def _config_for(foreign: Foreign, passed: QuantConfig) -> QuantConfig:
    """Raises if `passed` contradicts the checkpoint. Its `skip` can be judged only once the layers are known."""
    passed = copy.copy(passed)
    passed.skip, passed._given = (), passed._given - {"skip"}
    if passed.method not in ("auto", IMPORTED, foreign.format):
        raise ValueError(
            f"method={passed.method!r} was passed, but the checkpoint is already quantized, as {foreign.format}. "
            "Leave method out, or quantize the original model."
        )
    passed.method = "auto"
    saved = QuantConfig(method=IMPORTED, bits=foreign.bits, group_size=foreign.group_size, symmetric=foreign.symmetric)
    return merge_configs(saved, passed)


def _overrides(weights: Mapping[str, QuantWeight], usual: Scheme) -> dict[str, dict[str, Any]]:
    """The layers with another scheme, as one pattern where all that differ only in their numbers agree."""
    alike: dict[str, dict[str, Scheme]] = defaultdict(dict)
    for name, weight in weights.items():
        is_usual = weight.scheme == usual.fitted(weight.in_features)
        alike[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)][name] = usual if is_usual else weight.scheme
    overrides: dict[str, Scheme] = {}
    for pattern, schemes in alike.items():
        overrides |= {pattern: next(iter(schemes.values()))} if len(set(schemes.values())) == 1 else schemes
    return {pattern: asdict(scheme) for pattern, scheme in overrides.items() if scheme != usual}


def _endings(reading: Reading) -> set[str]:
    """The loader renames the tensors that it leaves before it reports them. Some releases take an expert's
    `weight_scale` for its `weight`, and call it `<stack>_scale`."""
    endings = {".".join(key.split(".")[-2:]) for key in reading.used}
    stacks = {stack_name(name).rpartition(".")[2] for name in reading.layouts}
    return endings | {leaf.replace("weight_", f"{stack}_") for stack in stacks for leaf in reading.format.TENSORS}


def _hide_packed_tensors(layer: Any, state_dict: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """Some of the files' tensors have the same names as ours, with another meaning."""
    for name in TENSOR_NAMES:
        state_dict.pop(prefix + name, None)


class ImportingQuantizer(Quantizer):
    def __init__(self, passed: QuantConfig, foreign: Foreign) -> None:
        super().__init__(_config_for(foreign, passed), pre_quantized=True)
        self.foreign, self._skip = foreign, passed.skip
        self._hooks: list[Any] = []

    def update_device_map(self, device_map: Any, *args: Any, **kwargs: Any) -> None:
        """Layers are converted on the CPU, and the model is placed afterwards."""
        self._device_map = device_map

    def _process_model_before_weight_loading(self, model: Any, *args: Any, **kwargs: Any) -> None:
        request = loader.current_request(kwargs.get("checkpoint_files"))
        if request.is_distributed:
            raise ValueError(
                f"A {self.foreign.format} checkpoint cannot be sharded as it loads. Load it in one process, call "
                "save_pretrained, and shard that."
            )
        with torch.device("cpu"):
            index = dict(request.state_dict or native.read_index(request.files))
            # These are mapped, not read.
            tensors = request.state_dict or {k: t for file in request.files for k, t in load_state_dict(file).items()}
            reading = Reading(model, self.foreign, tensors, request.key_mapping)
            dense = {key: tensor for key, tensor in index.items() if key not in reading.used}
            request = conversions.joined_index(model, request, dense, reading.index())
        self._settle_config(model, reading.weights, request.state_dict or ())
        self._loading = Loading(model, self.quantization_config, True, request)
        loader.ignore_unexpected(model, _endings(reading))
        for name, weight in reading.weights.items():
            model.get_submodule(name).hold(weight.tensors())
        layers = (module for module in model.modules() if isinstance(module, QuantLayer))
        self._hooks = [layer.register_state_dict_post_hook(_hide_packed_tensors) for layer in layers]

    def _settle_config(self, model: Any, weights: Mapping[str, QuantWeight], index: Collection[str]) -> None:
        for pattern in self._skip:
            if name := next((name for name in weights if matches(name, pattern)), None):
                raise ValueError(
                    f"skip has {pattern!r}, but the checkpoint is already quantized, and {name} is packed in it. "
                    "Leave skip out, or quantize the original model."
                )
        # Where only one of a tied pair is packed, tying them again would lose one.
        for names in loader.tied_names(model).values():
            if len({name.removesuffix(".weight") in weights for name in names if name in index}) > 1:
                for each in (model.config, model.config.get_text_config(decoder=True)):
                    each.tie_word_embeddings = False
        config = self.quantization_config
        config.overrides = _overrides(weights, Scheme(config.bits, config.group_size, config.symmetric)) or None
        vars(model.config.get_text_config(decoder=True)).pop("quantization_config", None)
        model.config.quantization_config = config

    def _process_model_after_weight_loading(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        while self._hooks:
            self._hooks.pop().remove()
        return super()._process_model_after_weight_loading(model, *args, **kwargs)


registration.register_importer(ImportingQuantizer)
