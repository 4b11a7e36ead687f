"""Checks that a weight read from a file is one that its codebook describes."""

import torch
from torch import Tensor

from .codebooks import CODEBOOKS, levels
from .codebooks.interface import TensorSpec
from .codebooks.scaled import ScaledCodebook
from .groups import row_slabs
from .packing import packed_words
from .scheme import Scheme
from .weight import QuantWeight, all_finite

_SLAB_ELEMENTS = 1 << 22


def check_shapes(weight: QuantWeight, prefix: str) -> None:
    """Raises unless the codes, scales and extra tensors fit the sizes. They may be on the meta device."""
    codebook, rows = CODEBOOKS[weight.codebook], weight.out_features
    own = Scheme(codebook.bits or min(weight.bits, codebook.most_bits), codebook.group_size or weight.group_size)
    if (weight.bits, weight.group_size) != (own.bits, own.fitted(weight.in_features).group_size):
        raise ValueError(
            f"{prefix}qweight has {weight.bits} bits in groups of {weight.group_size}, which the {weight.codebook} "
            "codebook does not. The checkpoint is damaged."
        )
    groups = -(-weight.in_features // weight.group_size)
    columns = {"group": groups, "row": 1, "words": packed_words(weight.in_features, weight.bits)}
    specs = {"qweight": TensorSpec((torch.int32,), "words"), "scale": codebook.scale, **codebook.extra_tensors}
    for name, spec in specs.items():
        tensor = weight.tensors()[name]
        needed = [rows, columns.setdefault(spec.covers, _super_groups(tensor, groups))]
        if spec.covers == "input":
            needed = [weight.in_features]
        if list(tensor.shape) != needed or tensor.dtype not in spec.dtypes:
            raise ValueError(
                f"{prefix}{name} is {tensor.dtype} {list(tensor.shape)}; this {weight.codebook} weight needs "
                f"{spec.dtypes[0]} {needed}. The checkpoint is damaged."
            )


def _super_groups(tensor: Tensor, groups: int) -> int:
    """Returns the tensor's number of columns if a row's groups can be shared out among them, and otherwise 1."""
    columns = tensor.shape[1] if tensor.dim() == 2 else 0
    return columns if columns and groups % columns == 0 else 1


def check_codes_are_finite(weight: QuantWeight, prefix: str) -> None:
    """Raises if a code or a coded scale stands for NaN. The kernels would read it as a number."""
    codebook = CODEBOOKS[weight.codebook]
    if not isinstance(codebook, ScaledCodebook) or weight.qweight.is_meta:
        return
    for slab in row_slabs(weight.out_features, weight.in_features, _SLAB_ELEMENTS):
        part = weight.rows(slab)
        if not all_finite(codebook.formula.scales(part.tensors())):
            raise ValueError(f"{prefix}scale stands for NaN or infinite values. The checkpoint is damaged.")
        if (
            codebook.formula.levels is levels.E4M3
            and (part.qweight.contiguous().view(torch.uint8) | 0x80).max() == 0xFF
        ):
            raise ValueError(f"{prefix}qweight holds FP8 codes that stand for NaN. The checkpoint is damaged.")
