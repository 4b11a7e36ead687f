import json
import os
from pathlib import Path

import pytest
from support.models import run_python


@pytest.mark.parametrize("which", ["default", pytest.param("all", marks=pytest.mark.slow)])
def test_the_kernels_compile_for_three_gpus_and_spill_no_register(which):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_ahead.py")
    lines = run_python(script, which, env={**os.environ, "TRITON_INTERPRET": "0"}).splitlines()
    binaries = [json.loads(line) for line in lines if line.startswith("{")]
    assert {(each["kernel"], each["target"]) for each in binaries} == {
        (f"{kernel}_kernel", target)
        for kernel in ("gemv", "dot", "finish", "dense")
        for target in ("sm_80", "sm_90", "gfx942")
    }
    # 64 KB of shared memory is the least that any of these, or a consumer card, gives a program.
    assert not [each for each in binaries if each["spilled"] or each["shared"] > 65536]
