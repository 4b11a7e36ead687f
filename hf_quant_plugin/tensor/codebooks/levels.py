"""The tables of values that published formats index with a code."""

import torch

# ggml's IQ4_NL and IQ4_XS.
IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# FP4 with two bits of exponent and one of mantissa (OCP Microscaling Formats, 2023). The top bit is the sign.
_E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = (*_E2M1_SIZES, *(-size for size in _E2M1_SIZES))

# NormalFloat (Dettmers et al., 2023): quantiles of a normal distribution, with an exact zero.
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)

# bitsandbytes' FP4, which has another order than E2M1, and a much smaller first step.
_FP4_SIZES = tuple(size / 12 for size in (0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0))
FP4 = (*_FP4_SIZES, *(-size for size in _FP4_SIZES))

_BYTES = torch.arange(256, dtype=torch.uint8, device="cpu")

# FP8 with four bits of exponent and three of mantissa. The codes 0x7F and 0xFF are NaN.
E4M3 = tuple(_BYTES.view(torch.float8_e4m3fn).float().tolist())

# A bare exponent. The code 0xFF is NaN.
E8M0 = (*(2.0 ** (exponent - 127) for exponent in range(255)), torch.nan)


def _dynamic_levels() -> tuple[float, ...]:
    """Builds the signed dynamic tree of Dettmers (2016), in which each smaller decade has half as many levels."""
    sizes = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device="cpu")
        sizes += (10.0 ** (decade - 6) * ((edges[:-1] + edges[1:]) / 2)).tolist()
    return tuple(sorted([0.0, 1.0, *sizes, *(-size for size in sizes)]))


# What bitsandbytes' double quantization rounds scales to.
DYNAMIC = _dynamic_levels()
