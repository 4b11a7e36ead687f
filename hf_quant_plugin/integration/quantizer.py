"""The `HfQuantizer`: it only wires transformers' hooks to the rest of the package.

Hooks take `*args, **kwargs`, since their signatures change between releases.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer

from .. import fusion
from ..compat import loader
from ..config import QuantConfig, as_saved, needs_data, resolve_defaults
from ..nn.convert import dequantize_layers
from ..nn.layer import QuantLayer
from ..tensor.weight import TENSOR_NAMES
from . import distributed, instructions, parallel, peft, registration, remote_code
from .checks import check_limits
from .loading import Loading
from .placement import place
from .spill import spilled_state_dict


class Quantizer(HfQuantizer):
    quantization_config: QuantConfig
    requires_calibration = False
    requires_parameters_quantization = True

    def __init__(self, quantization_config: QuantConfig, **kwargs: Any) -> None:
        super().__init__(resolve_defaults(quantization_config, kwargs.get("pre_quantized", True)), **kwargs)
        self.reasons: dict[str, str] = {}  # why a layer is dense, or was not fully calibrated
        self._write_counts: dict[str, int] = {}
        self._loading: Any = None
        self._device_map: Any = None

    # Before the model is built. Which of these two hooks runs depends on the release.

    def update_attn_implementation(self, config: Any, *args: Any, **kwargs: Any) -> Any:
        check_limits(config)
        registration.remove_notice(config)
        return config

    update_tp_plan = update_attn_implementation

    def update_device_map(self, device_map: Any, *args: Any, **kwargs: Any) -> Any:
        """Calibration wants the dense model on the CPU, where it is only mapped. It is placed once it is packed,
        and so is a model that is to be sharded."""
        calibrates = not self.pre_quantized and needs_data(self.quantization_config)
        if not calibrates and not distributed.is_requested():
            return device_map
        self._device_map = device_map
        return None

    # Loading.

    def _process_model_before_weight_loading(self, model: Any, *args: Any, **kwargs: Any) -> None:
        request = loader.current_request(kwargs.get("checkpoint_files"))
        if request.is_distributed:
            parallel.prepare(model)
        self._loading = Loading(model, self.quantization_config, self.pre_quantized, request)

    def param_needs_quantization(self, model: Any, param_name: str, *args: Any, **kwargs: Any) -> bool:
        return self._loading is not None and param_name in self._loading.pending

    def param_element_size(self, model: Any, param_name: str, param: Tensor, *args: Any, **kwargs: Any) -> float:
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        scheme = self._loading.pending[param_name]
        return scheme.bits / 8 + 3 / scheme.group_size

    def get_quantize_ops(self, *args: Any, **kwargs: Any) -> loader.QuantizeOp:
        return loader.QuantizeOp(self._loading.quantize, self._loading.names_of)

    def _process_model_after_weight_loading(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        loading, self._loading = self._loading, None
        loader.after_loading(model, loading.dtype)
        loading.finish()
        self.reasons = loading.reasons
        self._write_counts = loading.write_counts
        if loading.request.is_distributed:
            parallel.distribute(model, self._device_map)
        elif self._device_map is not None:
            place(model, self._device_map, loading.request.max_memory, loading.request.offload_folder)
        if self.quantization_config.scale_only:
            self.remove_quantization_config(model)
            return model
        model.config.quantization_config = self.quantization_config = as_saved(self.quantization_config)
        registration.add_notice(model.config)
        instructions.attach(model)
        peft.attach(model)
        if self.quantization_config.fuse and not loading.request.is_distributed:
            fusion.fuse(model)
        return model

    # Loading, on transformers 4 only.

    def create_quantized_param(self, model: Any, value: Tensor, name: str, device: Any, *args: Any, **kw: Any) -> None:
        tensors = self._loading.quantize(name, value.to(device))
        layer = next(iter(tensors)).rpartition(".")[0]
        model.get_submodule(layer).hold({k.rpartition(".")[2]: v for k, v in tensors.items()})

    def update_expected_keys(self, model: Any, expected_keys: list[str], *args: Any, **kwargs: Any) -> list[str]:
        if self.pre_quantized:
            loader.keep_stored_dtypes(model)
        return expected_keys

    def update_missing_keys(self, model: Any, missing_keys: list[str], *args: Any, **kwargs: Any) -> list[str]:
        return [name for name in missing_keys if name not in self._loading.alias_tensors]

    # Using the model.

    def get_state_dict_and_metadata(self, model: Any, *args: Any, **kwargs: Any) -> tuple[dict[str, Tensor], Any]:
        """The state dict, with each packed weight once and its descriptor beside it."""
        tensors, saved = spilled_state_dict(model), set()
        layers = [pair for pair in model.named_modules(remove_duplicate=False) if isinstance(pair[1], QuantLayer)]
        if any(layer.quant.gain != 1 for _, layer in layers):
            remote_code.check_no_dense_rescale(model, self._write_counts)
        for name, layer in sorted(layers, key=lambda pair: not isinstance(pair[1], torch.nn.Embedding)):
            if id(layer.quant) in saved:
                for each in TENSOR_NAMES:
                    tensors.pop(f"{name}.{each}", None)
            else:
                saved.add(id(layer.quant))
                tensors[f"{name}.weight"] = layer.descriptor()
        return tensors, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any) -> Any:
        dequantize_layers(model, dtype)
        fusion.unfuse(model)
        loader.restore_dense_ties(model)
        self.remove_quantization_config(model)
        registration.remove_notice(model.config)
        instructions.detach(model)
        peft.detach(model)
        return model if dtype is None else model.to(dtype)

    def is_serializable(self, safe_serialization: bool | None = True, *args: Any, **kwargs: Any) -> bool:
        if safe_serialization is False:
            raise ValueError("A quantized model is saved as safetensors only. Leave out safe_serialization=False.")
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


registration.register(Quantizer)
distributed.register()
peft.register()
