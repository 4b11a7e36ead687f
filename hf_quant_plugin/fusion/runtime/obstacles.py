"""Finds what keeps a module from running fused: the state of the thread, hooks, and tensors that no kernel takes."""

from collections.abc import Iterable
from types import FunctionType, MethodType

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils._device import DeviceContext

from ...kernels.cpu import fused
from ...nn.convert import QuantConv1D, QuantLinear
from ...nn.experts import QuantExperts, stack_views
from ...nn.layer import QuantLayer
from ..modules import is_adapted, is_packed, original_class
from .adapters import find_adapter_obstacle

GLOBAL_HOOKS = (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)
# What calling a packed layer runs. No probe runs these, as it has stubs in place of the layers.
LAYER_METHODS = ("__call__", "forward", "multiply")
_STOCK_METHODS = [getattr(kind, name) for kind in (QuantLinear, QuantConv1D, QuantExperts) for name in LAYER_METHODS]


def is_plain_inference() -> bool:
    """Whether nothing in this thread records, transforms or intercepts the operations of a forward pass."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or (torch._C._is_torch_function_mode_enabled() and _has_other_mode_than_default_device())
    )


def _has_other_mode_than_default_device() -> bool:
    """`torch.set_default_device` is a function mode too, but it changes nothing that fused code does."""
    return any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())


def find_interception(module: nn.Module) -> str | None:
    """Says what would be lost if the modules inside `module` were not called, or returns None."""
    if any(GLOBAL_HOOKS):
        return "a global hook is registered"
    if any(not is_packed(view.layer) for _, _, view in stack_views(module)):  # type: ignore[arg-type]
        return "its experts have an adapter"
    for name, inner in list(module.named_modules())[1:]:
        if inner._forward_hooks or inner._forward_pre_hooks:
            return f"{name} has a hook"
        if inner.training:
            return f"{name} is in training mode"
        if is_adapted(inner) and (obstacle := find_adapter_obstacle(inner)):
            return f"{name} {obstacle}"
        if method := _find_overridden_method(inner):
            return f"{name} has its own {method}"
    return None


def _find_overridden_method(module: nn.Module) -> str | None:
    """Returns the name of a method of the module's class that is hidden by an attribute of the module."""
    for name, value in vars(module).items():
        of_class = getattr(type(module), name, None)
        is_same = isinstance(value, MethodType) and value.__func__ is of_class and value.__self__ is module
        if isinstance(of_class, FunctionType) and not is_same:
            return name
    return None


def find_changed_class(module: nn.Module) -> str | None:
    """Says which class was changed in a way that a probe cannot see, or returns None.

    A probe runs the original class of a fused module, while `type(module)` gives users the fused subclass.
    """
    for inner in module.modules():
        kind = type(inner)
        if inner is not module and kind.__call__ is not nn.Module.__call__ and kind is not nn.ParameterDict:
            changed = ["__call__"]
        elif is_packed(inner):
            changed = [name for name in LAYER_METHODS if getattr(kind, name) not in _STOCK_METHODS]
        elif original_class(inner) is not kind:
            stock = vars(kind)["_stock_members"]
            changed = [name for name, now in vars(kind).items() if now is not stock.get(name) and _is_member(name, now)]
        elif hasattr(kind, "_unfused"):
            return f"the class of a module was replaced by {kind.__name__}"
        else:
            continue
        if changed:
            return f"{kind.__name__}.{changed[0]} was replaced"
    return None


def _is_member(name: str, value: object) -> bool:
    """Python itself adds data such as `__doc__` and `__annotations__` to a class."""
    return name != "_stock_members" and (callable(value) or not name.startswith("__"))


def has_kernel_for(module: nn.Module, hidden: Tensor, arguments: Iterable[object]) -> bool:
    """Whether a kernel runs on this input and these weights, which must not be sharded, offloaded or untiled."""
    if hidden.dtype not in fused.DTYPES or hidden.is_meta:
        return False
    if any(type(each) is Tensor and each.layout != torch.strided for each in arguments):
        return False
    parameters = (each for inner in module.modules() for each in inner._parameters.values() if each is not None)
    if not all(type(each) is nn.Parameter and each.device == hidden.device for each in parameters):
        return False
    layers = [each for each in module.modules() if is_packed(each)]
    return not hidden.is_cpu or all(layer.resident().is_tiled and not layer.quant.margins for layer in layers)


def find_unreadable_vector(module: nn.Module) -> str | None:
    """Says which bias or norm weight the C kernel cannot read in place, or returns None."""
    for path, inner in module.named_modules():
        if isinstance(inner, QuantLayer):
            bias = getattr(inner, "bias", None)
            if bias is not inner._parameters.get("bias"):
                return f"{path}.bias is not a parameter"
            if bias is not None and bias.shape != (inner.quant.out_features,):
                return f"{path}.bias has the shape {list(bias.shape)}"
        for name, parameter in dense_parameters(inner).items():
            if parameter.dim() == 1 and (fault := find_fault_for_kernel(parameter)):
                return f"{path}.{name} {fault}".lstrip(".")
    return None


def dense_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the module's own parameters, except those that make up a packed weight."""
    names = ["bias"] if isinstance(module, QuantLayer) else module._parameters
    return {name: each for name in names if (each := module._parameters.get(name)) is not None}


def find_fault_for_kernel(tensor: Tensor) -> str | None:
    """Says why the C kernel cannot read a CPU tensor of floats in place, or returns None."""
    if tensor.dtype not in fused.DTYPES:
        return f"is {tensor.dtype}"
    if tensor.layout != torch.strided or not tensor.is_contiguous() or tensor.is_neg():
        return "is not contiguous"
    return "is not aligned in memory" if tensor.data_ptr() % tensor.element_size() else None
