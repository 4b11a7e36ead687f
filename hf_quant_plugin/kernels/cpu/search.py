"""Calls the C kernel's Viterbi search."""

import torch
from torch import Tensor

from .. import cpu


def require_search() -> None:
    if not cpu.ISAS:
        raise RuntimeError(
            f"Quantizing to the trellis codebook needs the C kernel, which did not load ({cpu.UNAVAILABLE}). "
            "Install a C compiler, then reinstall hf_quant_plugin."
        )


def search_trellis(values: Tensor, importance: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Finds the codes of each sequence whose levels have the least weighted squared error.

    `values` is `[..., length]`, in the units of the levels, and `importance` is `[length]`. Returns uint8 codes and
    their fp32 levels, on the device of `values`. The search itself always runs on the CPU.
    """
    require_search()
    wanted, importance = (each.to("cpu", torch.float32).contiguous() for each in (values, importance))
    codes, levels = torch.empty_like(wanted, dtype=torch.uint8), torch.empty_like(wanted)
    sizes = (wanted.numel() // wanted.shape[-1], wanted.shape[-1])
    cpu._C.search(cpu.isa, torch.get_num_threads(), bits, *sizes, wanted, importance, codes, levels)
    return codes.to(values.device), levels.to(values.device)
