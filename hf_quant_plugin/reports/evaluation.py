"""`evaluate`: how far a model's predictions are from a reference's."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..data.tokenizer import load_tokenizer
from ..structure.finite import has_finite_logits, not_finite_error
from ..structure.roles import context_length
from ..structure.vocabulary import vocabulary_size

MAX_TEXT_BYTES = 100_000_000
# Positions scored at once. A whole window of fp32 log-probabilities can take gigabytes.
_CHUNK = 128
_SLAB_ROWS = 4096


@dataclass(frozen=True)
class Evaluation:
    kl: float  # mean KL(reference || model) for each token, in nats
    perplexity: float
    reference_perplexity: float
    top1_agreement: float  # the share of positions where both put the same token first
    tokens: int


def evaluate(
    model: Any,
    reference: Any,
    text: str | os.PathLike[str] | Sequence[int] | Tensor,
    *,
    tokenizer: Any = None,
    windows: int = 16,
    window_length: int = 512,
) -> Evaluation:
    """Compares two causal language models on evenly spaced windows of a text.

    Args:
        model: Usually the quantized model.
        reference: Usually the dense one.
        text: The text, the path of a UTF-8 file, or token ids.
        tokenizer: Defaults to the one stored with `reference`.
        windows: The most windows to score. A short text gets as many as fit.
        window_length: Tokens in each, up to the model's context.
    """
    for name, value, least in (("windows", windows, 1), ("window_length", window_length, 2)):
        if not isinstance(value, int) or value < least:
            raise ValueError(f"{name} is {value!r}; it must be a whole number from {least}.")
    for name, value in (("model", model), ("reference", reference)):
        if not isinstance(value, nn.Module):
            raise TypeError(f"{name} must be a loaded model, not {type(value).__name__}.")
    ids = token_ids(text, tokenizer, reference)
    length = min(window_length, len(ids), context_length(reference.config))
    count = min(windows, len(ids) // length)
    stride = (len(ids) - length) // count

    with torch.no_grad(), _in_eval_mode(model, reference), _HalfProductsInFloat():
        totals = sum(_score(model, reference, ids[i * stride :][:length]) for i in range(count))
    kl, agreeing, loss, reference_loss = torch.as_tensor(totals).tolist()
    tokens, predicted = count * length, count * (length - 1)
    return Evaluation(
        kl / tokens, math.exp(loss / predicted), math.exp(reference_loss / predicted), agreeing / tokens, tokens
    )


@torch.no_grad()
def error_by_block(model: Any, reference: Any, window: Tensor) -> list[float]:
    """The relative error of the hidden state after each block, as a mean over tokens. Weights cannot be
    compared instead, as AWQ moves scales from layer to layer."""
    with _in_eval_mode(model, reference), _HalfProductsInFloat():
        outputs = [m(input_ids=window[None].to(m.device), output_hidden_states=True) for m in (model, reference)]
    ours, theirs = ([x.float().cpu() for x in getattr(each, "hidden_states", None) or ()][1:] for each in outputs)
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return []
    return [((x - y).norm(dim=-1) / y.norm(dim=-1)).nanmean().item() for x, y in zip(ours, theirs, strict=True)]


class _HalfProductsInFloat(TorchFunctionMode):
    """Most CPUs multiply fp16 and bf16 matrices many times slower than fp32 ones, and add up in fp32 anyway."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.linear and not kwargs and type(args[1]) is nn.Parameter:
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            if weight.is_cpu and weight.dim() == 2 and x.dtype == weight.dtype and weight.itemsize == 2:
                y = torch.cat([function(x.float(), slab.float()) for slab in weight.split(_SLAB_ROWS)], -1)
                return (y if bias is None else y.add_(bias)).to(x.dtype)
        return function(*args, **(kwargs or {}))


def token_ids(text: Any, tokenizer: Any, reference: Any) -> Tensor:
    if isinstance(text, os.PathLike) or (isinstance(text, str) and os.path.isfile(text)):
        _check_size(os.path.getsize(text))
        try:
            text = Path(text).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"{text} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    elif isinstance(text, str) and text.lower().endswith(".txt") and len(text.split()) == 1:
        raise FileNotFoundError(f"text is {text!r}, which looks like a path, but there is no such file.")
    if isinstance(text, str):
        _check_size(len(text))
        text = load_tokenizer(tokenizer, reference)(text, verbose=False)["input_ids"]
    if not isinstance(text, Tensor) and not all(isinstance(token, int) for token in text):
        raise TypeError("text must be one string, a path, or one sequence of token ids. Join several texts first.")
    ids = torch.as_tensor(text).squeeze(0)
    if ids.dim() != 1 or len(ids) < 2 or ids.is_floating_point():
        raise ValueError(
            f"text must give one sequence of at least 2 token ids; it gives {ids.dtype} {list(ids.shape)}."
        )
    vocabulary = vocabulary_size(reference)
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise ValueError(
            f"text has token ids outside the vocabulary of {vocabulary:,}. Is the tokenizer the right one?"
        )
    return ids.long()


def _check_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise ValueError(
            f"text is {size / 1e6:,.0f} MB; the limit is {MAX_TEXT_BYTES / 1e6:,.0f} MB. Pass a part of it."
        )


@contextmanager
def _in_eval_mode(*models: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for model in models for module in model.modules()]
    for model in models:
        model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _score(model: Any, reference: Any, window: Tensor) -> Tensor:
    """Sums over one window: KL, agreements, and the two models' losses."""
    logits, expected = (getattr(m(input_ids=window[None].to(m.device)), "logits", None) for m in (model, reference))
    if logits is None or expected is None or logits.shape != expected.shape or logits.shape[:2] != (1, len(window)):
        raise ValueError("evaluate needs two causal language models with the same vocabulary.")
    for name, values in (("reference", expected), ("model", logits)):
        if not has_finite_logits(values):
            raise not_finite_error(f"The {name}'s output")
    totals = torch.zeros(4, dtype=torch.float64)
    for start in range(0, len(window), _CHUNK):
        ours, theirs = (
            x[0, start : start + _CHUNK].to(logits.device).float().log_softmax(-1) for x in (logits, expected)
        )
        following = window[start + 1 : start + 1 + _CHUNK, None].to(logits.device)
        kl = torch.where(theirs == -math.inf, 0.0, theirs.exp() * (theirs - ours)).sum()
        agreeing = (ours.argmax(-1) == theirs.argmax(-1)).sum()
        losses = (-x.gather(1, following).sum() for x in (ours, theirs))
        totals += torch.stack([kl, agreeing, *losses]).cpu()
    return totals
