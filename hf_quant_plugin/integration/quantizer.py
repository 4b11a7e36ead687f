"""The `HfQuantizer`. It only connects transformers' hooks to the rest of the package.

Hooks take `*args, **kwargs`, since their signatures change between releases.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer

from .. import fusion
from ..cache import install as cache
from ..compat import loader, patches
from ..compat.call import Request, current_request
from ..compat.ties import restore_dense_ties
from ..config import QuantConfig, as_saved, format_version, needs_data, resolve_defaults
from ..methods.widths import bytes_per_value
from ..nn.convert import dequantize_layers
from ..nn.layer import QuantLayer
from ..nn.state_dict import describe_layer
from ..tensor.weight import TENSOR_NAMES
from . import instructions, inventory, parallel, peft, registration, remote_code, side_files, sizing
from .export_format import resolve_options
from .limits import check_limits
from .loading import Loading, NativeLoading, StreamingLoading, start_quantizing
from .max_size import fit_size
from .placement import DeviceMap, check_can_place, place
from .spill import spilled_state_dict


class Quantizer(HfQuantizer):
    quantization_config: QuantConfig
    requires_calibration = False  # True would forbid quantizing on load
    requires_parameters_quantization = True

    _loading: Loading  # exists only while the model loads, as it refers to the model

    def __init__(self, quantization_config: QuantConfig, **kwargs: object) -> None:
        if kwargs.get("pre_quantized", True):
            super().__init__(resolve_defaults(quantization_config, pre_quantized=True), **kwargs)
        else:
            super().__init__(resolve_options(quantization_config), **kwargs)
        self.gguf_template: str | None = self.quantization_config.export_template  # for `export`
        self.reasons: dict[str, str] = {}  # why a layer is dense, or was not fully calibrated
        self.write_counts_at_load: dict[str, int] = {}  # see `remote_code.write_counts`
        self.source_options: dict[str, str | bool] = {}  # for finding the tokenizer and other files later
        self._saved_counts: object = None  # of the checkpoint's tensors, if its config has them
        self._deferred_device_map: DeviceMap | None = None

    # Before the model is built.

    def update_attn_implementation(self, config: PretrainedConfig, *args: object, **kwargs: object) -> PretrainedConfig:
        """This hook is used only because it is the last to see the config before the model is built."""
        check_limits(vars(config))
        if (counts := inventory.take(config)) is not None:  # a release may call this under both of its names
            self._saved_counts = counts
        registration.remove_notice(config)
        return config

    update_tp_plan = update_attn_implementation  # earlier releases call this hook in its place

    def update_device_map(self, device_map: DeviceMap | None, *args: object, **kwargs: object) -> DeviceMap | None:
        """Keeps the device map for later if the model has to be loaded on the CPU first."""
        if not self._loads_on_the_cpu():
            return device_map
        check_can_place(device_map)
        self._deferred_device_map = device_map
        return None

    def _loads_on_the_cpu(self) -> bool:
        """Calibration wants the dense model there, where it is only mapped. A model is also packed there before it
        is sharded."""
        calibrates = not self.pre_quantized and needs_data(self.quantization_config)
        return calibrates or current_request().is_distributed

    # Loading.

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, *args: object, checkpoint_files: Sequence[str] | None = None, **kwargs: object
    ) -> None:
        request = current_request(checkpoint_files)
        parallel.prepare(model, request)
        self.start_loading(model, request)

    def start_loading(self, model: PreTrainedModel, request: Request) -> Loading:
        if self.pre_quantized:
            self._loading = NativeLoading(model, self.quantization_config, request, self._saved_counts)
        else:
            self.quantization_config = fit_size(model, self.quantization_config)
            self._loading = start_quantizing(model, self.quantization_config, request)
        return self._loading

    @property
    def _streaming(self) -> StreamingLoading | None:
        """The load in progress, if it packs weights as they arrive."""
        loading = vars(self).get("_loading")
        return loading if isinstance(loading, StreamingLoading) else None

    def param_needs_quantization(self, model: nn.Module, param_name: str, *args: object, **kwargs: object) -> bool:
        return self._streaming is not None and param_name in self._streaming.pending

    def param_element_size(
        self, model: nn.Module, param_name: str, param: Tensor, *args: object, **kwargs: object
    ) -> float:
        """About the bytes that one value will take, for `device_map="auto"`."""
        if self._streaming is None or param_name not in self._streaming.pending:
            return param.element_size()
        return bytes_per_value(self._streaming.pending[param_name])

    def adjust_max_memory(self, max_memory: sizing.MaxMemory, *args: object, **kwargs: object) -> sizing.MaxMemory:
        loading = self._streaming
        rounding = sizing.rounding_bytes(loading.dense[name] for name in loading.pending) if loading else 0
        return sizing.leave_room(max_memory, max(rounding, sizing.RUNNING_BYTES))

    def get_quantize_ops(self, *args: object, **kwargs: object) -> loader.QuantizeOp | None:
        if self._streaming is None:
            return None
        return loader.QuantizeOp(self._streaming.quantize, self._streaming.all_names)

    def _process_model_after_weight_loading(
        self, model: PreTrainedModel, *args: object, **kwargs: object
    ) -> PreTrainedModel:
        loader.finish_on_version_4(model, self._loading.dtype)
        return self.finish_loading(model)

    def finish_loading(self, model: PreTrainedModel) -> PreTrainedModel:
        loading = self._loading
        del self._loading
        request = loading.request
        loading.finish()
        self.reasons = loading.reasons
        self.write_counts_at_load = loading.write_counts
        self.source_options = side_files.source_options(request)
        if (device_map := self._deferred_device_map) is not None:
            if request.is_distributed:
                parallel.distribute(model, device_map)
            else:
                place(model, device_map, request)
        if self.quantization_config.scale_only:
            self.remove_quantization_config(model)
            return model
        model.config.quantization_config = self.quantization_config = as_saved(self.quantization_config)
        registration.add_notice(model.config)
        instructions.attach(model)
        peft.attach(model)
        if self.quantization_config.fuse and not request.is_distributed:
            fusion.fuse(model)
        if self.quantization_config.kv_bits or (model.device.type == "cpu" and fusion.has_fused_attention(model)):
            cache.attach(model, self.quantization_config.kv_bits)
        return model

    # Loading, on transformers 4 only.

    def create_quantized_param(
        self, model: PreTrainedModel, value: Tensor, name: str, device: str | int, *args: object, **kwargs: object
    ) -> None:
        assert self._streaming is not None  # or `param_needs_quantization` would have been False
        tensors = self._streaming.quantize(name, value.to(device))
        layer = next(iter(tensors)).rpartition(".")[0]
        model.get_submodule(layer).hold({key.rpartition(".")[2]: tensor for key, tensor in tensors.items()})

    def get_special_dtypes_update(self, *args: object, **kwargs: object) -> dict[str, object]:
        """Version 4's way to size a model for `device_map="auto"`."""
        return sizing.stand_in_dtypes(self._streaming.pending, self._streaming.dense) if self._streaming else {}

    def update_expected_keys(
        self, model: PreTrainedModel, expected_keys: list[str], *args: object, **kwargs: object
    ) -> list[str]:
        """This hook is used only because it runs just before the tensors are read."""
        if self.pre_quantized:
            loader.keep_stored_dtypes(model)
        return expected_keys

    def update_missing_keys(
        self, model: nn.Module, missing_keys: list[str], *args: object, **kwargs: object
    ) -> list[str]:
        return [name for name in missing_keys if name not in self._loading.alias_tensors]

    # Using the model.

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel, *args: object, **kwargs: object
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        """The state dict to save, with each packed weight once and its descriptor beside it."""
        patches.require("save_conversions")
        tensors = spilled_state_dict(model)
        modules = model.named_modules(remove_duplicate=False)
        layers = {name: module for name, module in modules if isinstance(module, QuantLayer)}
        if any(layer.quant.gain != 1 for layer in layers.values()):
            remote_code.check_no_dense_rescale(model, self.write_counts_at_load)
        saved = set()
        # Embeddings come first, so that a tied weight is saved under the embedding's name.
        for name in sorted(layers, key=lambda name: not isinstance(layers[name], nn.Embedding)):
            if id(layers[name].quant) in saved:
                for leaf in TENSOR_NAMES:
                    tensors.pop(f"{name}.{leaf}", None)
            else:
                saved.add(id(layers[name].quant))
                tensors[f"{name}.weight"] = describe_layer(layers[name], format_version(self.quantization_config))
        inventory.record(model.config, self.quantization_config, tensors)  # the config is written after this
        return tensors, {}

    def dequantize(
        self, model: PreTrainedModel, dtype: torch.dtype | None = None, *args: object, **kwargs: object
    ) -> PreTrainedModel:
        dequantize_layers(model, dtype)
        fusion.unfuse(model)
        cache.detach(model)
        restore_dense_ties(model)
        self.remove_quantization_config(model)
        registration.remove_notice(model.config)
        instructions.detach(model)
        peft.detach(model)
        return model if dtype is None else model.to(dtype)

    def is_serializable(self, safe_serialization: bool | None = True, *args: object, **kwargs: object) -> bool:
        if safe_serialization is False:
            raise ValueError("A quantized model is saved as safetensors only. Leave out safe_serialization=False.")
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
