"""The host's time for a packed layer on a GPU, beside a tiny nn.Linear's on the CPU. Needs Triton and no GPU.

The calls go through Triton's real launcher, to a stub in place of NVIDIA's driver.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from measure import best_times, header, machine, row
from torch import Tensor, nn

from hf_quant_plugin.calibration.layers import install
from hf_quant_plugin.methods.sinq import sinq
from hf_quant_plugin.tensor.scheme import Scheme

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import stub_driver

CALLS, REPEATS, WIDTH = 1000, 100, 4096


def call_often(layer: nn.Module, x: Tensor) -> None:
    for _ in range(CALLS):
        layer(x)


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        stub_driver.install(folder)
    packed = nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.bfloat16).eval()
    install(packed, sinq(packed.weight, Scheme(4, 64)))
    jobs = {"nn.Linear, 8 x 8, fp32": partial(call_often, nn.Linear(8, 8, bias=False), torch.ones(1, 1, 8))}
    for rows, launches in ((1, "one launch"), (16, "two launches")):
        x = torch.ones(rows, 1, WIDTH, dtype=torch.bfloat16)
        jobs[f"4 bits, batch {rows}, {launches}"] = partial(call_often, packed, x)
    times = best_times(jobs, REPEATS)
    header("call", "us", "x nn.Linear")
    for name, time in times.items():
        row(name, 1e6 * time / CALLS, time / next(iter(times.values())))


if __name__ == "__main__":
    main()
