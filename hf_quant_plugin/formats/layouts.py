"""Other libraries' formats, by name. exchange.py says what each module has."""

from types import ModuleType

from . import awq, compressed_tensors, gptq, hqq

LAYOUTS: dict[str, ModuleType] = {"compressed-tensors": compressed_tensors, "gptq": gptq, "awq": awq, "hqq": hqq}
