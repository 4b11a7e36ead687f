"""Sends CPU tensors through Triton's real compiler and launcher, to a driver that runs nothing.

It needs a process of its own, in which Triton's interpreter is off.
"""

import ctypes
import os
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.nvidia.driver import CudaDriver

from hf_quant_plugin.kernels import cpu
from hf_quant_plugin.kernels.triton import backend as gpu
from hf_quant_plugin.kernels.triton import check, loading


def install(folder):
    """Builds the stub in `folder`, and returns it. It passes for an H100."""
    library = Path(folder, "libcuda.so.1")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    stub = ctypes.CDLL(str(library))
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    driver = CudaDriver()
    driver.get_current_device = lambda: -1  # what get_device() says of a CPU tensor
    driver.get_current_stream = lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    gpu.cuda = loading.cuda = SimpleNamespace(
        current_device=driver.get_current_device,
        device=lambda index: nullcontext(),
        is_current_stream_capturing=lambda: False,
        get_device_properties=lambda index: SimpleNamespace(multi_processor_count=132, major=9, minor=0),
    )
    gpu.is_on_gpu = lambda tensor: tensor.is_cpu
    cpu.ISAS = ()
    for name in ("products", "rows"):  # the check still compiles each kernel, but has no results to compare
        solve = getattr(check._Probe, name)
        setattr(check._Probe, name, lambda probe, kernel, solve=solve: solve(probe, kernel)[:0])
    return stub
