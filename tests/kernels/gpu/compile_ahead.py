"""Compiles variants for GPUs that are not here, and prints each binary's resources as a line of JSON.

It is a script because Triton cannot compile in a process where its interpreter is on. Its arguments are the targets,
and `all` to take every bit width and more.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import suppress

import torch
import triton
from triton.backends.compiler import GPUTarget

from hf_quant_plugin.kernels.triton import check, variants
from hf_quant_plugin.kernels.triton.binary import Binary
from hf_quant_plugin.tensor.codebooks import CODEBOOKS
from hf_quant_plugin.tensor.scheme import Scheme
from hf_quant_plugin.tensor.weight import blank_weight

TARGETS = {
    **{
        f"sm_{number}": (GPUTarget("cuda", number, 32), variants.Card.of(132, *divmod(number, 10), is_amd=False))
        for number in (75, 80, 86, 90, 120)
    },
    "gfx942": (GPUTarget("hip", "gfx942", 64), variants.Card.of(304, 9, 4, is_amd=True)),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), variants.Card.of(48, 11, 0, is_amd=True)),
}
BFLOAT, HALF = torch.bfloat16, torch.float16


def form(bits=4, group_size=64, in_=4096, **changes):
    return variants.Form(in_, bits, group_size, HALF, torch.uint8, True, False)._replace(**changes)


def codebook_form(name, in_=4096):
    codebook = CODEBOOKS[name]
    blank = blank_weight(8, in_, Scheme(codebook.bits or 4, codebook.group_size or 64, codebook=name), False)
    extra = tuple(variants.ExtraForm(leaf, tensor.dtype, tensor.shape[1]) for leaf, tensor in blank.extra.items())
    return variants.Form(in_, blank.bits, blank.group_size, blank.scale.dtype, None, False, False, name, extra)


def chosen(card, everything):
    def each_kernel(each, dtype=BFLOAT, rows=(16,)):
        """The kernels that the card would be given for those numbers of rows, for one row, and for a prompt."""
        products = (variants.for_products(dtype, (each,), (4096,), count, None, card) for count in (1, *rows))
        return [*filter(None, products), variants.dense(dtype, each, indexed=False)]

    yield from each_kernel(form(), rows=(16, 256))
    if not everything:
        return
    for name in ("affine", "nf4_nested", "fp8", "mxfp4", "nvfp4", "q2_k", "q4_k", "q6_k"):
        yield from each_kernel(codebook_form(name))
    for bits in (2, 3, 4):
        yield from each_kernel(form(bits, 4096, zero_point=None, has_input_scale=False, codebook="trellis"))
    for bits in (1, 2, 3, 5, 6, 7, 8):
        yield from each_kernel(form(bits), HALF if bits % 2 else BFLOAT, rows=(16, 256))
    yield from each_kernel(form(in_=14336), rows=(32,))
    yield from each_kernel(form(group_size=32, in_=2880, zero_point=HALF, has_input_scale=False, has_bias=True))
    yield from each_kernel(form(group_size=4096, scale=torch.float32, zero_point=None))
    yield from each_kernel(form(3, group_size=25, in_=1001))
    yield from each_kernel(form(group_size=16))
    yield variants.gemv(torch.float32, (form(),), card)
    yield variants.dense(torch.float32, form(6), indexed=True)
    for rows in (1, 16):
        yield variants.for_products(BFLOAT, (form(),) * 3, (4096, 1024, 1024), rows, None, card)
        yield variants.for_products(BFLOAT, (form(),) * 2, (14336, 14336), rows, "silu", card)
    for rows in (8, 1024, 16384):
        yield variants.for_experts(BFLOAT, form(in_=2048, has_input_scale=False), rows, 128, card)


def resources(compiled):
    if "amdgcn" in compiled.asm:
        registers, spilled = (
            int(re.search(rf"\.{name}: +(\d+)", compiled.asm["amdgcn"])[1])
            for name in ("vgpr_count", "private_segment_fixed_size")
        )
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
            file.write(compiled.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"registers": registers, "spilled": spilled, "shared": compiled.metadata.shared}


def compile_instead(binary, grid, *arguments):
    found = resources(binary.compile(arguments, target))
    print(json.dumps({"kernel": binary.kernel.__name__, "target": name, **found, "for": str(variant)}), flush=True)


if __name__ == "__main__":
    Binary.__call__ = compile_instead
    for name in [each for each in sys.argv if each in TARGETS] or TARGETS:
        target, card = TARGETS[name]
        for variant in filter(None, chosen(card, "all" in sys.argv)):
            with suppress(check.Mismatch):  # nothing ran
                check.check_variant(variant, torch.device("cpu"), card.processors)
