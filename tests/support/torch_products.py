"""Stands in for torch's packed products on MPS, XPU and CUDA, so that CPU tensors take those devices' path.

Each reads the codes in the layout that torch's source gives for its device, and makes the checks that it makes.
torch's own CPU kernels then do the mathematics.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import torch

from hf_quant_plugin.kernels import backends, reference
from hf_quant_plugin.kernels.aten import backend as aten
from hf_quant_plugin.kernels.aten import check, tables
from support.oracle import read_codes

DEVICES = ("mps", "xpu", "cuda")
cpu_int8 = torch._weight_int8pack_mm


def cpu_int4(x, codes, group_size, scales_and_zeros):
    """torch's CPU form takes a multiple of 16 outputs."""
    assert x.dim() == 2 and x.is_contiguous() and scales_and_zeros.is_contiguous()
    assert scales_and_zeros.dtype == x.dtype and group_size in (32, 64, 128, 256)
    assert scales_and_zeros.shape == (x.shape[1] // group_size, len(codes), 2) and codes.shape[1] == x.shape[1]
    short, pad = -len(codes) % 16, torch.nn.functional.pad
    packed = torch._convert_weight_to_int4pack_for_cpu(pad(torch.from_numpy(codes).int(), (0, 0, 0, short)), 2)
    y = torch._weight_int4pack_mm_for_cpu(x, packed, group_size, pad(scales_and_zeros, (0, 0, 0, short)))
    return y[:, : len(codes)].contiguous()


def metal_int4(x, words, group_size, scales_and_zeros):
    """The shape is only for show. The shader reads row after row, with the low nibble of each byte first."""
    assert words.dim() == 4 and words.dtype == torch.int32 and words.is_contiguous()
    return cpu_int4(x, read_codes(words.view(8 * len(words), -1), 4, x.shape[1]), group_size, scales_and_zeros)


def cuda_int4(x, words, group_size, scales_and_zeros):
    """Each lane of a warp holds four bytes of one row from every 16: those at its own number modulo 4.

    A word has the first code of each of those bytes in its low half, and the second in its high half.
    """
    tiles, steps, lanes, blocks = words.shape
    assert x.dtype == torch.bfloat16 and words.dtype == torch.int32 and words.is_contiguous()
    assert lanes == 32 and blocks in (1, 2, 4) and steps * blocks * 32 == x.shape[1]
    tile, step, lane, block = np.indices(words.shape)
    codes = np.full((8 * tiles, x.shape[1]), -1)
    for nibble in range(8):
        byte = 16 * (step * blocks + block) + lane % 4 + 4 * (nibble % 4)
        codes[8 * tile + lane // 4, 2 * byte + nibble // 4] = (words.numpy() >> 4 * nibble) & 15
    return cpu_int4(x, codes, group_size, scales_and_zeros)


def xpu_int4(x, words, group_size, scales, zeros):
    assert words.dim() == 2 and words.dtype == torch.int32 and zeros.dtype == torch.int8 and scales.dtype == x.dtype
    assert scales.is_contiguous() and zeros.is_contiguous() and x.is_contiguous()
    grid = torch.stack([scales.float(), (8 - zeros) * scales.float()], -1)
    return cpu_int4(x.float(), read_codes(words, 4, x.shape[1]), group_size, grid).to(x.dtype)


def int8(device, x, codes, scales):
    assert x.shape[1] % 32 == 0 and len(codes) % 32 == 0
    y = cpu_int8(x, codes, scales)
    return y.float() if device == "cuda" else y


def install(monkeypatch, device, capability=(8, 6)):
    """Returns a list to which each product adds its name and its number of rows."""
    calls = []

    def recorded(name, product):
        return lambda x, *rest: calls.append((name, len(x))) or product(x, *rest)

    stand_ins = {
        "_weight_int4pack_mm": recorded("int4", {"mps": metal_int4, "cuda": cuda_int4}.get(device)),
        "_weight_int4pack_mm_with_scales_and_zeros": recorded("int4", xpu_int4 if device == "xpu" else None),
        "_weight_int8pack_mm": recorded("int8", lambda *arguments: int8(device, *arguments)),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch, name, stand_in)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    backend = replace(getattr(aten, device.upper()), device_type="cpu", is_on_device=lambda tensor: tensor.is_cpu)
    monkeypatch.setattr(backends, "BACKENDS", (backend, reference.BACKEND))
    monkeypatch.setattr(reference, "is_accelerated", lambda tensor: True)
    monkeypatch.setattr(aten, "find_fault", cache(check.find_fault.__wrapped__))
    monkeypatch.setattr(tables, "_cache", type(tables._cache)())
    return calls
