"""The CPU kernel alone, for each width and codebook: all the matmuls of SmolLM2-1.7B's blocks, with random codes."""

import argparse
from functools import partial

import torch
from measure import best_times, header, machine, row

from hf_quant_plugin.kernels import cpu, ops
from hf_quant_plugin.kernels.resident import ResidentWeight
from hf_quant_plugin.tensor.codebooks import CODEBOOKS
from hf_quant_plugin.tensor.scheme import TRELLIS, UNIFORM, Scheme
from hf_quant_plugin.tensor.weight import blank_weight

BLOCK = [(2048, 2048)] * 4 + [(8192, 2048)] * 2 + [(2048, 8192)]


def random_weight(out: int, in_: int, scheme: Scheme) -> ResidentWeight:
    def fill(blank: torch.Tensor) -> torch.Tensor:
        if blank.is_floating_point():
            return (0.5 + torch.rand(blank.shape)).to(blank.dtype)
        low, high = (-(2**31), 2**31) if blank.dtype == torch.int32 else (100, 127)  # no scale is NaN or denormal
        return torch.randint(low, high, blank.shape, dtype=blank.dtype)

    blank = blank_weight(out, in_, scheme.fitted(in_), has_input_scale=scheme.codebook in (UNIFORM, TRELLIS))
    return ops.to_resident(blank.with_tensors({name: fill(tensor) for name, tensor in blank.tensors().items()}))


def run(weights: list[ResidentWeight], inputs: dict[int, torch.Tensor], int8: bool) -> None:
    for weight in weights:
        ops.linear(inputs[weight.in_features], weight, None, int8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, nargs="*", default=range(1, 9))
    parser.add_argument("--codebooks", nargs="+", choices=CODEBOOKS, default=[])
    parser.add_argument("--trellis-bits", type=int, nargs="+", default=[])
    parser.add_argument("--rows", type=int, nargs="+", default=[1])
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--blocks", type=int, default=24)
    parser.add_argument("--exact", action="store_true", help="do not round activations")
    parser.add_argument("--isa", choices=cpu.ISAS, default=cpu.ISAS[0])
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    cpu.isa = cpu.ISAS.index(args.isa)

    schemes = {f"{bits} bits": Scheme(bits, args.group_size) for bits in sorted({4, *args.bits})}
    for name in args.codebooks:
        codebook = CODEBOOKS[name]
        schemes[name] = Scheme(codebook.bits or 4, codebook.usual_group_size or args.group_size, codebook=name)
    schemes |= {f"trellis, {bits} bits": Scheme(bits, -1, codebook=TRELLIS) for bits in args.trellis_bits}
    models = {name: [random_weight(*shape, each) for shape in BLOCK * args.blocks] for name, each in schemes.items()}
    print(machine(), args.isa)
    header("rows", "codes", "ms", "against 4 bits", "GB/s of weights", "G multiply-adds/s")
    for rows in args.rows:
        inputs = {size: torch.randn(rows, size, dtype=torch.bfloat16) for _, size in BLOCK}
        jobs = {name: partial(run, weights, inputs, not args.exact) for name, weights in models.items()}
        times = best_times(jobs, args.repeats)
        for name, seconds in times.items():
            size = sum(tensor.nbytes for weight in models[name] for tensor in weight.tensors().values())
            work = rows * args.blocks * sum(out * in_ for out, in_ in BLOCK)
            row(rows, name, 1e3 * seconds, times["4 bits"] / seconds, size / seconds / 1e9, work / seconds / 1e9)


if __name__ == "__main__":
    main()
