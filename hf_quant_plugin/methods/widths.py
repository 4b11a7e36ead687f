"""The schemes that `target_bits` chooses among, and the size and error of each."""

from dataclasses import replace
from functools import cache

import torch

from ..tensor.codebooks import CODEBOOKS
from ..tensor.scheme import AFFINE, TRELLIS, UNIFORM, Scheme
from ..tensor.weight import blank_weight
from .ggml_types import GGML_TYPES, types_to_choose_from
from .levels import round_to_levels
from .trellis import DISTORTION

_WIDTHS = {UNIFORM: range(2, 9), TRELLIS: range(2, 6), AFFINE: (2, 3, 4, 5, 6, 8)}  # MLX has no 7 bits


def own_scheme(codebook: str) -> Scheme:
    """Returns the scheme of a codebook that has only one."""
    found = CODEBOOKS[codebook]
    assert found.bits and found.group_size
    return Scheme(found.bits, found.group_size, True, codebook)


def bytes_per_value(scheme: Scheme) -> float:
    """Estimates a weight's size without its shape. A uniform group has a 2-byte scale and a 1-byte zero point."""
    return scheme.bits / 8 + 3 / scheme.group_size


def list_choices(scheme: Scheme, in_features: int) -> list[Scheme]:
    """Returns the schemes of the same family that fit a layer, from the smallest."""
    if scheme.codebook in GGML_TYPES:
        return [own_scheme(name) for name in types_to_choose_from(in_features)]
    return [replace(scheme, bits=bits) for bits in _WIDTHS.get(scheme.codebook, [scheme.bits])]


def stored_bits(out_features: int, in_features: int, scheme: Scheme, has_input_scale: bool) -> int:
    """ggml's types count as they lie in a GGUF file, where small scales are packed more tightly than in memory."""
    if scheme.codebook in GGML_TYPES and not has_input_scale:
        return round(out_features * in_features * GGML_TYPES[scheme.codebook].file_bits)
    blank = blank_weight(out_features, in_features, scheme, has_input_scale)
    return 8 * sum(tensor.nbytes for tensor in blank.tensors().values())


def signal_to_noise(scheme: Scheme) -> float:
    """Returns a ratio of powers, which can be compared with those of the same family."""
    if scheme.codebook == TRELLIS:
        return 1 / DISTORTION[scheme.bits]
    return _measure_on_gaussian(scheme.codebook) if scheme.codebook in GGML_TYPES else scheme.max_code**2


@cache
def _measure_on_gaussian(codebook: str) -> float:
    values = torch.randn(64, 256, generator=torch.Generator().manual_seed(0), device="cpu")
    return 1 / (round_to_levels(values, own_scheme(codebook)).dequantize() - values).square().mean().item()
