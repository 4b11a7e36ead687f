"""DDP, FSDP2, tensor parallelism and split calibration, on two gloo processes. The checks are in pair.py.

Many are one test, so that the processes start once however the suite is spread over workers.
PAIR_CHECKS, as words separated by commas, replaces the choice of checks with those named so.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import KINDS, quantize
from transformers import AutoConfig, AutoModelForCausalLM

from hf_quant_plugin.methods.sinq import sinq
from hf_quant_plugin.tensor.scheme import Scheme

HERE = Path(__file__).parent
ONE_OF_EACH = "ddp_trains,fsdp2_trains_as_one_process lora,one_process sinq,one_process gptq_dense"


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="needs gloo on `lo`, and no GPU")
@pytest.mark.parametrize("checks", [ONE_OF_EACH, pytest.param("", marks=pytest.mark.slow)], ids=["one of each", "all"])
def test_two_ranks_match_one_process(tiny, tmp_path, checks):
    folders = {"llama": tiny(), "tied": tiny(tie_word_embeddings=True), "mixtral": tiny("mixtral")}
    for name, folder in folders.items():
        (tmp_path / name).symlink_to(folder)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("phi3", **KINDS["olmo"])).save_pretrained(tmp_path / "phi3")
    quantize(tiny()).save_pretrained(tmp_path / "saved")

    path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    shared = {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with ExitStack() as stack, open(tmp_path / "log", "w") as log:
        processes = []
        for rank in "01":
            command = [sys.executable, HERE / "pair.py", rank, tmp_path, os.environ.get("PAIR_CHECKS", checks)]
            settings = {**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank}
            processes.append(stack.enter_context(subprocess.Popen(command, env=settings, stdout=log, stderr=log)))
            stack.callback(processes[-1].kill)
        codes = [process.wait(1200) for process in processes]

    results = [pair for file in tmp_path.glob("results-*") for pair in json.loads(file.read_text()).items()]
    failures = {name: result for name, result in results if not result.startswith(("passed", "skipped"))}
    if failures:
        pytest.fail("\n".join(f"{name}\n{result}" for name, result in failures.items()), pytrace=False)
    assert codes == [0, 0], (tmp_path / "log").read_text()[-5000:]
    assert any(result == "passed" for _, result in results)


@given(st.data(), st.integers(1, 8), st.integers(1, 70), st.booleans())
def test_any_run_of_a_weights_inputs_is_cut_out_exactly(data, bits, group_size, symmetric):
    weight = sinq(torch.randn(3, 70), Scheme(bits, group_size, symmetric))
    start = data.draw(st.integers(0, 69))
    stop = data.draw(st.integers(start + 1, 70))
    assert torch.equal(weight.columns(start, stop).dequantize(), weight.dequantize()[:, start:stop])
