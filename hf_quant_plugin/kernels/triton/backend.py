"""Runs the ops on the Triton kernels, with no host sync. Plain torch stands in for one that fails its check."""

import atexit
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, cuda

from ...log import warn_once
from ...tensor.groups import row_slabs
from ...tensor.scheme import TRELLIS
from .. import reference
from ..interface import Backend, BoundProducts
from ..resident import ResidentWeight, aligned
from ..stacks import with_input_scales
from . import arguments, loading, variants
from .arguments import KERNEL_CODEBOOKS, Facts, describe_layer, form_of_layer
from .trellis import rotated_product, undo_rotation
from .variants import Kernel, Launch, Variant

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# The most dense values that exist at once. Smaller slabs would make torch's products less efficient.
SLAB_ELEMENTS = 1 << 26
_MOST_LAUNCHES = 4096

# All that decides a launch: the input's device, dtype and shape, the activation, and the facts of each layer.
_Call = tuple[int, torch.dtype, torch.Size, str | None, tuple[Facts, ...]]
_Plan = tuple[Launch, list[tuple[int, ...]]]  # with the shapes of the results
_launches: dict[_Call, _Plan] = {}
atexit.register(_launches.clear)  # they hold kernels


def is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda  # AMD's too


@torch.compiler.assume_constant_result
def _unavailable() -> str | None:
    if reason := loading.start_triton():
        warn_once(
            f"{reason}, so torch's own products run in its place. They take only 4 and 8 bits. "
            "For the faster kernels, install a C compiler and run: pip install triton"
        )
    return reason


def _kernel(variant: Variant, x: Tensor) -> Kernel | None:
    return loading.load_kernel(variant, x.device, x.get_device())


def _has_kernel_for(dtype: torch.dtype) -> bool:
    if dtype not in _DTYPES:
        warn_once(f"there is no GPU kernel for {dtype}; using plain torch, which is slow.")
    return dtype in _DTYPES


def _plan(call: _Call, x: Tensor) -> _Plan | None:
    """Prepares and caches the launch that does it all. Returns None if no kernel suits the call, or if it failed."""
    device, dtype, shape, activation, layers = call
    forms = tuple(form_of_layer(facts, device) for facts in layers)
    heights = tuple(out_features for _, out_features, *_ in layers)
    if not (rows := shape[:-1].numel()) or dtype not in _DTYPES:
        return None
    variant = variants.for_products(dtype, forms, heights, rows, activation, loading.card_of(device))
    with cuda.device(device):
        if not variant or not (kernel := _kernel(variant, x)):
            return None
    if len(_launches) >= _MOST_LAUNCHES:
        _launches.clear()
    shapes = [(*shape[:-1], height) for height in (heights[:1] if activation else heights)]
    _launches[call] = plan = (kernel.prepare(heights, rows, arguments.address_of), shapes)
    return plan


def _bind(
    x: Tensor,
    weights: Sequence[ResidentWeight],
    biases: Sequence[Tensor | None],
    activation: str | None,
    copies: list[Tensor],
) -> BoundProducts | None:
    """Returns one launch for inputs like `x`, or None if there is no kernel. It reads the tensors in `copies`."""
    device, dtype = x.get_device(), x.dtype
    described = [describe_layer(w, bias, dtype, copies) for w, bias in zip(weights, biases, strict=True)]
    facts, layers = zip(*described, strict=True)
    call = (device, dtype, x.shape, activation, facts)
    if not (plan := _launches.get(call) or _plan(call, x)):
        return None
    launch, shapes = plan

    def run(x: Tensor) -> list[Tensor]:
        ys = [x.new_empty(size=shape) for shape in shapes]
        if device == cuda.current_device():
            launch(aligned(x), layers, ys)
        else:
            with cuda.device(device):
                launch(aligned(x), layers, ys)
        return ys

    return run


def _has_trellis(weights: Sequence[ResidentWeight]) -> bool:
    """Each weight with trellis codes rotates the input in its own way, so it shares no launch."""
    return TRELLIS in [w.codebook for w in weights]


def bind_products(
    x: Tensor, weights: Sequence[ResidentWeight], biases: Sequence[Tensor | None], activation: str | None
) -> BoundProducts | None:
    copies: list[Tensor] = []
    run = None if _has_trellis(weights) else _bind(x, weights, biases, activation, copies)
    return None if copies else run  # a copy would miss later writes to its original


def products(
    x: Tensor, weights: Sequence[ResidentWeight], biases: Sequence[Tensor | None], activation: str | None = None
) -> list[Tensor]:
    """Returns `x @ w.T + bias` for each weight, or with an activation only `activation(first) * second`."""
    copies: list[Tensor] = []
    if _has_trellis(weights):
        multiply = linear
    elif run := _bind(x, weights, biases, activation, copies):
        return run(x)
    else:
        multiply = _dense_linear
    return _activate([multiply(x, w, bias) for w, bias in zip(weights, biases, strict=True)], activation)


def linear(x: Tensor, w: ResidentWeight, bias: Tensor | None) -> Tensor:
    return _trellis_linear(x, w, bias) if w.codebook == TRELLIS else products(x, (w,), (bias,))[0]


def _activate(ys: list[Tensor], activation: str | None) -> list[Tensor]:
    return [reference.ACTIVATIONS[activation](ys[0]).mul_(ys[1])] if activation else ys


def _trellis_linear(x: Tensor, w: ResidentWeight, bias: Tensor | None) -> Tensor:
    copies: list[Tensor] = []
    if not (run := _bind(x, (w,), (None,), None, copies)):
        return _dense_linear(x, w, bias)
    y = rotated_product(lambda rotated: run(rotated)[0], x, w)
    return y if bias is None else y.add_(bias)


def _launch_dense(dense: Tensor, w: ResidentWeight, start: int, index: Tensor | None) -> bool:
    """Has the kernel fill `dense`. Returns whether it could."""
    copies: list[Tensor] = []
    facts, layer = describe_layer(w, None, dense.dtype, copies)
    form = form_of_layer(facts, dense.get_device())
    with cuda.device(dense.get_device()):
        variant = variants.dense(dense.dtype, form, indexed=index is not None)
        if len(dense) and _has_kernel_for(dense.dtype) and (kernel := _kernel(variant, dense)):
            kernel.prepare((), len(dense), arguments.address_of)(layer, dense, start, index)
            return True
    return False


def _fill(dense: Tensor, w: ResidentWeight, start: int = 0, index: Tensor | None = None) -> Tensor:
    """Fills `dense` with the rows of `w` from `start` on, or with those that `index` names."""
    if w.codebook != TRELLIS and _launch_dense(dense, w, start, index):
        return dense
    if index is None:
        index = torch.arange(start, start + len(dense), device=dense.device)
    for slab in reference.slabs(w, len(dense)):
        dense[slab] = _trellis_rows(w, index[slab]) if w.codebook == TRELLIS else reference.rows(w, index[slab])
    return dense


def _trellis_rows(w: ResidentWeight, index: Tensor) -> Tensor:
    values = index.new_empty((len(index), w.in_features), dtype=torch.float32)
    return undo_rotation(values, w) if _launch_dense(values, w, 0, aligned(index)) else reference.rows(w, index)


def _slabs(w: ResidentWeight, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields runs of rows with their dense values. Each run overwrites the last one's."""
    slabs = list(row_slabs(w.out_features, w.in_features, SLAB_ELEMENTS))
    room = like.new_empty((slabs[0].stop, w.in_features))
    return ((slab, _fill(room[: slab.stop - slab.start], w, slab.start)) for slab in slabs)


def _dense_linear(x: Tensor, w: ResidentWeight, bias: Tensor | None) -> Tensor:
    y = x.new_empty((*x.shape[:-1], w.out_features))
    if not y.numel():
        return y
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
    index = aligned(index.long())
    torch._assert_async(((index >= 0) & (index < w.out_features)).all(), "An index is outside the embedding table.")
    return _fill(index.new_empty((len(index), w.in_features), dtype=torch.float32), w, index=index)


def dequantize(w: ResidentWeight, dtype: torch.dtype) -> Tensor:
    return _fill(w.qweight.new_empty((w.out_features, w.in_features), dtype=dtype), w)


def _expert_kernel(x: Tensor, facts: Facts, experts: int) -> Kernel | None:
    device = x.get_device()
    form = form_of_layer(facts, device)
    if not len(x) or not _has_kernel_for(x.dtype):
        return None
    with cuda.device(device):
        return _kernel(variants.for_experts(x.dtype, form, len(x), experts, loading.card_of(device)), x)


def expert_linear(x: Tensor, w: ResidentWeight, expert_index: Tensor, height: int) -> Tensor:
    """As `reference.expert_linear`. For trellis codes, `x` must be rotated already."""
    copies: list[Tensor] = []
    facts, layer = describe_layer(w, None, x.dtype, copies)
    experts = w.out_features // height
    if not (kernel := _expert_kernel(x, facts, experts)):
        return reference.expert_linear(x, w, expert_index, height)
    y = x.new_empty((len(x), height))
    with cuda.device(x.get_device()):
        launch = kernel.prepare((height,), len(x), arguments.address_of, experts)
        launch(aligned(x), (layer._replace(height=height),), [y], aligned(expert_index.long()))
    return y


def _stack_linear(x: Tensor, w: ResidentWeight, index: Tensor, height: int, int8: bool) -> Tensor:
    if w.codebook != TRELLIS:
        return with_input_scales(expert_linear, x, w, index, height)
    index = index.to(x.device)
    facts, _ = describe_layer(w, None, x.dtype, [])
    if not _expert_kernel(x, facts, w.out_features // height):
        return reference.BACKEND.expert_linear(x, w, index, height, int8)
    return rotated_product(lambda rotated: expert_linear(rotated, w, index, height), x, w, index)


BACKEND = Backend(
    device_type="cuda",
    is_on_device=lambda tensor: is_on_gpu(tensor),
    codebooks=KERNEL_CODEBOOKS,
    name=lambda device, w: loading.kernel_name(cuda.current_device() if device.index is None else device.index, w),
    linear=lambda x, w, bias, int8: linear(x, w, bias),
    input_grad=input_grad,
    rows=rows,
    expert_linear=_stack_linear,
    unavailable=_unavailable,
    products=products,
    bind_products=bind_products,
    dequantize=dequantize,
)
