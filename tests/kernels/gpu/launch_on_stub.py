"""Launches through Triton's real launcher, and checks what reaches the driver. See test_launches.py."""

import ctypes
import sys

import torch
from support import stub_driver
from support.oracle import random_weight

from hf_quant_plugin.kernels import ops

stub = stub_driver.install(sys.argv[1])
launches, queries, kept_count = (
    ctypes.c_int.in_dll(stub, name) for name in ("launches", "pointer_queries", "kept_count")
)
w, index = ops.to_resident(random_weight(24, 64, 4, 64)), torch.tensor([3, 1])
x, bias = torch.randn(1, 64).half(), torch.randn(24).half()
jobs = [lambda: ops.gated_linear(x.repeat(8, 1), w, w, None, None, "silu", False), lambda: ops.rows(w, index)]
for job in (*jobs, lambda: ops.linear(x, w, bias, False)):
    job()  # the checks pass tensors
assert queries.value
queries.value = launches.value = 0
for job in jobs:
    job()
kept_count.value = 9
y = ops.linear(x, w, bias, False)
assert (queries.value, launches.value) == (0, 4)

addresses = [each.data_ptr() % 2**32 for each in (x, w.qweight, w.scale, w.zero_point, w.input_scale, bias, y)]
one = 0x3F800000  # the gain, as fp32
assert list((ctypes.c_uint32 * 9).in_dll(stub, "kept")) == [*addresses[:6], 24, one, addresses[6]]
assert list((ctypes.c_uint32 * 3).in_dll(stub, "kept_grid")) == [3, 1, 1]
print("launched")
