"""Guesses what kind of part a module is from its children and its signature. A probe then checks the guess."""

from torch import nn

from ...nn.convert import LINEAR_KINDS
from ...nn.experts import QuantExperts
from ...nn.layer import QuantLayer
from ..calls import NotFusable, parameters_of
from ..modules import is_linear, original_class
from ..plan import Part


def guess_part(module: nn.Module) -> Part | None:
    if looks_like_block(module) or (looks_like_attention(module) and holds_attention(module)):
        return "block"
    if looks_like_attention(module):
        return "attention"
    if looks_like_experts(module):
        return "experts"
    return "MLP" if looks_like_mlp(module) and not takes_mask(module) else None


def takes_mask(module: nn.Module) -> bool:
    return "attention_mask" in parameters_of(original_class(module).forward)


def looks_like_attention(module: nn.Module) -> bool:
    """Attention has an output layer, and either one layer for q, k and v or one for each."""
    return sum(map(is_linear, module.children())) in (2, 4) and takes_mask(module)


def holds_attention(module: nn.Module) -> bool:
    """Whether a child has linear layers and takes a mask, so that the module's own layers play some other part."""
    return any(takes_mask(child) and any(map(is_linear, child.modules())) for child in module.children())


def check_matrices_are_packed(module: nn.Module) -> None:
    """Refuses attention or an MLP with a child that holds a matrix, but is not a plain packed layer."""
    for name, child in module.named_children():
        if is_linear(child):
            continue
        if isinstance(child, LINEAR_KINDS):
            raise NotFusable(
                f"{name} has its own forward" if isinstance(child, QuantLayer) else f"{name} is not quantized"
            )
        if isinstance(child, QuantLayer) or any(each.dim() > 1 for each in child.parameters()):
            raise NotFusable(
                f"it has a layer of a kind that fusion does not support ({name}, a {type(child).__name__})"
            )


def looks_like_mlp(module: nn.Module) -> bool:
    return sum(map(is_linear, module.children())) in (2, 3)


def looks_like_experts(module: nn.Module) -> bool:
    """Whether the module itself holds two stacks of experts: gate and up, and down."""
    return sum(isinstance(child, QuantExperts) for child in module.children()) == 2


def looks_like_mixture(module: nn.Module) -> bool:
    """Whether there are experts anywhere inside the module."""
    return any(isinstance(inner, QuantExperts) for inner in module.modules())


def looks_like_feed_forward(module: nn.Module) -> bool:
    return looks_like_mlp(module) or looks_like_mixture(module)


def looks_like_block(module: nn.Module) -> bool:
    attentions = [child for child in module.children() if looks_like_attention(child)]
    feed_forwards = [child for child in module.children() if looks_like_feed_forward(child) and child not in attentions]
    return len(attentions) == len(feed_forwards) == 1 and takes_mask(module)
