"""Peak memory to calibrate with GPTQ, for each number of samples. Linux only."""

import argparse
from multiprocessing.connection import Connection

import torch
from loading import watch
from measure import LARGE, header, machine, row
from transformers import AutoConfig, AutoModelForCausalLM

from hf_quant_plugin import QuantConfig, report


def calibrate(result: Connection, name: str, samples: int, layers: int | None) -> None:
    config = AutoConfig.from_pretrained(name, **({"num_hidden_layers": layers} if layers else {}))
    ids = torch.randint(config.vocab_size, (samples, 512), generator=torch.Generator().manual_seed(0))
    options = QuantConfig(method="gptq", calibration=ids, calibration_samples=samples)
    result.send([report(AutoModelForCausalLM.from_pretrained(name, config=config, quantization_config=options)).bytes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--samples", type=int, nargs="+", default=[4, 40])
    parser.add_argument("--layers", type=int, help="keep only the first blocks")
    args = parser.parse_args()

    print(machine(), args)
    header("samples", "packed GB", "peak anonymous GB", "peak RSS GB")
    for samples in args.samples:
        row(samples, *(size / 1e9 for size in watch(calibrate, args.model, samples, args.layers)))


if __name__ == "__main__":
    main()
