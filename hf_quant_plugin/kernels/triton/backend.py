"""Runs the ops on the Triton kernels, with no host sync. Plain torch stands in for one that fails its check."""

import atexit
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from importlib.util import find_spec

import torch
from torch import Tensor, cuda

from ...log import warn_once
from ...tensor.codebooks import CODEBOOKS, require_codebook
from ...tensor.codebooks.interface import TensorSpec
from ...tensor.groups import row_slabs
from ...tensor.packing import packed_words
from ...tensor.scheme import TRELLIS, UNIFORM
from .. import reference
from ..interface import Backend
from ..resident import ResidentWeight
from ..stacks import with_input_scales
from . import variants
from .codebooks import FORMULAS, codebook_tensors, trellis_tensors
from .trellis import rotated_product, undo_rotation
from .variants import ExtraForm, Form, Kernel, Layer, Variant, ceil_div

_CODEBOOKS = (UNIFORM, TRELLIS, *FORMULAS)
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_FLOATS: dict[float, torch.dtype] = {2: torch.float16, 4: torch.float32}  # by size: layers hold them as bytes
# The most dense values that exist at once. Smaller slabs would make torch's products less efficient.
_SLAB_ELEMENTS = 1 << 26
_NO_TRITON = "Triton is not installed"

# By device and variant: the checked kernels, and why the others are not used.
_kernels: dict[tuple[int, Variant], Kernel] = {}
_failures: dict[tuple[int, Variant], str] = {}
atexit.register(_kernels.clear)  # Triton cannot unload them once its own modules are gone

# Eager decoding waits for the host, so a call only gathers these facts, as plain tuples.
# All that follows from them is cached.
_TensorFacts = tuple[int, torch.dtype, int]  # bytes, dtype and device
# A layer's codebook, out_features, in_features, bits and group_size, then its tensors in the order of `Layer`,
# and its codebook's extra tensors with their names.
_Facts = tuple[str, int, int, int, int, tuple[_TensorFacts | None, ...], tuple[tuple[str, _TensorFacts], ...]]


def is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda  # AMD's too


def kernel_name(device: int, w: ResidentWeight | None = None) -> str:
    """Names what runs `w`, or any layer, as far as first uses have shown."""
    if find_spec("triton") is None:
        return f"torch ({_NO_TRITON})"
    sizes = None if w is None else (w.in_features, w.bits, w.group_size)
    failed = {
        variant.kernel: why
        for (index, variant), why in _failures.items()
        if index == device and any(sizes in (None, (f.in_features, f.bits, f.group_size)) for f in variant.forms)
    }
    return f"torch in place of triton {', '.join(failed)} ({next(iter(failed.values()))})" if failed else "triton"


@cache
def _processors(device: int) -> int:
    return cuda.get_device_properties(device).multi_processor_count


def _first_use(variant: Variant, device: torch.device, index: int) -> Kernel | None:
    """Compiles and checks a kernel. Returns None, and warns, if it cannot be used."""
    if (index, variant) in _failures:
        return None
    if cuda.is_current_stream_capturing():
        warn_once(
            "a GPU kernel cannot be checked while a CUDA graph is captured, so this graph uses plain torch, which is "
            "slow. Run the same shapes once before capturing."
        )
        return None
    if find_spec("triton") is None:
        why, remedy = _NO_TRITON, "Run: pip install 'hf_quant_plugin[gpu]'"
    else:
        try:
            from .check import check_variant

            _kernels[index, variant] = check_variant(variant, device, _processors(index))
            return _kernels[index, variant]
        except torch.OutOfMemoryError:
            raise  # this says nothing about the kernel
        except Exception as error:  # Triton raises many kinds, from its compiler, ptxas, gcc and the driver
            why, remedy = _root_cause(error), "report(model) names the layers."
    if not _failures:
        warn_once(f"the {variant.kernel} GPU kernel cannot be used ({why}); using plain torch, which is slow. {remedy}")
    _failures[index, variant] = why
    return None


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]  # a compiler's error starts with the source
    return f"{type(error).__name__}: {last_line[:200]}"


def _kernel(variant: Variant, x: Tensor) -> Kernel | None:
    index = x.get_device()
    return _kernels.get((index, variant)) or _first_use(variant, x.device, index)


@lru_cache(4096)
def _form(facts: _Facts, device: int) -> Form:
    """Checks the tensors against the sizes, since a kernel reads wherever those point."""
    codebook, out, size, bits, group_size, tensors, extra = facts
    require_codebook(codebook, _CODEBOOKS, "The GPU kernel")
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


def _aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _describe_layer(w: ResidentWeight, bias: Tensor | None, dtype: torch.dtype) -> tuple[_Facts, Layer]:
    if bias is not None and bias.dtype != dtype:
        bias = bias.to(dtype)
    facts: list[_TensorFacts | None] = []
    values: list[Tensor] = []
    for tensor in (w.qweight, w.scale, w.zero_point, None if w.codebook == TRELLIS else w.input_scale, bias):
        facts.append(None if tensor is None else (tensor.nbytes, tensor.dtype, tensor.get_device()))
        values.append(values[0] if tensor is None else _aligned(tensor))
    sizes = (w.codebook, w.out_features, w.in_features, w.bits, w.group_size)
    if w.codebook not in FORMULAS:
        tables = trellis_tensors(w.bits, w.qweight.device) if w.codebook == TRELLIS else ()
        return (*sizes, tuple(facts), ()), Layer._make((*values, w.out_features, float(w.gain), tables))
    extra_facts = tuple((name, (t.nbytes, t.dtype, t.get_device())) for name, t in w.extra.items())
    extra = codebook_tensors(w.codebook, {name: _aligned(t) for name, t in w.extra.items()}, w.qweight.device)
    return (*sizes, tuple(facts), extra_facts), Layer._make((*values, w.out_features, float(w.gain), extra))


def _has_kernel_for(dtype: torch.dtype) -> bool:
    if dtype not in _DTYPES:
        warn_once(f"there is no GPU kernel for {dtype}; using plain torch, which is slow.")
    return dtype in _DTYPES


@lru_cache(4096)
def _plan(
    device: int, dtype: torch.dtype, shape: torch.Size, activation: str | None, *layers: _Facts
) -> tuple[Variant | None, int, list[tuple[int, ...]]]:
    """Returns the variant if one kernel does it all, the number of rows, and the shapes of the results."""
    forms = tuple(_form(facts, device) for facts in layers)
    heights = tuple(out_features for _, out_features, *_ in layers)
    rows, variant = shape[:-1].numel(), None
    if rows and dtype in _DTYPES:
        variant = variants.for_products(dtype, forms, heights, rows, activation, _processors(device))
    return variant, rows, [(*shape[:-1], height) for height in (heights[:1] if activation else heights)]


def products(
    x: Tensor, weights: Sequence[ResidentWeight], biases: Sequence[Tensor | None], activation: str | None = None
) -> list[Tensor]:
    """Returns `x @ w.T + bias` for each weight, or with an activation only `activation(first) * second`."""
    device, dtype, facts, layers = x.get_device(), x.dtype, [], []
    for w, bias in zip(weights, biases, strict=True):
        if w.codebook == TRELLIS:
            return _products_in_turn(x, weights, biases, activation)
        known, layer = _describe_layer(w, bias, dtype)
        facts.append(known)
        layers.append(layer)
    variant, rows, shapes = _plan(device, dtype, x.shape, activation, *facts)
    if device != cuda.current_device():
        with cuda.device(device):
            return products(x, weights, biases, activation)
    if variant and (kernel := _kernel(variant, x)):
        ys = list(map(x.new_empty, shapes))
        kernel(_aligned(x), layers, ys, rows)
        return ys
    linear = _dense_linear if rows and not variant else reference.linear
    return _activate([linear(x, w, bias) for w, bias in zip(weights, biases, strict=True)], activation)


def _activate(ys: list[Tensor], activation: str | None) -> list[Tensor]:
    return [reference.ACTIVATIONS[activation](ys[0]).mul_(ys[1])] if activation else ys


def _products_in_turn(
    x: Tensor, weights: Sequence[ResidentWeight], biases: Sequence[Tensor | None], activation: str | None
) -> list[Tensor]:
    """Each weight with trellis codes rotates the input in its own way, so it shares no launch."""
    ys = [
        _trellis_linear(x, w, bias) if w.codebook == TRELLIS else products(x, (w,), (bias,))[0]
        for w, bias in zip(weights, biases, strict=True)
    ]
    return _activate(ys, activation)


def _trellis_linear(x: Tensor, w: ResidentWeight, bias: Tensor | None) -> Tensor:
    facts, layer = _describe_layer(w, None, x.dtype)
    variant, rows, (shape,) = _plan(x.get_device(), x.dtype, x.shape, None, facts)
    with cuda.device(x.get_device()):
        if not variant or not (kernel := _kernel(variant, x)):
            return (_dense_linear if rows and not variant else reference.linear)(x, w, bias)

        def product(rotated: Tensor) -> Tensor:
            kernel(_aligned(rotated), [layer], [y := x.new_empty(shape)], rows)
            return y

        y = rotated_product(product, x, w)
    return y if bias is None else y.add_(bias)


def _launch_dense(dense: Tensor, w: ResidentWeight, start: int, index: Tensor | None) -> bool:
    """Has the kernel fill `dense`. Returns whether it could."""
    facts, layer = _describe_layer(w, None, dense.dtype)
    form = _form(facts, dense.get_device())
    with cuda.device(dense.get_device()):
        variant = variants.dense(dense.dtype, form, indexed=index is not None)
        if len(dense) and _has_kernel_for(dense.dtype) and (kernel := _kernel(variant, dense)):
            kernel(layer, dense, start, index)
            return True
    return False


def _fill(dense: Tensor, w: ResidentWeight, start: int = 0, index: Tensor | None = None) -> Tensor:
    """Fills `dense` with the rows of `w` from `start` on, or with those that `index` names."""
    if w.codebook != TRELLIS and _launch_dense(dense, w, start, index):
        return dense
    if index is None:
        index = torch.arange(start, start + len(dense), device=dense.device)
    for slab in row_slabs(len(dense), w.in_features, reference.SLAB_ELEMENTS):
        dense[slab] = _trellis_rows(w, index[slab]) if w.codebook == TRELLIS else reference.rows(w, index[slab])
    return dense


def _trellis_rows(w: ResidentWeight, index: Tensor) -> Tensor:
    values = index.new_empty((len(index), w.in_features), dtype=torch.float32)
    return undo_rotation(values, w) if _launch_dense(values, w, 0, _aligned(index)) else reference.rows(w, index)


def _slabs(w: ResidentWeight, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields runs of rows with their dense values. Each run overwrites the last one's."""
    slabs = list(row_slabs(w.out_features, w.in_features, _SLAB_ELEMENTS))
    room = like.new_empty((slabs[0].stop, w.in_features))
    return ((slab, _fill(room[: slab.stop - slab.start], w, slab.start)) for slab in slabs)


def _dense_linear(x: Tensor, w: ResidentWeight, bias: Tensor | None) -> Tensor:
    y = x.new_empty((*x.shape[:-1], w.out_features))
    inputs, outputs = x.reshape(-1, w.in_features), y.view(-1, w.out_features)
    for slab, dense in _slabs(w, x):
        if bias is None:
            torch.mm(inputs, dense.T, out=outputs[:, slab])
        else:
            torch.addmm(bias[slab].to(x.dtype), inputs, dense.T, out=outputs[:, slab])
    return y


def input_grad(grad: Tensor, w: ResidentWeight) -> Tensor:
    """Returns `grad @ w`. The slabs of a large weight are added in fp32."""
    flat, total = grad.reshape(-1, w.out_features), None
    with torch.autocast(grad.device.type, enabled=False):
        for slab, dense in _slabs(w, grad):
            part = flat[:, slab] @ dense
            total = part if total is None else total.to(torch.promote_types(part.dtype, torch.float32)).add_(part)
    assert total is not None
    return total.to(grad.dtype).view(*grad.shape[:-1], w.in_features)


def rows(w: ResidentWeight, index: Tensor) -> Tensor:
    """Returns fp32 `[len(index), in]`. As in `nn.Embedding`, a wrong index fails an assertion on the device."""
    index = _aligned(index.long())
    torch._assert_async(((index >= 0) & (index < w.out_features)).all(), "An index is outside the embedding table.")
    return _fill(index.new_empty((len(index), w.in_features), dtype=torch.float32), w, index=index)


def dequantize(w: ResidentWeight, dtype: torch.dtype) -> Tensor:
    return _fill(w.qweight.new_empty((w.out_features, w.in_features), dtype=dtype), w)


def _expert_product(
    x: Tensor, w: ResidentWeight, expert_index: Tensor, height: int
) -> Callable[[Tensor], Tensor] | None:
    """Returns the kernel's product for inputs like `x`, or None if there is no kernel."""
    facts, layer = _describe_layer(w, None, x.dtype)
    form, experts = _form(facts, x.get_device()), w.out_features // height
    if not len(x) or not _has_kernel_for(x.dtype):
        return None
    with cuda.device(x.get_device()):
        kernel = _kernel(variants.for_experts(x.dtype, form, len(x), experts), x)

    def product(x: Tensor) -> Tensor:
        assert kernel
        y = x.new_empty((len(x), height))
        with cuda.device(x.get_device()):
            kernel(_aligned(x), [layer._replace(height=height)], [y], len(x), _aligned(expert_index.long()), experts)
        return y

    return product if kernel else None


def expert_linear(x: Tensor, w: ResidentWeight, expert_index: Tensor, height: int) -> Tensor:
    """As `reference.expert_linear`."""
    product = _expert_product(x, w, expert_index, height)
    return product(x) if product else reference.expert_linear(x, w, expert_index, height)


def _stack_linear(x: Tensor, w: ResidentWeight, index: Tensor, height: int, int8: bool) -> Tensor:
    if w.codebook != TRELLIS:
        return with_input_scales(expert_linear, x, w, index, height)
    index = index.to(x.device)
    if product := _expert_product(x, w, index, height):
        return rotated_product(product, x, w, index)
    return reference.BACKEND.expert_linear(x, w, index, height, int8)


BACKEND = Backend(
    device_type="cuda",
    is_on_device=lambda tensor: is_on_gpu(tensor),
    codebooks=_CODEBOOKS,
    name=lambda device, w: kernel_name(cuda.current_device() if device.index is None else device.index, w),
    linear=lambda x, w, bias, int8: products(x, (w,), (bias,))[0],
    input_grad=input_grad,
    rows=rows,
    expert_linear=_stack_linear,
    products=products,
    dequantize=dequantize,
)
