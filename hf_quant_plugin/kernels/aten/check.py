"""Compares one of torch's products with plain torch on the CPU, before it is trusted on a device."""

from functools import cache

import torch

from ...tensor.packing import pack
from ...tensor.weight import QuantWeight
from ..interface import root_cause
from ..resident import to_stream
from .layouts import with_layout
from .products import Product

_OUTPUTS = 96
_ROWS = (1, 19)  # a product may have one kernel for a few rows, and another for more


@cache
def find_fault(
    product: Product, device: torch.device, dtype: torch.dtype, in_features: int, bits: int, group_size: int
) -> str | None:
    """Returns why the product cannot be used for such a weight, or None if it solved a made-up problem."""
    if not product.runs_on(device):
        return "it is not built for this GPU"
    with torch.device("cpu"), torch.no_grad():
        generator = torch.Generator().manual_seed(0)
        weight = _make_up_weight(in_features, bits, group_size, generator)
        x = torch.randn(max(_ROWS), in_features, generator=generator).to(dtype)
        expected = x.double() @ weight.dequantize().double().T
    try:
        w = with_layout(to_stream(weight.to(device)), product.layout)
        tables = product.make_tables(w, dtype)
        results = [product.multiply(x[:rows].to(device), w.qweight, tables).cpu() for rows in _ROWS]
    except torch.OutOfMemoryError:
        raise  # this says nothing about the product
    except (RuntimeError, TypeError) as error:  # this build of torch lacks it, or the device lacks the dtype
        return root_cause(error)
    allowed = max(8 * torch.finfo(dtype).eps, 1e-4) * expected.square().mean().sqrt()
    if all(((y.double() - expected[: len(y)]).abs() <= allowed).all() for y in results):
        return None
    return "its results differ from plain torch's"


def _make_up_weight(in_features: int, bits: int, group_size: int, generator: torch.Generator) -> QuantWeight:
    groups = (_OUTPUTS, -(-in_features // group_size))
    codes = torch.randint(1 << bits, (_OUTPUTS, in_features), dtype=torch.uint8, generator=generator)
    scale = (torch.rand(groups, generator=generator) + 0.5) / (1 << bits)
    zero_point = torch.randint(64, 192, groups, dtype=torch.uint8, generator=generator)
    input_scale = torch.rand(in_features, generator=generator) + 0.5
    return QuantWeight(pack(codes, bits), scale.half(), zero_point, input_scale, in_features, bits, group_size)
