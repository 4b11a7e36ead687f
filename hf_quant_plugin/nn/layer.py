"""What every quantized layer shares: holding, moving, saving and rewriting a packed weight."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..kernels import ops, reference
from ..kernels.resident import ResidentWeight
from ..log import warn_once
from ..methods.rewrite import requantize, rescale_weight, uniform_factor
from ..tensor.weight import TENSOR_NAMES, QuantWeight, Scheme, in_input_order, in_stored_order
from .lazy_weight import LazyWeight, model_is_running
from .shards import gather_shards, is_sharded, sharded_like

ANCHOR = "dtype_anchor"  # see convert.anchor_dtype
_NO_ADAPTER = (
    "this model is being trained with no adapter. Quantized weights never learn, so only its dense parameters will. "
    "Add one with peft.get_peft_model, or call model.dequantize()."
)


@dataclass(frozen=True)
class Writes:
    """Sums over the writes to a weight."""

    weight: float = 0.0  # of its squares
    error: float = 0.0  # of the squares of what rounding missed
    change: float = 0.0  # of the squares of the change asked for
    kept: float = 0.0  # of that change times the one made

    def __add__(self, other: "Writes") -> "Writes":
        return Writes(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        error = (self.error / self.weight) ** 0.5 if self.weight else 0.0
        return f"an added error of {error:.2%} of the weights, with {self.kept / self.change:.0%} of the change kept"


@dataclass
class QuantState:
    """What a layer knows beside its tensors. Tied layers share one."""

    out_features: int
    in_features: int
    bits: int
    group_size: int
    dtype: torch.dtype  # of `.weight`, and of an embedding's output
    gain: float = 1.0  # rescales that the model applied to itself while running
    int8_activations: bool = True
    loading: bool = True  # transformers initialises modules after it loads them; those writes are dropped
    has_adapter: bool = False  # the model has one, here or elsewhere
    is_shard: bool = False  # this is one rank's part of a tensor-parallel layer
    unbiased_writes: bool = False  # see `requantize`
    writes: Writes = field(default_factory=Writes)


class QuantLayer(nn.Module):
    """Mixed into a dense layer's class by `convert.quantize_layer`."""

    quant: QuantState
    bias: Any
    transposed: ClassVar[bool] = False  # whether `.weight` is [in, out]

    def resident(self) -> ResidentWeight:
        p: Any = self._parameters
        q = self.quant
        tensors = (p["qweight"], p["scale"], p["zero_point"], p["input_scale"])
        return ResidentWeight(*tensors, q.out_features, q.in_features, q.bits, q.group_size, q.gain)

    @property
    def order(self) -> Tensor | None:
        """The weight's `input_order`. A kernel knows nothing of it, and takes `in_stored_order(x, order)`."""
        return self._parameters.get("input_order")

    @property
    def is_plain(self) -> bool:
        """Whether `resident()` is the whole of the weight, with its groups along the inputs."""
        return self.order is None and not self.resident().shares_scales

    def _gathered(self) -> ResidentWeight:
        """`resident()`, outside a forward pass. Under FSDP2 every rank must call it."""
        w = self.resident()
        return w._replace(**{name: gather_shards(tensor) for name, tensor in w.tensors().items()})

    def stored(self) -> QuantWeight:
        w, order = self._gathered(), gather_shards(self.order)
        device = w.qweight.device
        if w.is_tiled and device.type not in ("cpu", "meta"):  # something moved the tensors behind the layer's back
            on_cpu: dict[str, Any] = {name: t.cpu() for name, t in w.tensors().items() if t is not None}
            return replace(ops.to_stored(w._replace(**on_cpu)), input_order=order).to(device)
        return replace(ops.to_stored(w), input_order=order)

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.quant.bits, self.quant.group_size, self._parameters["zero_point"] is None)

    def descriptor(self) -> Tensor:
        """What a checkpoint stores as `<layer>.weight`: the sizes that packed shapes leave open."""
        q = self.quant
        if q.is_shard:
            raise ValueError("A tensor-parallel quantized model cannot be saved. Load it without tp_size to save it.")
        return torch.tensor([q.out_features, q.in_features, q.bits, q.group_size], dtype=torch.int32, device="cpu")

    def _check_descriptor(self, found: Tensor, prefix: str) -> None:
        if found.shape != (4,) or found.tolist() != self.descriptor().tolist():
            described = found.tolist() if found.shape == (4,) else f"a tensor of shape {list(found.shape)}"
            raise ValueError(
                f"{prefix}weight is {described}; this layer's [out, in, bits, group_size] is "
                f"{self.descriptor().tolist()}. Load the checkpoint with from_pretrained."
            )

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.training and not self.quant.has_adapter and torch.is_grad_enabled() and not is_compiling():
            warn_once(_NO_ADAPTER)
        x = in_stored_order(x, self.order)
        return ops.linear(x, self.resident(), bias, self.quant.int8_activations and not self.training)

    def look_up(self, index: Tensor) -> Tensor:
        return in_input_order(ops.rows(self.resident(), index), self.order).to(self.quant.dtype)

    def dense(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values of `.weight`."""
        dense = in_input_order(ops.dequantize(self._gathered(), dtype or self.quant.dtype), gather_shards(self.order))
        return dense.T.contiguous() if self.transposed else dense

    def hold(self, tensors: dict[str, Tensor | None] | dict[str, Tensor]) -> None:
        """Takes `tensors` as new parameters, which no other layer shares."""
        for name in TENSOR_NAMES:
            tensor = tensors.get(name)
            parameter = None if tensor is None else nn.Parameter(tensor.detach(), requires_grad=False)
            self._parameters[name] = parameter

    def anchor(self, dtype: torch.dtype) -> None:
        """Puts an empty parameter of `dtype` before the others."""
        device = self.resident().qweight.device
        empty = torch.empty(0, dtype=dtype, device="cpu" if device.type == "meta" else device)
        others = {name: value for name, value in self._parameters.items() if name != ANCHOR}
        self._parameters = {ANCHOR: nn.Parameter(empty, requires_grad=False), **others}

    def tie_to(self, owner: "QuantLayer") -> None:
        self.quant = owner.quant
        self._parameters.update({name: owner._parameters[name] for name in TENSOR_NAMES})
        ours, theirs = (getattr(vars(layer).get("_hf_hook"), "weights_map", None) for layer in (self, owner))
        if ours is None or theirs is None:
            return
        if hasattr(ours, "dataset") and hasattr(theirs, "dataset"):  # both are offloaded, under the owner's names
            index = ours.dataset.index
            for name in (name for name in TENSOR_NAMES if theirs.prefix + name in index):
                index.setdefault(ours.prefix + name, index[theirs.prefix + name])

    def swap_data(self, tensors: dict[str, Tensor | None] | dict[str, Tensor]) -> None:
        """Changes the parameters in place, so that tied layers follow."""
        for name, tensor in tensors.items():
            parameter = self._parameters[name]
            if parameter is not None and tensor is not None:
                parameter.data = tensor

    def store(self, weight: QuantWeight) -> None:
        # An offloading hook swaps in a checkpoint's tensors, and may save those that it finds.
        offloaded = weight.qweight.is_meta or getattr(vars(self).get("_hf_hook"), "offload", False)
        self.swap_data(weight.tensors() if offloaded else ops.to_resident(weight).tensors())

    # Reading and writing `.weight`.

    @property
    def weight(self) -> Tensor:
        return LazyWeight.of(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
            if name == "_hf_hook":
                self._suit_hook(value)
            elif name == "qweight" and is_sharded(value) and value.dim() == 4 and not value.is_cpu:
                raise RuntimeError("Move a quantized model to its device with model.to(...) before fully_shard.")
        elif isinstance(value, LazyWeight) and value.is_whole() and value.layer.transposed == self.transposed:
            self.tie_to(value.layer)
        else:
            self.write(value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == "_hf_hook" and not self.quant.loading:
            self.store(self.stored())

    def _suit_hook(self, hook: Any) -> None:
        """accelerate has just placed this layer's tensors. It will bring offloaded ones back from the state dict."""
        qweight = self.resident().qweight
        if self.quant.loading or qweight.is_cpu or isinstance(getattr(hook, "weights_map", None), dict):
            return
        self.store(self.stored())
        if qweight.is_meta:
            self.anchor(self.quant.dtype)  # its scales are floats now

    def _accepts_write(self, at_run_time: bool) -> bool:
        if self.quant.loading and not at_run_time:
            return False
        if is_sharded(self.resident().qweight) and not at_run_time:
            raise RuntimeError("This quantized weight is sharded, and cannot be written. Do that in a single process.")
        if self.resident().qweight.is_meta and not at_run_time:
            raise RuntimeError("This quantized weight is offloaded, so a write would be lost. Load it on a device.")
        return True

    def rescale(self, factor: float) -> None:
        """Multiplies the weight by a number, without rounding it again."""
        at_run_time = model_is_running()
        if not self._accepts_write(at_run_time):
            return
        if at_run_time:
            # The model does not save that it did this, and will do it again after a reload.
            self.quant.gain *= factor
        else:
            self.store(rescale_weight(self.stored(), factor))

    def write(self, values: Tensor) -> None:
        """Makes `values` the weight, rounding again only the groups that differ."""
        if not isinstance(values, Tensor) or values.shape != self.weight.shape:
            found = list(values.shape) if isinstance(values, Tensor) else values
            raise ValueError(
                f"A quantized weight of shape {list(self.weight.shape)} cannot become {found}. "
                "Call model.dequantize() first, or leave this layer dense."
            )
        if not self._accepts_write(at_run_time=False):
            return
        old = self.dense(values.dtype if values.is_floating_point() else None)
        new = values.detach().clone().to(old)
        if torch.equal(new, old):
            return
        if (factor := uniform_factor(old, new)) is not None:
            self.rescale(factor)
            return
        wanted, changed = (new.T, (new != old).T) if self.transposed else (new, new != old)
        self.store(requantize(self.stored(), wanted.float() / self.quant.gain, changed, self.quant.unbiased_writes))
        asked, made = new.float() - old.float(), self.dense(old.dtype).float() - old.float()
        products = (new.float().square(), (asked - made).square(), asked.square(), asked * made)
        self.quant.writes += Writes(*(each.sum().item() for each in products))

    # nn.Module's hooks.

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """The model lists the anchor. accelerate and FSDP2 ask the layer, and would look for it in the state dict."""
        return (pair for pair in super().named_parameters(*args, **kwargs) if not pair[0].endswith(ANCHOR))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        qweight = self.resident().qweight
        probe = fn(torch.empty(0, dtype=self.quant.dtype, device=qweight.device))
        self.quant.dtype = probe.dtype
        moves = probe.device != qweight.device and not self.quant.loading and not is_sharded(qweight)
        if moves:
            self.swap_data(reference.to_resident(self.stored()).tensors())
        packed = {id(self._parameters[name]) for name in TENSOR_NAMES}

        def without_casting_packed(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if id(tensor) in packed and result.dtype != tensor.dtype else result

        super()._apply(without_casting_packed, recurse)
        if moves and not probe.is_meta:
            self.store(self.stored())
        return self

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + ANCHOR, None)
        if not self.quant.loading:
            for name, tensor in self.stored().tensors().items():
                destination[prefix + name] = sharded_like(tensor.detach(), self._parameters[name])

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if self.quant.loading:
            super()._load_from_state_dict(state_dict, prefix, *args)
            return
        *_, errors = args
        if (anchor := self._parameters.get(ANCHOR)) is not None:
            state_dict[prefix + ANCHOR] = anchor
        incoming = {
            name: gather_shards(state_dict[prefix + name]) for name in TENSOR_NAMES if prefix + name in state_dict
        }
        if not incoming and prefix + "weight" not in state_dict:
            super()._load_from_state_dict(state_dict, prefix, *args)
            return
        current, held = self.stored(), self.resident()
        try:
            current.check_replacement(incoming, prefix)
            if prefix + "weight" in state_dict:
                self._check_descriptor(state_dict.pop(prefix + "weight"), prefix)
        except ValueError as error:
            errors.append(str(error))
            return
        if is_sharded(held.qweight):  # FSDP2 holds on to these parameters, so their layout has to stay
            weight = replace(current, **incoming)
            resident = ops.to_resident(weight.to("cpu")) if held.is_tiled else reference.to_resident(weight)
            for name, tensor in resident.tensors().items():
                if tensor is not None:
                    state_dict[prefix + name] = sharded_like(tensor, self._parameters[name])
            super()._load_from_state_dict(state_dict, prefix, *args)
            return
        # Loading copies into tensors of the incoming dtypes, which leaves the old ones whole.
        self.swap_data({name: torch.empty_like(t, device=held.qweight.device) for name, t in incoming.items()})
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.store(self.stored())

    def extra_repr(self) -> str:
        q = self.quant
        return f"{q.out_features} x {q.in_features}, bits={q.bits}, group_size={q.group_size}"


@contextmanager
def multiplying_with(products: Mapping[Any, Callable[[Tensor, Tensor | None], Tensor]]) -> Iterator[None]:
    """Has packed layers use other functions than their kernel."""
    for layer, product in products.items():
        vars(layer)["multiply"] = product
    try:
        yield
    finally:
        for layer in products:
            del vars(layer)["multiply"]
