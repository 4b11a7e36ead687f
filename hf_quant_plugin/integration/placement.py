"""Places a model where `device_map` asked, after it has been loaded and packed on the CPU."""

from collections.abc import Iterable, Mapping

import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_balanced_memory, get_max_memory, offload_state_dict
from accelerate.utils.memory import clear_device_cache
from transformers import PreTrainedModel

from ..compat.call import Request, require_call
from ..nn.layer import QuantLayer
from .sizing import RUNNING_BYTES, leave_room

# The device of each module, by its name; or a strategy, such as "auto".
_Devices = Mapping[str, str | int | torch.device]
DeviceMap = _Devices | str


def check_can_place(device_map: DeviceMap | None) -> None:
    """Raises, before any work is done, if `place` would need arguments of `from_pretrained` that it cannot read."""
    if isinstance(device_map, str) or (isinstance(device_map, Mapping) and "disk" in device_map.values()):
        require_call()


def place(model: PreTrainedModel, device_map: DeviceMap, request: Request) -> None:
    devices = _infer_devices(model, device_map, request) if isinstance(device_map, str) else device_map
    places = {str(device) for device in devices.values()}
    if len(places) == 1 and places != {"disk"}:
        model.to(torch.device(next(iter(devices.values()))))
        return

    runs_on_cpu = places <= {"cpu", "disk"}
    moving = _prefixes(name for name, device in devices.items() if not (runs_on_cpu and str(device) == "cpu"))
    for name, layer in model.named_modules():
        if isinstance(layer, QuantLayer) and f"{name}.".startswith(moving):
            # accelerate moves tensors without telling the layer, and takes offloaded ones from the state dict.
            layer.swap_data(layer.stored().tensors())

    on_disk = _prefixes(name for name, device in devices.items() if device == "disk")
    if on_disk and request.offload_folder is not None:
        # Left to itself, accelerate writes nothing for the name "", or where an earlier model has left an index.
        tensors = {name: tensor for name, tensor in model.state_dict().items() if f"{name}.".startswith(on_disk)}
        offload_state_dict(request.offload_folder, tensors)
    dispatch_model(model, devices, offload_dir=request.offload_folder, skip_keys=model._skip_keys_device_placement)


def _infer_devices(model: PreTrainedModel, strategy: str, request: Request) -> _Devices:
    options = {"no_split_module_classes": list(model._no_split_modules or ())}
    clear_device_cache()  # what the calibration left cached would count as taken
    if strategy == "sequential":
        max_memory = get_max_memory(request.max_memory)
    else:
        max_memory = get_balanced_memory(model, request.max_memory, low_zero=strategy == "balanced_low_0", **options)
    return infer_auto_device_map(model, leave_room(max_memory, RUNNING_BYTES), **options)


def _prefixes(module_names: Iterable[str]) -> tuple[str, ...]:
    """What the names within these modules start with. The name "" is the whole model."""
    return tuple(f"{name}." if name else "" for name in module_names)
