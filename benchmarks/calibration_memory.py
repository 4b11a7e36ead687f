"""Time and peak memory to calibrate with GPTQ, for each codebook and number of samples. Linux only."""

import argparse
import time
from multiprocessing.connection import Connection

import torch
from loading import watch
from measure import LARGE, header, machine, row
from transformers import AutoConfig, AutoModelForCausalLM

from hf_quant_plugin import QuantConfig, report


def calibrate(result: Connection, name: str, samples: int, layers: int | None, codebook: str) -> None:
    config = AutoConfig.from_pretrained(name, **({"num_hidden_layers": layers} if layers else {}))
    ids = torch.randint(config.vocab_size, (samples, 512), generator=torch.Generator().manual_seed(0))
    options = QuantConfig(method="gptq", codebook=codebook, calibration=ids, calibration_samples=samples)
    start = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(name, config=config, quantization_config=options)
    result.send([time.perf_counter() - start, report(model).bytes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--samples", type=int, nargs="+", default=[4, 40])
    parser.add_argument("--layers", type=int, help="keep only the first blocks")
    parser.add_argument("--codebooks", nargs="+", default=["uniform"])
    args = parser.parse_args()

    print(machine(), args)
    header("codebook", "samples", "seconds", "packed GB", "peak anonymous GB", "peak RSS GB")
    for samples in args.samples:
        for codebook in args.codebooks:
            seconds, *sizes = watch(calibrate, args.model, samples, args.layers, codebook)
            row(codebook, samples, seconds, *(size / 1e9 for size in sizes))


if __name__ == "__main__":
    main()
