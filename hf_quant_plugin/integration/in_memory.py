"""`quantize`: packs a model that is already in memory, by the same steps as a load."""

import copy

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from ..compat.call import Request
from ..compat.ties import tied_names
from ..config import QuantConfig, needs_data
from ..nn.layer import QuantLayer
from . import checks
from .loading import StreamingLoading
from .plan import tied_groups
from .quantizer import Quantizer

_RUINED = (
    "The model is now partly quantized or rescaled, and must not be used or saved. Load or build it again. "
    "quantize stopped because of this"
)


def quantize(model: PreTrainedModel, config: QuantConfig) -> PreTrainedModel:
    """Quantizes a dense model in place, and returns it in eval mode.

    The options, the data and the weights are checked first, and a fault in them leaves the model as it was.
    After any later failure, the error says that the model is no longer whole.
    """
    _check_arguments(model, config)
    quantizer = Quantizer(config, pre_quantized=False)
    tensors = _tensors_as_saved(model)
    for name, tensor in tensors.items():
        checks.check_finite(name, tensor)
    loading = quantizer.start_loading(model, Request(state_dict=tensors))
    try:
        device = model.device
        model.eval().zero_grad()
        _take_own_configs(model)
        if isinstance(loading, StreamingLoading):
            for name in loading.pending:
                _store(model, loading.quantize(name, tensors.pop(name)))
        tensors.clear()
        if needs_data(loading.config):  # it runs on any accelerator, a block at a time
            model.cpu()
        vars(model).update(hf_quantizer=quantizer, is_quantized=True, quantization_method=config.quant_method)
        model.config.quantization_config = quantizer.quantization_config
        with torch.no_grad():
            quantizer.finish_loading(model)
        return model if model.device == device else model.to(device)
    except Exception as error:
        raise RuntimeError(f"{_RUINED}: {error}") from error
    except KeyboardInterrupt as interrupt:
        raise KeyboardInterrupt(f"{_RUINED}: an interrupt.") from interrupt


def _check_arguments(model: object, config: object) -> None:
    if not isinstance(config, QuantConfig):
        raise TypeError(f"config is {type(config).__name__}; it must be a QuantConfig.")
    if isinstance(model, nn.Module) and any(hasattr(each, "base_layer") for each in model.modules()):
        raise ValueError("This model has an adapter. Quantize model.merge_and_unload(), or the base before adding it.")
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is {type(model).__name__}; it must be a transformers model. Pass the one inside it.")
    if getattr(model, "hf_quantizer", None) or any(isinstance(each, QuantLayer) for each in model.modules()):
        raise ValueError("This model is already quantized. Call model.dequantize() first, or load the original.")
    devices = {each.device for each in model.parameters()}
    if (
        len(devices) > 1
        or model.device.type == "meta"
        or any(hasattr(each, "device_mesh") for each in model.parameters())
    ):
        raise ValueError(
            "This model is offloaded, sharded or spread over devices. Save it, and quantize it as it loads, with "
            "from_pretrained(..., quantization_config=config)."
        )


def _tensors_as_saved(model: PreTrainedModel) -> dict[str, Tensor]:
    """A checkpoint holds a tied weight once, under the embedding's name."""
    tensors = {name: each for name, each in model.state_dict().items() if isinstance(each, Tensor)}
    for owner, *others in tied_groups(model, tied_names(model)):
        for name in others:
            if model.get_submodule(name).weight is model.get_submodule(owner).weight:
                tensors.pop(f"{name}.weight", None)
    return tensors


def _take_own_configs(model: PreTrainedModel) -> None:
    """Another model may have been built from the same config, and must not come to be marked as quantized."""
    copies: dict[int, object] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PretrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)


def _store(model: PreTrainedModel, tensors: dict[str, Tensor]) -> None:
    layer = model.get_submodule(next(iter(tensors)).rpartition(".")[0])
    layer.hold({name.rpartition(".")[2]: tensor for name, tensor in tensors.items()})
