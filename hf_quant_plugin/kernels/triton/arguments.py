"""Turns a layer into a kernel's arguments, and into the facts that decide which kernel it gets.

The facts are plain tuples, so that all that follows from them can be cached.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from ...tensor.codebooks import CODEBOOKS, require_codebook
from ...tensor.codebooks.interface import TensorSpec
from ...tensor.packing import packed_words
from ...tensor.scheme import TRELLIS, UNIFORM
from ..resident import ResidentWeight, aligned
from .codebooks import FORMULAS, CodebookTensors, codebook_tensors, trellis_tensors
from .variants import ExtraForm, Form, Layer, ceil_div

KERNEL_CODEBOOKS = (UNIFORM, TRELLIS, *FORMULAS)
_FLOATS: dict[float, torch.dtype] = {2: torch.float16, 4: torch.float32}  # by size: layers hold them as bytes

_TensorFacts = tuple[int, torch.dtype, int]  # bytes, dtype and device
# A layer's codebook, out_features, in_features, bits and group_size, then its tensors in the order of `Layer`,
# and its codebook's extra tensors with their names.
Facts = tuple[str, int, int, int, int, tuple[_TensorFacts | None, ...], tuple[tuple[str, _TensorFacts], ...]]

# Given a tensor, Triton's launcher would ask the driver about its address on every call.
address_of = Tensor.data_ptr


def _address(tensor: Tensor, copies: list[Tensor]) -> int:
    if (readable := aligned(tensor)) is not tensor:
        copies.append(readable)
    return address_of(readable)


def _facts(tensor: Tensor) -> _TensorFacts:
    return tensor.nbytes, tensor.dtype, tensor.get_device()


def describe_layer(
    w: ResidentWeight, bias: Tensor | None, dtype: torch.dtype, copies: list[Tensor]
) -> tuple[Facts, Layer]:
    """The layer holds only addresses. So any tensor made here goes into `copies`, to be kept until the launch."""
    if bias is not None and bias.dtype != dtype:
        copies.append(bias := bias.to(dtype))
    tensors = (w.qweight, w.scale, w.zero_point, None if w.codebook == TRELLIS else w.input_scale, bias)
    codes = _address(w.qweight, copies)
    addresses = [codes if each is None else _address(each, copies) for each in tensors[1:]]
    layer = Layer._make((codes, *addresses, w.out_features, float(w.gain), _codebook_addresses(w, copies)))
    facts = tuple([None if each is None else _facts(each) for each in tensors])
    extra = tuple([(name, _facts(each)) for name, each in w.extra.items()]) if w.codebook in FORMULAS else ()
    return (w.codebook, w.out_features, w.in_features, w.bits, w.group_size, facts, extra), layer


def _codebook_addresses(w: ResidentWeight, copies: list[Tensor]) -> CodebookTensors | tuple[()]:
    if w.codebook == UNIFORM:
        return ()
    require_codebook(w.codebook, KERNEL_CODEBOOKS, "The GPU kernel")
    device = w.qweight.device
    tensors = (
        trellis_tensors(w.bits, device) if w.codebook == TRELLIS else codebook_tensors(w.codebook, w.extra, device)
    )
    return CodebookTensors._make(_address(each, copies) for each in tensors)


@lru_cache(4096)
def form_of_layer(facts: Facts, device: int) -> Form:
    """Checks the tensors against the sizes, since a kernel reads wherever those point."""
    codebook, out, size, bits, group_size, tensors, extra = facts
    if strays := {each[-1] for each in (*tensors, *dict(extra).values()) if each} - {device}:
        found, needed = ("the CPU" if index < 0 else f"GPU {index}" for index in (device, strays.pop()))
        raise RuntimeError(f"The input is on {found}, and this layer is on {needed}. Move one of them.")
    qweight, scale, zero_point, input_scale, bias = tensors
    assert qweight and scale
    groups = out * ceil_div(size, group_size)

    def dtype_of(name: str, tensor: _TensorFacts, count: int, by_size: dict[float, torch.dtype]) -> torch.dtype:
        size_in_bytes, held_as, _ = tensor
        dtype = by_size.get(size_in_bytes / count)
        if dtype is None or held_as not in (dtype, torch.uint8):
            raise ValueError(
                f"{name} is {size_in_bytes} bytes of {held_as}; a {out} x {size} weight at {bits} bits in groups of "
                f"{group_size} needs {count} values of {' or '.join(map(str, by_size.values()))}."
            )
        return dtype

    dtype_of("qweight", qweight, out * packed_words(size, bits), {4: torch.int32})
    if input_scale:
        dtype_of("input_scale", input_scale, size, {4: torch.float32})
    if bias:
        _, bias_dtype, _ = bias
        dtype_of("bias", bias, out, {bias_dtype.itemsize: bias_dtype})
    zero_dtype = dtype_of("zero_point", zero_point, groups, {1: torch.uint8, **_FLOATS}) if zero_point else None
    specs = {"scale": CODEBOOKS[codebook].scale, **CODEBOOKS[codebook].extra_tensors}
    specs = {name: spec for name, spec in specs.items() if spec.covers != "input"}

    def form_of(name: str, tensor: _TensorFacts, spec: TensorSpec) -> ExtraForm:
        columns = groups // out if spec.covers == "group" else 1
        if spec.covers == "super-group":  # as many as it has, if they share out the groups
            columns = math.gcd(tensor[0] // (out * spec.dtypes[0].itemsize), groups // out)
        return ExtraForm(
            name, dtype_of(name, tensor, out * columns, {each.itemsize: each for each in spec.dtypes}), columns
        )

    if (held := {"scale": scale, **dict(extra)}).keys() != specs.keys():
        raise ValueError(f"A {codebook} weight has the tensors {list(specs)}, not {list(held)}.")
    scale_form, *extra_forms = (form_of(name, held[name], spec) for name, spec in specs.items())
    has = (bool(input_scale), bool(bias))
    return Form(size, bits, group_size, scale_form.dtype, zero_dtype, *has, codebook, tuple(extra_forms))
