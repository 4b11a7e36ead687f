"""Guesses what kind of part a module is from its children and its signature. A probe then checks the guess."""

from torch import nn

from ...nn.convert import LINEAR_KINDS
from ...nn.experts import QuantExperts
from ...nn.layer import QuantLayer
from ..calls import NotFusable, parameters_of
from ..modules import is_packed, linear_of, original_class
from ..plan import Part

# Attention alone has two or four layers. With cross attention and a gated MLP, a block has eleven.
_LAYERS_IN_A_BLOCK = range(4, 12)


def guess_part(module: nn.Module, is_in_list: bool) -> Part | None:
    """`is_in_list` says whether the module is an item of a `ModuleList`, as blocks are."""
    holds_attention = any(map(_has_layers_and_a_mask, module.children()))
    if looks_like_attention(module) and not holds_attention:
        return "attention"
    if (is_in_list or _has_attention_beside_an_mlp(module)) and count_packed(module) in _LAYERS_IN_A_BLOCK:
        return "block"
    if looks_like_experts(module):
        return "experts"
    if takes_mask(module) or holds_attention:
        return None
    if any(map(looks_like_experts, module.children())):
        return "mixture"
    return "MLP" if looks_like_mlp(module) else None


def count_packed(module: nn.Module) -> int:
    return sum(map(is_packed, module.modules()))


def _count_own_layers(module: nn.Module) -> int:
    return sum(linear_of(child) is not None for child in module.children())


def takes_mask(module: nn.Module) -> bool:
    return not {"attention_mask", "mask"}.isdisjoint(parameters_of(original_class(module).forward))


def _has_layers_and_a_mask(module: nn.Module) -> bool:
    return takes_mask(module) and count_packed(module) > 0


def _has_attention_beside_an_mlp(module: nn.Module) -> bool:
    has_mlp = looks_like_mlp(module) or any(map(looks_like_mlp, module.children())) or looks_like_mixture(module)
    return takes_mask(module) and has_mlp and any(map(looks_like_attention, module.children()))


def looks_like_attention(module: nn.Module) -> bool:
    """Attention has an output layer, and either one layer for q, k and v or one for each."""
    return _count_own_layers(module) in (2, 4) and takes_mask(module)


def looks_like_mlp(module: nn.Module) -> bool:
    return _count_own_layers(module) in (2, 3)


def looks_like_experts(module: nn.Module) -> bool:
    """Whether the module itself holds two stacks of experts: gate and up, and down."""
    return sum(isinstance(child, QuantExperts) for child in module.children()) == 2


def looks_like_mixture(module: nn.Module) -> bool:
    """Whether there are experts anywhere inside the module."""
    return any(isinstance(inner, QuantExperts) for inner in module.modules())


def check_matrices_are_packed(module: nn.Module) -> None:
    for name, child in module.named_children():
        if not linear_of(child):
            check_is_no_matrix(name, child)


def check_is_no_matrix(name: str, module: nn.Module) -> None:
    """Refuses a submodule that holds a matrix. Call it for those that are not plain packed layers."""
    if isinstance(module, LINEAR_KINDS):
        raise NotFusable(
            f"{name} has its own forward" if isinstance(module, QuantLayer) else f"{name} is not quantized"
        )
    if isinstance(module, QuantLayer) or any(each.dim() > 1 for each in module.parameters()):
        raise NotFusable(f"it has a layer of a kind that fusion does not support ({name}, a {type(module).__name__})")
