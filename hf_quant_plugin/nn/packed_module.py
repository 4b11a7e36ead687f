"""A module that holds one packed weight as its parameters, and computes with it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..kernels import ops
from ..kernels.resident import ResidentWeight, extra_tensors, layout_of, to_stream
from ..log import warn_once
from ..tensor.scheme import UNIFORM
from ..tensor.weight import TENSOR_NAMES, QuantWeight, in_input_order, in_stored_order
from .offload import is_offloaded, share_offloaded_tensors
from .shards import gather_shards, is_sharded
from .state import QuantState

ANCHOR = "dtype_anchor"  # see convert.anchor_dtype

_NO_ADAPTER = (
    "this model is being trained with no adapter. Quantized weights never learn, so only its dense parameters will. "
    "Add one with peft.get_peft_model, or call model.dequantize()."
)


class PackedModule(nn.Module):
    quant: QuantState
    bias: Any  # a parameter or None, which each dense class declares in its own way
    transposed: ClassVar[bool] = False  # whether `.weight` is [in, out]
    is_editable: ClassVar[bool] = True

    # The weight, in its two forms.

    def resident(self) -> ResidentWeight:
        """Returns the weight as the kernels take it, with no copy."""
        held, state = cast("dict[str, Tensor]", self._parameters), self.quant
        return ResidentWeight(
            held["qweight"],
            held["scale"],
            held["zero_point"],
            held["input_scale"],
            {} if state.codebook == UNIFORM else extra_tensors(held),  # every product asks, so skip the search
            state.out_features,
            state.in_features,
            state.bits,
            state.group_size,
            state.gain,
            state.codebook,
            layout_of(held["qweight"]),
        )

    def stored(self) -> QuantWeight:
        """Returns the weight as a checkpoint stores it. Under FSDP2 every rank must call this."""
        weight = ops.to_stored(self._gathered())
        if (order := self.order) is None:
            return weight
        return replace(weight, input_order=gather_shards(order).to(weight.qweight.device))

    def _gathered(self) -> ResidentWeight:
        w = self.resident()
        return w.with_tensors({name: gather_shards(tensor) for name, tensor in w.tensors().items()})

    @property
    def order(self) -> Tensor | None:
        """The weight's `input_order`. A kernel knows nothing of it, and takes `in_stored_order(x, order)`."""
        return self._parameters.get("input_order")

    @property
    def is_plain(self) -> bool:
        """Whether `resident()` is the whole of the weight, with its groups along the inputs."""
        return self.order is None and self.quant.margins is None and not self.resident().shares_scales

    @property
    def weight_shape(self) -> tuple[int, int]:
        """The shape of the dense weight that it stands for."""
        rows, columns = self.quant.out_features, self.quant.in_features
        if margins := self.quant.margins:
            rows, columns = rows - margins.rows_before, columns - margins.inputs_before - margins.inputs_after
        return (columns, rows) if self.transposed else (rows, columns)

    # Computing.

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.training and not self.quant.has_adapter and torch.is_grad_enabled() and not is_compiling():
            warn_once(_NO_ADAPTER)
        if (y := self._multiply_by_shortcut(x, bias)) is not None:
            return y
        x, int8 = in_stored_order(x, self.order), self.quant.int8_activations and not self.training
        if (margins := self.quant.margins) is None:
            return ops.linear(x, self.resident(), bias, int8)
        x = nn.functional.pad(x, (margins.inputs_before, margins.inputs_after))
        y = ops.linear(x, self.resident(), None, int8)[..., margins.rows_before :]
        return y.contiguous() if bias is None else y + bias.to(y.dtype)

    def _multiply_by_shortcut(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """On a GPU, takes the result from a launch that other layers share, or repeats the last launch."""
        held, state = cast("dict[str, Tensor]", self._parameters), self.quant
        if bias is not held.get("bias"):
            return None
        if state.shared_products and (y := state.shared_products(self, x)) is not None:
            return y
        if is_compiling() or held["qweight"].ndim != 2:  # only a checkpoint's layout has launches
            return None
        results = state.last_launch.run(x, (self,))
        return results[0] if results else None

    def look_up(self, index: Tensor) -> Tensor:
        return in_input_order(ops.rows(self.resident(), index), self.order).to(self.quant.dtype)

    def dense(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the values of `.weight` as a new tensor."""
        dense = ops.dequantize(self._gathered(), dtype or self.quant.dtype)
        if (order := self.order) is not None:
            dense = in_input_order(dense, gather_shards(order))
        if margins := self.quant.margins:
            columns = slice(margins.inputs_before, dense.shape[1] - margins.inputs_after)
            dense = dense[margins.rows_before :, columns].contiguous()
        return dense.T.contiguous() if self.transposed else dense

    # Changing the parameters.

    def hold(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes `tensors` as new parameters, which no other layer shares."""
        for name in TENSOR_NAMES:
            tensor = tensors.get(name)
            self._parameters[name] = None if tensor is None else nn.Parameter(tensor.detach(), requires_grad=False)

    def swap_data(self, tensors: Mapping[str, Tensor]) -> None:
        """Changes the parameters in place, so that tied layers follow."""
        for name, tensor in tensors.items():
            if (parameter := self._parameters[name]) is not None:
                parameter.data = tensor

    def store(self, weight: QuantWeight) -> None:
        """Replaces the weight with another of the same scheme, repacked for its device."""
        # An offloading hook swaps in a checkpoint's tensors, and may save those that it finds.
        keeps_layout = weight.qweight.is_meta or is_offloaded(self)
        self.swap_data(weight.tensors() if keeps_layout else ops.to_resident(weight).tensors())

    def tie_to(self, owner: "PackedModule") -> None:
        """Makes this layer share the weight of `owner`."""
        self.quant = owner.quant
        self._parameters.update({name: owner._parameters[name] for name in TENSOR_NAMES})
        share_offloaded_tensors(self, owner)

    def anchor(self, dtype: torch.dtype) -> None:
        """Puts an empty parameter of `dtype` before the others."""
        device = self.resident().qweight.device
        empty = torch.empty(0, dtype=dtype, device="cpu" if device.type == "meta" else device)
        others = {name: value for name, value in self._parameters.items() if name != ANCHOR}
        self._parameters = {ANCHOR: nn.Parameter(empty, requires_grad=False), **others}

    # nn.Module's own methods.

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Leaves out the anchor, which accelerate and FSDP2 would look for in the state dict. The model lists it."""
        parameters = super().named_parameters(prefix, recurse, remove_duplicate)
        return ((name, parameter) for name, parameter in parameters if not name.endswith(ANCHOR))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedModule":
        """Serves `to`, `half` and the like. A cast leaves the packed tensors alone, and a move repacks them."""
        qweight = self.resident().qweight
        target = fn(torch.empty(0, dtype=self.quant.dtype, device=qweight.device))
        self.quant.dtype = target.dtype
        moves = target.device != qweight.device and not self.quant.loading and not is_sharded(qweight)
        if moves:
            self.swap_data(to_stream(self.stored()).tensors())
        packed = {id(self._parameters[name]) for name in TENSOR_NAMES}

        def without_casting_packed(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if id(tensor) in packed and result.dtype != tensor.dtype else result

        super()._apply(without_casting_packed, recurse)
        if moves and not target.is_meta:
            self.store(self.stored())
        return self

    def extra_repr(self) -> str:
        state = self.quant
        return f"{state.out_features} x {state.in_features}, bits={state.bits}, group_size={state.group_size}"
