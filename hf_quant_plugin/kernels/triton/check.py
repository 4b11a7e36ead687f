"""Compiles a variant, and compares it with plain torch on the CPU before it is trusted.

The problem is made up, since the first real one may be all zeros. It is small, yet has several tiles and a ragged
edge each way, and it runs the very binary that real ones will: sizes other than the inputs' come at run time.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...tensor.codebooks.scaled import ScaleCode
from ...tensor.codebooks.trellis import look_up, read_indices
from ...tensor.packing import pack
from ...tensor.scheme import TRELLIS, UNIFORM
from ...tensor.weight import QuantWeight
from ..reference import ACTIVATIONS
from .codebooks import FORMULAS, CodebookTensors, codebook_tensors, trellis_tensors
from .dense import Dense
from .dot import Dot
from .gemv import Gemv
from .variants import Form, Kernel, Layer, Variant, ceil_div

_KERNELS: dict[str, Callable[[Variant, int], Kernel]] = {"gemv": Gemv, "dot": Dot, "dense": Dense}
_GAIN = 0.5
_EXPERTS = 3


class Mismatch(Exception):
    pass


def check_variant(variant: Variant, device: torch.device, processors: int) -> Kernel:
    """Returns the variant, ready to call. Raises if it does not compile or is wrong."""
    kernel = _KERNELS[variant.kernel](variant, processors)
    with torch.device("cpu"), torch.no_grad():
        probe = _Probe(variant, device)
        for found, expected, allowed in (probe.rows if variant.kernel == "dense" else probe.products)(kernel):
            wrong = ~(
                (found.cpu().double() - expected).abs() <= allowed + torch.finfo(found.dtype).eps * expected.abs()
            )
            if wrong.any():
                raise Mismatch(f"{int(wrong.sum())} of {wrong.numel()} results differ from plain torch's")
    return kernel


# What the kernel gave, what it should give, and the error allowed beside the result's own rounding.
_Comparison = tuple[Tensor, Tensor, Tensor | float]


def _as_tensor(tensor: Tensor) -> Tensor:
    """The check makes a kernel's first launch, which takes tensors in place of addresses."""
    return tensor


class _Probe:
    def __init__(self, variant: Variant, device: torch.device) -> None:
        self.variant, self.device = variant, device
        # With a seed for each variant, no right answer can be left in memory from the last check.
        self.generator = torch.Generator().manual_seed(zlib.crc32(repr(variant).encode()))

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator)

    def signs(self, *shape: int) -> Tensor:
        return 2.0 * self.integers(0, 2, *shape).double() - 1

    def values(self, size: float, *shape: int) -> Tensor:
        """Returns random values of about `size`. None is near zero, so that every term of a sum counts."""
        return (self.signs(*shape) * self.integers(512, 1536, *shape) * (size / 1024)).to(self.variant.dtype)

    def blank(self, *shape: int) -> Tensor:
        return torch.full(shape, torch.nan, dtype=self.variant.dtype, device=self.device)

    def uniform_weight(self, form: Form, rows: int) -> QuantWeight:
        """Returns a weight that every dtype holds exactly, so that one wrong term of a product shows."""
        size, bits = form.in_features, form.bits
        groups = (rows, ceil_div(size, form.group_size))
        qweight = pack(self.integers(0, 1 << bits, rows, size).to(torch.uint8), bits)
        scale = (self.signs(*groups) * 2 ** self.integers(0, 3, *groups) / 2**bits).to(form.scale)
        weight = QuantWeight(qweight, scale, None, None, size, bits, form.group_size)
        if form.zero_point is not None:
            weight = replace(weight, zero_point=self.integers(0, 256, *groups).to(torch.uint8))
            if form.zero_point.is_floating_point:
                weight = replace(weight, zero_point=weight.zero().to(form.zero_point))
        return weight

    def codebook_weight(self, form: Form, rows: int) -> QuantWeight:
        """Returns a random weight whose values are of about 1."""
        formula, groups = FORMULAS[form.codebook], ceil_div(form.in_features, form.group_size)
        values = formula.code_values(torch.arange(1 << form.bits).to(torch.uint8)).nan_to_num(0.0).abs()
        codes = self.integers(0, 1 << form.bits, rows, form.in_features)
        codes = torch.where(values[codes] == 0, 0, codes).to(torch.uint8)  # which leaves out NaN
        exponent = -math.ceil(math.log2(values.max()))
        # For each way to code a scale: the codes to draw from, and how large they get.
        low, high, largest = {
            ScaleCode.INT8: (-128, 128, 128),
            ScaleCode.E4M3: (0, 127, 256),
            ScaleCode.E8M0: (126 + exponent, 129 + exponent, 1),
            ScaleCode.NIBBLES: (0, 256, 16),
        }.get(formula.scale_code, (0, 256, 1))

        def tensor(dtype: torch.dtype, columns: int) -> Tensor:
            if not dtype.is_floating_point:
                return self.integers(low, high, rows, columns).to(dtype)
            return (self.signs(rows, columns) * 2.0 ** (exponent + self.integers(0, 2, rows, columns)) / largest).to(
                dtype
            )

        extra = {each.name: tensor(each.dtype, each.columns) for each in form.extra}
        sizes = (form.in_features, form.bits, form.group_size)
        qweight, scale = pack(codes, form.bits), tensor(form.scale, groups)
        return QuantWeight(qweight, scale, None, None, *sizes, codebook=form.codebook, extra=extra)

    def trellis_layer(self, form: Form, height: int, experts: int) -> tuple[Layer, Tensor]:
        """Returns a layer with no bias, and its levels times its scales."""
        size, rows = form.in_features, experts * height
        qweight = pack(self.integers(0, 1 << form.bits, rows, size).to(torch.uint8), form.bits)
        scale = (self.signs(rows, 1) * 2 ** self.integers(0, 2, rows, 1) / 128).to(form.scale)
        indices = [read_indices(each, torch.arange(height), form.bits, size) for each in qweight.split(height)]
        codes, tables = qweight.to(self.device), CodebookTensors._make(trellis_tensors(form.bits, self.device))
        layer = Layer(codes, scale.to(self.device), codes, codes, codes, height, _GAIN, tables)
        return layer, look_up(torch.cat(indices), form.bits) * scale.float()

    def layer(self, form: Form, height: int, experts: int = 1) -> tuple[Layer, Tensor, Tensor]:
        """Returns a layer, with its weight and bias in float64."""
        size = form.in_features
        if form.codebook == TRELLIS:
            layer, values = self.trellis_layer(form, height, experts)
            return layer, _GAIN * values.double(), torch.zeros(height)
        make = self.uniform_weight if form.codebook == UNIFORM else self.codebook_weight
        weight = make(form, experts * height)
        if form.has_input_scale:
            weight = replace(weight, input_scale=(2 ** self.integers(0, 3, size)).float() / 2)
        bias = self.values(1, height) if form.has_bias else None
        tensors = (weight.qweight, weight.scale, weight.zero_point, weight.input_scale, bias)
        moved = [(weight.qweight if tensor is None else tensor).to(self.device) for tensor in tensors]
        layer = Layer._make((*moved, height, _GAIN, ()))
        if form.codebook != UNIFORM:
            tables = codebook_tensors(form.codebook, weight.to(self.device).extra, self.device)
            layer = layer._replace(codebook=CodebookTensors._make(tables))
        return layer, _GAIN * weight.dequantize().double(), torch.zeros(height) if bias is None else bias.double()

    def rows(self, kernel: Kernel) -> list[_Comparison]:
        (form,), count = self.variant.forms, 2 * self.variant.tiles.outputs + 3
        layer, weight, _ = self.layer(form, count + 5)
        found = self.blank(count, form.in_features)
        allowed = 0.0 if form.codebook == UNIFORM else 1e-5  # a multiply and an add may be rounded as one
        launch = kernel.prepare((), count, _as_tensor)
        if self.variant.indexed:
            index = self.integers(0, len(weight), count)
            launch(layer, found, 0, index.to(self.device))
            return [(found, weight[index], allowed)]
        launch(layer, found, 5, None)
        return [(found, weight[5:], allowed)]

    def products(self, kernel: Kernel) -> list[_Comparison]:
        variant, size = self.variant, self.variant.forms[0].in_features
        rows, experts = variant.tiles.rows + 2, 1
        index = torch.zeros(rows, dtype=torch.int64)
        if variant.indexed:
            # One expert has more than a tile of rows, one has none, and two rows name no expert.
            index = torch.tensor([2, _EXPERTS, 0, -1, 0] + [2] * variant.tiles.rows)
            rows, experts = len(index), _EXPERTS
        x = self.values(size**-0.5, rows, size)
        named = ((index >= 0) & (index < experts))[:, None]
        layers, results = [], []
        for place, form in enumerate(variant.forms):
            height = variant.tiles.outputs + 3 + (0 if variant.activation else place)
            layer, weight, bias = self.layer(form, height, experts)
            chosen = (torch.arange(rows), index.clamp(0, experts - 1))
            sums, sizes = (
                (inputs @ matrix.T).view(rows, experts, height)[chosen] * named
                for inputs, matrix in ((x.double(), weight), (x.double().abs(), weight.abs()))
            )
            layers.append(layer)
            allowed = 1e-5 * (sizes + 1)
            if form.codebook != UNIFORM and variant.kernel == "dot":  # which rounds the weight to the input's dtype
                allowed += 3 * torch.finfo(variant.dtype).eps * (x.double().square() @ weight.square().T).max().sqrt()
            results.append((sums + bias, allowed))
        if variant.activation:
            (gate, gate_error), (up, up_error) = results
            results = [
                (ACTIVATIONS[variant.activation](gate) * up, 2 * (gate_error * up.abs() + up_error * gate.abs()))
            ]
        ys = [self.blank(*expected.shape) for expected, _ in results]
        launch = kernel.prepare(tuple(each.height for each in layers), rows, _as_tensor, experts * variant.indexed)
        launch(x.to(self.device), tuple(layers), ys, index.to(self.device) if variant.indexed else None)
        return [(y, expected, allowed + 1e-6) for y, (expected, allowed) in zip(ys, results, strict=True)]
