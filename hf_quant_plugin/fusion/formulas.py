"""The formulas that plans stand for, in plain torch. The probe compares a module's own code with these."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from .plan import NormPlan, RouterPlan, ScorePlan

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "relu": Tensor.relu,
    "relu2": lambda x: x.relu().square(),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
}


def apply_norm(plan: NormPlan, norm: nn.Module, x: Tensor) -> Tensor:
    """Normalises the last dimension of `x`, with the parameters of `norm`."""
    if plan.centre:
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + plan.eps).rsqrt()
    if plan.weight:
        x = x * (plan.offset + getattr(norm, plan.weight))
    return x + getattr(norm, plan.bias) if plan.bias else x


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor, style: str) -> Tensor:
    """Rotates `[batch, heads, tokens, head_dim]` by tables of `[batch, tokens, rotary_dim]`."""
    rotary_dim = cos.shape[-1]
    half = rotary_dim // 2
    if style == "pairs from the first half":
        cos, sin = (table[..., :half].repeat_interleave(2, -1) for table in (cos, sin))
    part, rest = x[..., :rotary_dim], x[..., rotary_dim:]
    if style == "halves":
        swapped = torch.cat([-part[..., half:], part[..., :half]], -1)
    else:
        swapped = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
    return torch.cat([part * cos[:, None] + swapped * sin[:, None], rest], -1)


def attend_with_weights(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, bias: Tensor | None, plan: ScorePlan
) -> tuple[Tensor, Tensor]:
    """Returns the output as `[batch, tokens, heads * head_dim]`, and the attention weights, both in fp32."""
    group = query.shape[1] // key.shape[1]
    key, value = (each.float().repeat_interleave(group, 1) for each in (key, value))
    scores = (query @ key.mT).mul_(plan.scale)
    if plan.cap:
        scores.div_(plan.cap).tanh_().mul_(plan.cap)
    if bias is not None:
        scores.add_(bias[..., : key.shape[2]])
    if plan.is_causal:
        mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril_()
    if mask is not None:
        mask = mask[..., : key.shape[2]]
        scores.add_(mask if mask.is_floating_point() else mask.float().log())
    weights = scores.softmax(-1)
    if plan.uses_sdpa:
        weights.masked_fill_(scores.isneginf().all(-1, keepdim=True), 0)
    return (weights @ value).transpose(1, 2).flatten(2), weights


def route(plan: RouterPlan, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """Returns each token's routing weight for each expert, which is 0 for those that it does not choose."""
    logits = functional.linear(x, tensors[plan.weight], tensors[plan.bias] if plan.bias else None)
    scores = logits.sigmoid() if plan.is_sigmoid else logits.softmax(-1)
    ranks = scores + tensors[plan.choice_bias] if plan.choice_bias else scores
    if plan.chosen_groups < plan.groups:
        grouped = ranks.unflatten(-1, (plan.groups, -1))
        best = grouped.topk(2).values.sum(-1).topk(plan.chosen_groups).indices
        is_chosen = functional.one_hot(best, plan.groups).any(-2)
        ranks = grouped.masked_fill(~is_chosen[..., None], -torch.inf).flatten(-2)
    weights = scores * functional.one_hot(ranks.topk(plan.chosen).indices, scores.shape[-1]).sum(-2)
    return plan.factor * (weights / weights.sum(-1, keepdim=True) if plan.normalises else weights)
