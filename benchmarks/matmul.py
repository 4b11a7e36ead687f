"""The CPU kernel alone, at each bit width: all the matmuls of SmolLM2-1.7B's blocks, with random codes."""

import argparse
from functools import partial

import torch
from measure import best_times, header, machine, row

from hf_quant_plugin.kernels import cpu, ops
from hf_quant_plugin.kernels.resident import ResidentWeight
from hf_quant_plugin.tensor.packing import packed_words
from hf_quant_plugin.tensor.weight import QuantWeight

BLOCK = [(2048, 2048)] * 4 + [(8192, 2048)] * 2 + [(2048, 8192)]


def random_weight(out: int, in_: int, bits: int, group_size: int) -> ResidentWeight:
    groups = (out, -(-in_ // group_size))
    qweight = torch.randint(-(2**31), 2**31, (out, packed_words(in_, bits)), dtype=torch.int32)
    zero_point = torch.randint(256, groups, dtype=torch.uint8)
    return ops.to_resident(
        QuantWeight(qweight, torch.rand(groups).half(), zero_point, torch.ones(in_), in_, bits, group_size)
    )


def run(weights: list[ResidentWeight], inputs: dict[int, torch.Tensor], int8: bool) -> None:
    for weight in weights:
        ops.linear(inputs[weight.in_features], weight, None, int8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, nargs="+", default=range(1, 9))
    parser.add_argument("--rows", type=int, nargs="+", default=[1])
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--blocks", type=int, default=24)
    parser.add_argument("--exact", action="store_true", help="do not round activations")
    parser.add_argument("--isa", choices=cpu.ISAS, default=cpu.ISAS[0])
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    cpu.isa = cpu.ISAS.index(args.isa)

    widths = sorted({4, *args.bits})
    models = {b: [random_weight(*shape, b, args.group_size) for shape in BLOCK * args.blocks] for b in widths}
    print(machine(), args.isa)
    header("rows", "bits", "ms", "against 4 bits", "GB/s of weights", "G multiply-adds/s")
    for rows in args.rows:
        inputs = {size: torch.randn(rows, size, dtype=torch.bfloat16) for _, size in BLOCK}
        times = best_times({b: partial(run, models[b], inputs, not args.exact) for b in widths}, args.repeats)
        for bits, seconds in times.items():
            size = sum(tensor.nbytes for weight in models[bits] for tensor in weight.tensors().values())
            work = rows * args.blocks * sum(out * in_ for out, in_ in BLOCK)
            row(rows, bits, 1e3 * seconds, times[4] / seconds, size / seconds / 1e9, work / seconds / 1e9)


if __name__ == "__main__":
    main()
