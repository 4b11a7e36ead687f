"""What every quantized layer shares: holding, moving, saving and rewriting a packed weight."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..kernels import ops
from ..kernels.resident import Resident
from ..methods.rewrite import rescaled, rewritten, uniform_factor
from ..weight import TENSOR_NAMES, QuantWeight, Scheme, in_input_order, in_stored_order
from .lazy_weight import LazyWeight, model_is_running

ANCHOR = "dtype_anchor"  # see convert.anchor_dtype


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


class QuantLayer(nn.Module):
    """Mixed into a dense layer's class by `convert.quantize_layer`."""

    quant: QuantState
    bias: Any
    transposed: ClassVar[bool] = False  # whether `.weight` is [in, out]

    def resident(self) -> Resident:
        p: Any = self._parameters
        q = self.quant
        tensors = (p["qweight"], p["scale"], p["zero_point"], p["input_scale"])
        return Resident(*tensors, q.out_features, q.in_features, q.bits, q.group_size, q.gain)

    @property
    def order(self) -> Tensor | None:
        """The weight's `input_order`. A kernel knows nothing of it, and takes `in_stored_order(x, order)`."""
        return self._parameters.get("input_order")

    @property
    def is_plain(self) -> bool:
        """Whether `resident()` is the whole of the weight, with its groups along the inputs."""
        return self.order is None and not self.resident().shares_scales

    def stored(self) -> QuantWeight:
        return replace(ops.to_stored(self.resident()), input_order=self.order)

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.quant.bits, self.quant.group_size, self._parameters["zero_point"] is None)

    def descriptor(self) -> Tensor:
        """What a checkpoint stores as `<layer>.weight`: the sizes that packed shapes leave open."""
        q = self.quant
        return torch.tensor([q.out_features, q.in_features, q.bits, q.group_size], dtype=torch.int32, device="cpu")

    def _check_descriptor(self, found: Tensor, prefix: str) -> None:
        if found.shape != (4,) or found.tolist() != self.descriptor().tolist():
            described = found.tolist() if found.shape == (4,) else f"a tensor of shape {list(found.shape)}"
            raise ValueError(
                f"{prefix}weight is {described}; this layer's [out, in, bits, group_size] is "
                f"{self.descriptor().tolist()}. Load the checkpoint with from_pretrained."
            )

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        x = in_stored_order(x, self.order)
        return ops.linear(x, self.resident(), bias, self.quant.int8_activations and not self.training)

    def look_up(self, index: Tensor) -> Tensor:
        return in_input_order(ops.rows(self.resident(), index), self.order).to(self.quant.dtype)

    def dense(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values of `.weight`."""
        dense = in_input_order(ops.dequantize(self.resident(), dtype or self.quant.dtype), self.order)
        return dense.T.contiguous() if self.transposed else dense

    def hold(self, tensors: dict[str, Tensor | None] | dict[str, Tensor]) -> None:
        """Takes `tensors` as new parameters, which no other layer shares."""
        for name in TENSOR_NAMES:
            tensor = tensors.get(name)
            parameter = None if tensor is None else nn.Parameter(tensor.detach(), requires_grad=False)
            self._parameters[name] = parameter

    def tie_to(self, owner: "QuantLayer") -> None:
        self.quant = owner.quant
        self._parameters.update({name: owner._parameters[name] for name in TENSOR_NAMES})

    def swap_data(self, tensors: dict[str, Tensor | None] | dict[str, Tensor]) -> None:
        """Changes the parameters in place, so that tied layers follow."""
        for name, tensor in tensors.items():
            parameter = self._parameters[name]
            if parameter is not None and tensor is not None:
                parameter.data = tensor

    def store(self, weight: QuantWeight) -> None:
        self.swap_data(ops.to_resident(weight).tensors())

    # Reading and writing `.weight`.

    @property
    def weight(self) -> Tensor:
        return LazyWeight.of(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, LazyWeight) and value.is_whole() and value.layer.transposed == self.transposed:
            self.tie_to(value.layer)
        else:
            self.write(value)

    def _accepts_write(self, at_run_time: bool) -> bool:
        if self.quant.loading and not at_run_time:
            return False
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
            self.store(rescaled(self.stored(), factor))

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
        old, new = (old.T, new.T) if self.transposed else (old, new)
        self.store(rewritten(self.stored(), new.float() / self.quant.gain, changed=new != old))

    # nn.Module's hooks.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        qweight = self.resident().qweight
        probe = fn(qweight.new_empty(0, dtype=self.quant.dtype))
        self.quant.dtype = probe.dtype
        moves = probe.device != qweight.device and not self.quant.loading
        if moves:
            self.swap_data(self.stored().tensors())
        packed = {id(self._parameters[name]) for name in TENSOR_NAMES}

        def without_casting_packed(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if id(tensor) in packed and result.dtype != tensor.dtype else result

        super()._apply(without_casting_packed, recurse)
        if moves:
            self.store(self.stored())
        return self

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + ANCHOR, None)
        if not self.quant.loading:
            destination.update({prefix + name: tensor.detach() for name, tensor in self.stored().tensors().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if self.quant.loading:
            super()._load_from_state_dict(state_dict, prefix, *args)
            return
        *_, errors = args
        if (anchor := self._parameters.get(ANCHOR)) is not None:
            state_dict[prefix + ANCHOR] = anchor
        current = self.stored()
        incoming = {name: state_dict[prefix + name] for name in TENSOR_NAMES if prefix + name in state_dict}
        if incoming or prefix + "weight" in state_dict:
            try:
                current.check_replacement(incoming, prefix)
                if prefix + "weight" in state_dict:
                    self._check_descriptor(state_dict.pop(prefix + "weight"), prefix)
            except ValueError as error:
                errors.append(str(error))
                return
            # Loading copies into tensors of the incoming dtypes, which leaves the old ones whole.
            blanks: dict[str, Any] = {
                name: torch.empty_like(tensor, device=current.qweight.device) for name, tensor in incoming.items()
            }
            current = replace(current, **blanks)
        self.swap_data(current.tensors())
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.store(self.stored())

    def extra_repr(self) -> str:
        q = self.quant
        return f"{q.out_features} x {q.in_features}, bits={q.bits}, group_size={q.group_size}"
