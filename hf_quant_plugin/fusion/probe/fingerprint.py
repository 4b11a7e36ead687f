"""Summarises all that a probe reads from a module and a call, so that equal layers are probed only once."""

from collections.abc import Hashable
from types import BuiltinFunctionType, FunctionType

import torch
from torch import Tensor, nn

from ...compat.experts import unwrapped
from ...nn.experts import QuantExperts
from ...nn.stack_view import StackView
from ..calls import Call
from ..modules import is_config, is_dense_linear, linear_of, original_class, own_attributes


def fingerprint_module(module: nn.Module | None, hides_index: bool) -> object:
    """Returns a value that is equal for modules whose probes must come out the same."""
    if module is None:
        return None
    if layer := linear_of(module):  # the runtime checks an adapter, and no plan depends on it
        return type(layer), layer.weight.shape
    if type(module) is nn.Linear:
        return is_dense_linear(module), *map(_fingerprint_value, module._parameters.values())
    if type(module) is QuantExperts:
        return module.layout
    values = {**own_attributes(module), **module._parameters, **module._buffers}
    if hides_index and type(values.get("layer_idx")) is int:
        del values["layer_idx"]
    kind = original_class(module)
    return (
        kind,
        kind.forward,
        *((name, _fingerprint_value(value)) for name, value in values.items()),
        *((name, fingerprint_module(child, hides_index)) for name, child in module._modules.items()),
    )


def _fingerprint_value(value: object) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, StackView):
        return value.layer.layout, value.transposed
    if value is None or isinstance(value, FunctionType | BuiltinFunctionType | type):
        return value
    if is_config(value):
        return type(value), repr(vars(unwrapped(value)))
    if isinstance(value, bool | int | float | str | tuple | list | dict | torch.dtype):
        return repr(value)
    return object()  # nothing is known about it, so it equals no other value


def fingerprint_sizes(call: Call) -> Hashable:
    """Returns the sizes that a probe takes from a real call."""
    mask, hidden = call.get("mask"), call.hidden
    mask_has_all_rows = isinstance(mask, Tensor) and mask.shape[2:3] > hidden.shape[1:2]
    first_of_pairs = [value[0] for value in call.values.values() if type(value) is tuple and value]
    widths = [each.shape[-1] for each in (hidden, *first_of_pairs) if isinstance(each, Tensor) and each.ndim]
    return mask_has_all_rows, *widths, *(call.values[name].shape[1:2] for name in call.names_of("bias", "cross_bias"))
