"""Packed keys and values in plain torch. kernels/cpu/csrc/attention.h defines the rows, and reads them in place.

A Hadamard rotation first spreads the few large channels of a key over all the others (Ashkboos et al., QuaRot).
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.cpu.program import ROW_FORMATS, KeysAndValues
from ..tensor.rotation import rotate

_RUN = 16  # codes come in whole runs of this many
_STEPS_TO_LARGEST = {8: 127.0, 4: 7.75}
_MIDDLE_NIBBLE = 7.5


def row_bytes(width: int, bits: int) -> int:
    return -(-width // _RUN) * _RUN * bits // 8 + 2


def pack(values: Tensor, bits: int) -> Tensor:
    """`[..., width]` floats -> `[..., row_bytes]` bytes."""
    rotated = pad(rotate(values.detach().float()), (0, -values.shape[-1] % _RUN))
    scale = (rotated.abs().amax(-1, keepdim=True) / _STEPS_TO_LARGEST[bits]).bfloat16()
    steps = (rotated / scale).nan_to_num(0, 0, 0)  # a NaN lives on in the scale
    if bits == 8:
        codes = steps.round().clamp(-127, 127).to(torch.int8).view(torch.uint8)
    else:
        nibbles = (steps + _MIDDLE_NIBBLE).round().clamp(0, 15).to(torch.uint8)
        low, high = nibbles.unflatten(-1, (-1, 2, _RUN // 2)).unbind(-2)
        codes = (low | high << 4).flatten(-2)
    return torch.cat([codes, scale.clone(memory_format=torch.contiguous_format).view(torch.uint8)], -1)


def unpack(rows: Tensor, bits: int, width: int, dtype: torch.dtype) -> Tensor:
    codes, scale = rows[..., :-2], rows[..., -2:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)
    if bits == 8:
        steps = codes.view(torch.int8).float()
    else:
        runs = codes.unflatten(-1, (-1, _RUN // 2))
        steps = torch.cat([runs & 15, runs >> 4], -1).flatten(-2).float() - _MIDDLE_NIBBLE
    return rotate(steps[..., :width] * scale).to(dtype)


def read_window(window: KeysAndValues, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the keys and the values that a kernel would attend to, as plain tensors."""
    keys, values = (rows[:, :, window.begin : window.end] for rows in (window.keys, window.values))
    bits = next((each for each in _STEPS_TO_LARGEST if ROW_FORMATS[each] == window.row_format), None)
    return (unpack(keys, bits, width, dtype), unpack(values, bits, width, dtype)) if bits else (keys, values)
