"""Lists each back end that can run on each of this machine's devices."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ...kernels import backends, cpu, reference
from ...kernels.cpu import backend as c_kernel
from ...kernels.interface import Backend


@dataclass(frozen=True)
class Engine:
    device: torch.device
    hardware: str
    backend: Backend
    name: str
    dtype: torch.dtype  # of the inputs, and of the dense product
    is_default: bool  # a model on this device runs on it
    isa: int = 0  # see `cpu.isa`

    @contextmanager
    def selected(self) -> Iterator[None]:
        before, cpu.isa = cpu.isa, self.isa
        try:
            with torch.no_grad():
                yield
        finally:
            cpu.isa = before

    def wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)


def _accelerators() -> dict[str, torch.device]:
    """Returns the first device of each make, by its description."""
    if not torch.accelerator.is_available() or not (accelerator := torch.accelerator.current_accelerator()):
        return {}
    if accelerator.type not in ("cuda", "xpu"):
        return {accelerator.type: accelerator}
    found: dict[str, torch.device] = {}
    for index in range(torch.accelerator.device_count()):
        properties = torch.get_device_module(accelerator).get_device_properties(index)
        generation = f", capability {properties.major}.{properties.minor}" if accelerator.type == "cuda" else ""
        description = f"{properties.name}, {properties.total_memory / 1e9:.0f} GB{generation}"
        found.setdefault(description, torch.device(accelerator.type, index))
    return found


def _usual_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bf16 else torch.float16


def find_engines() -> tuple[list[Engine], list[str]]:
    """Returns the engines, those of accelerators first, and the reason for each that is missing."""
    processor = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    devices = {**_accelerators(), processor: torch.device("cpu")}
    engines, missing = [], []
    for hardware, device in devices.items():
        usable = []
        for backend in (each for each in backends.BACKENDS if each.device_type == device.type):
            if reason := backend.unavailable():
                missing.append(f"{device}: {reason}")
            elif backend is c_kernel.BACKEND:
                usable += [(backend, f"cpu-{name}", isa) for isa, name in enumerate(cpu.ISAS)]
            else:
                usable.append((backend, backend.name(device, None), 0))
        for place, (backend, name, isa) in enumerate(usable or [(reference.BACKEND, "torch", 0)]):
            engines.append(Engine(device, hardware, backend, name, _usual_dtype(device), not place, isa))
    return engines, missing
