"""`evaluate`: how far a model's predictions are from a reference's."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..cache.install import packed_cache_argument
from ..data.media import find_media, load_processor, suffixes_for
from ..data.model_inputs import Inputs
from ..data.sequence import read_sequence
from ..data.tokenizer import load_tokenizer
from ..nn.modes import in_eval_mode
from ..structure.finite import has_finite_logits, not_finite_error
from ..structure.roles import context_length, transformers_part
from ..structure.vocabulary import find_output_embeddings, is_stock_model, vocabulary_size
from .agreement import Agreement, compare, read_inputs

# Positions scored at once. A whole window of fp32 log-probabilities can take gigabytes.
_CHUNK = 128
# Rows of a half-precision weight that are converted to fp32 at once.
_SLAB_ROWS = 4096


@dataclass(frozen=True)
class Evaluation:
    kl: float  # mean KL(reference || model) for each token, in nats
    perplexity: float
    reference_perplexity: float
    top1_agreement: float  # the share of positions where both put the same token first
    tokens: int


def evaluate(
    model: PreTrainedModel,
    reference: PreTrainedModel,
    text: str | os.PathLike[str] | Iterable[object] | Tensor,
    *,
    tokenizer: PreTrainedTokenizerBase | str | None = None,
    windows: int = 16,
    window_length: int = 512,
) -> Evaluation | Agreement:
    """Compares two models. Causal language models give an `Evaluation` of evenly spaced windows of a text.

    Other models, and images or sound, give an `Agreement`.

    Args:
        model: Usually the quantized model.
        reference: Usually the dense one.
        text: The text, the path of a data file or folder, records such as a Dataset's, or token ids.
            For other models, also a list of texts or of inputs, or a folder of images or sound.
        tokenizer: Or a processor. It defaults to the one stored with `reference`.
        windows: The most windows or samples to score. A short text gets as many as fit.
        window_length: Tokens in each, up to the model's context.
    """
    for name, value, least in (("windows", windows, 1), ("window_length", window_length, 2)):
        if not isinstance(value, int) or value < least:
            raise ValueError(f"{name} is {value!r}; it must be a whole number from {least}.")
    for name, value in (("model", model), ("reference", reference)):
        if not isinstance(value, nn.Module):
            raise TypeError(f"{name} must be a loaded model, not {type(value).__name__}.")
    ours, theirs = transformers_part(model), transformers_part(reference)
    if ours is not None and theirs is not None and not _scores_next_tokens(ours, theirs, text):
        tokenize, process = (cache(partial(load, tokenizer, theirs)) for load in (load_tokenizer, load_processor))
        return evaluate_samples(ours, theirs, read_inputs(text, theirs, tokenize, process, windows, window_length))
    return evaluate_tokens(model, reference, token_ids(text, tokenizer, reference), windows, window_length)


def _scores_next_tokens(model: PreTrainedModel, reference: PreTrainedModel, data: object) -> bool:
    # Old remote code may have a language model's head, and no `generate`.
    has_head = not is_stock_model(reference) and find_output_embeddings(reference) is not None
    if reference.config.is_encoder_decoder or not (model.can_generate() or reference.can_generate() or has_head):
        return False
    return not find_media(data, "test", suffixes_for(reference))


@torch.no_grad()
def evaluate_samples(model: PreTrainedModel, reference: PreTrainedModel, samples: Sequence[Inputs]) -> Agreement:
    with in_eval_mode(model, reference), _HalfProductsInFloat():
        return compare(model, reference, samples)


def evaluate_tokens(
    model: PreTrainedModel, reference: PreTrainedModel, ids: Tensor, windows: int, window_length: int
) -> Evaluation:
    length = min(window_length, len(ids), context_length(reference.config))
    count = min(windows, len(ids) // length)
    stride = (len(ids) - length) // count

    with torch.no_grad(), in_eval_mode(model, reference), _HalfProductsInFloat():
        totals = sum(_score_window(model, reference, ids[i * stride :][:length]) for i in range(count))
    kl, agreeing, loss, reference_loss = torch.as_tensor(totals).tolist()
    tokens, predicted = count * length, count * (length - 1)
    return Evaluation(
        kl=kl / tokens,
        perplexity=_perplexity(loss / predicted),
        reference_perplexity=_perplexity(reference_loss / predicted),
        top1_agreement=agreeing / tokens,
        tokens=tokens,
    )


def _perplexity(mean_loss: float) -> float:
    try:
        return math.exp(mean_loss)
    except OverflowError:  # a ruined model
        return math.inf


def token_ids(text: object, tokenizer: object, reference: PreTrainedModel) -> Tensor:
    """Returns the ids that `evaluate` scores for `text`. `reference` needs no weights."""
    return read_sequence(text, cache(lambda: load_tokenizer(tokenizer, reference)), vocabulary_size(reference))


@torch.no_grad()
def error_by_block(model: PreTrainedModel, reference: PreTrainedModel, window: Tensor) -> list[float]:
    """Returns the relative error of the hidden state after each block, as a mean over tokens.

    Weights cannot be compared instead, as AWQ moves scales from layer to layer.
    """
    with in_eval_mode(model, reference), _HalfProductsInFloat():
        ours, theirs = _block_outputs(model, window), _block_outputs(reference, window)
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return []
    return [((x - y).norm(dim=-1) / y.norm(dim=-1)).nanmean().item() for x, y in zip(ours, theirs, strict=True)]


def _block_outputs(model: PreTrainedModel, window: Tensor) -> list[Tensor]:
    output = model(input_ids=window[None].to(model.device), output_hidden_states=True)
    states = getattr(output, "hidden_states", None) or ()
    return [state.float().cpu() for state in states[1:]]  # the first is the embeddings' output


class _HalfProductsInFloat(TorchFunctionMode):
    """Runs a CPU's fp16 and bf16 linear layers in fp32.

    Most CPUs multiply those types many times slower, and add up in fp32 anyway.
    """

    def __torch_function__(
        self,
        function: Callable[..., Tensor],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Tensor:
        if function is nn.functional.linear and not kwargs and type(args[1]) is nn.Parameter:
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            if weight.is_cpu and weight.dim() == 2 and x.dtype == weight.dtype and weight.itemsize == 2:
                y = torch.cat([function(x.float(), slab.float()) for slab in weight.split(_SLAB_ROWS)], -1)
                return (y if bias is None else y.add_(bias)).to(x.dtype)
        return function(*args, **(kwargs or {}))


def _predict(model: PreTrainedModel, window: Tensor, name: str) -> Tensor:
    """Returns `[tokens, vocabulary]` logits. `name` says which of the two models it is."""
    output = model(input_ids=window[None].to(model.device), **packed_cache_argument(model))
    logits = getattr(output, "logits", None)
    if logits is None or logits.shape[:-1] != (1, len(window)):
        raise ValueError("evaluate needs two causal language models with the same vocabulary.")
    if not has_finite_logits(logits):
        raise not_finite_error(f"The {name}'s output")
    return logits[0]


def _score_window(model: PreTrainedModel, reference: PreTrainedModel, window: Tensor) -> Tensor:
    """Returns four sums over one window: the KL, the agreements, the model's loss and the reference's."""
    logits, expected = _predict(model, window, "model"), _predict(reference, window, "reference")
    if logits.shape != expected.shape:
        raise ValueError("evaluate needs two causal language models with the same vocabulary.")
    totals = torch.zeros(4, dtype=torch.float64)
    for start in range(0, len(window), _CHUNK):
        ours = logits[start : start + _CHUNK].float().log_softmax(-1)
        theirs = expected[start : start + _CHUNK].to(logits.device).float().log_softmax(-1)
        following = window[start + 1 : start + 1 + _CHUNK, None].to(logits.device)
        kl = torch.where(theirs == -math.inf, 0.0, theirs.exp() * (theirs - ours)).sum()
        agreeing = (ours.argmax(-1) == theirs.argmax(-1)).sum()
        losses = (-x.gather(1, following).sum() for x in (ours, theirs))
        totals += torch.stack([kl, agreeing, *losses]).cpu()
    return totals
