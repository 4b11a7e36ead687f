"""Places a model where `device_map` asked, after calibration has had it on the CPU."""

from typing import Any

import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_balanced_memory, offload_state_dict

from ..nn.layer import QuantLayer


def place(model: Any, device_map: Any, max_memory: Any, offload_folder: Any) -> None:
    if isinstance(device_map, str):
        options = {"no_split_module_classes": list(model._no_split_modules or ())}
        if device_map != "sequential":
            max_memory = get_balanced_memory(model, max_memory, low_zero=device_map == "balanced_low_0", **options)
        device_map = infer_auto_device_map(model, max_memory, **options)
    places = {str(device) for device in device_map.values()}
    if len(places) == 1 and places != {"disk"}:
        model.to(torch.device(next(iter(device_map.values()))))
        return
    runs_on_cpu = places <= {"cpu", "disk"}
    leaving = tuple(f"{name}.".lstrip(".") for name, to in device_map.items() if not (runs_on_cpu and str(to) == "cpu"))
    for name, layer in model.named_modules():
        if isinstance(layer, QuantLayer) and f"{name}.".startswith(leaving):
            # accelerate moves tensors behind the layer's back, and takes offloaded ones from the state dict.
            layer.swap_data(layer.stored().tensors())
    on_disk = tuple(f"{name}.".lstrip(".") for name, to in device_map.items() if to == "disk")
    if on_disk and offload_folder is not None:
        # Left to itself, accelerate writes nothing for the name "", or where an earlier model has left an index.
        offload_state_dict(offload_folder, {k: v for k, v in model.state_dict().items() if f"{k}.".startswith(on_disk)})
    dispatch_model(model, device_map, offload_dir=offload_folder, skip_keys=model._skip_keys_device_placement)
