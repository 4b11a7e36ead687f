import json
import os
from pathlib import Path

import pytest
from support.models import run_python

TARGETS = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_120", "gfx942", "gfx1100")


@pytest.mark.parametrize("which", ["default", pytest.param("all", marks=pytest.mark.slow)])
def test_the_kernels_compile_for_seven_gpus_and_spill_no_register(which):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_ahead.py")
    lines = run_python(script, which, env={**os.environ, "TRITON_INTERPRET": "0"}).splitlines()
    binaries = [json.loads(line) for line in lines if line.startswith("{")]
    every = {(f"{kernel}_kernel", target) for kernel in ("gemv", "dot", "finish", "dense") for target in TARGETS}
    without_tensor_cores = {("dot_kernel", "sm_75"), ("finish_kernel", "sm_75")}
    assert {(each["kernel"], each["target"]) for each in binaries} == every - without_tensor_cores
    # 64 KB of shared memory is the least that any of these gives a program.
    assert not [each for each in binaries if each["spilled"] or each["shared"] > 65536]
    if which == "default":  # so that three programs fit in a processor's registers
        gemvs = [each for each in binaries if each["kernel"] == "gemv_kernel" and each["target"].startswith("sm")]
        assert max(each["registers"] for each in gemvs) <= 168
