"""Trellis codes beside uniform 4 bits: seconds to quantize without data, and tokens a second."""

import argparse
import inspect
import time
from functools import partial

from measure import LARGE, decode_and_prefill, generate, header, machine, row
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_quant_plugin import QuantConfig

UNIFORM = "uniform, 4 bits"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 3, 2])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    configs = {UNIFORM: QuantConfig()}
    configs |= {f"trellis, {bits} bits": QuantConfig(codebook="trellis", bits=bits) for bits in args.bits}
    AutoModelForCausalLM.from_pretrained(args.model, dtype="auto").model.float()  # reads the file into the page cache
    models, seconds = {}, {}
    for name, config in configs.items():
        start = time.perf_counter()
        models[name] = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto", quantization_config=config)
        seconds[name] = time.perf_counter() - start

    text = AutoTokenizer.from_pretrained(args.model)(inspect.getsource(argparse), verbose=False).input_ids
    runners = {name: partial(generate, model) for name, model in models.items()}
    decode, prefill = decode_and_prefill(runners, text, args.repeats)
    print(machine())
    header("codes", "seconds to quantize", "decode, tokens/s", "prefill, tokens/s")
    for name in models:
        row(name, *(f"{each[name]:.3g} ({each[name] / each[UNIFORM]:.2f}x)" for each in (seconds, decode, prefill)))


if __name__ == "__main__":
    main()
