"""How far a model is from a reference, where there is no next token of a text to score."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..data.media import find_media, read_media, suffixes_for
from ..data.model_inputs import Inputs
from ..data.paths import looks_like_path
from ..data.samples import read_text_samples
from ..structure.finite import has_finite_logits, not_finite_error
from ..structure.roles import context_length

_ANSWER_TOKENS = 32


@dataclass(frozen=True)
class Agreement:
    """A figure that does not fit the model is None."""

    samples: int
    cosine: float | None = None  # between the two models' embeddings, as a mean
    label_agreement: float | None = None  # the share of labels, or of a decoder's tokens, that both put first
    kl: float | None = None  # mean KL(reference || model) for each label or token, in nats
    correlation: float | None = None  # between the two models' scores, where each sample gets one


def read_inputs(
    data: object,
    model: PreTrainedModel,
    tokenizer: Callable[[], Any],
    processor: Callable[[], Any],
    count: int,
    length: int,
) -> list[Inputs]:
    """Returns up to `count` samples. `model` needs no weights."""
    if files := find_media(data, "test", suffixes_for(model)):
        return read_media(files[:: max(1, len(files) // count)][:count], model, processor, "text")
    if isinstance(data, str) and not looks_like_path(data):
        data = [data]
    return read_text_samples(
        data, model, tokenizer, count, min(length, context_length(model.config)), 0, "text", "test"
    )


def compare(model: PreTrainedModel, reference: PreTrainedModel, samples: Sequence[Inputs]) -> Agreement:
    """Both must be in eval mode, with gradients off."""
    figures: dict[str, list[Tensor]] = defaultdict(list)
    for sample in samples:
        inputs, last = _add_answer(reference, sample) if reference.can_generate() else (sample, None)
        ours, theirs = _run(model, inputs, last, "model"), _run(reference, inputs, last, "reference")
        if {name: x.shape for name, x in ours.items()} != {name: x.shape for name, x in theirs.items()}:
            raise ValueError("The two models' outputs differ in shape. Load both with the same class.")
        for name, values in _measure(ours, theirs, getattr(reference.config, "num_labels", None)):
            figures[name].append(values)
    joined = {name: torch.cat(parts).double() for name, parts in figures.items()}
    means = {name: values.mean().item() for name, values in joined.items() if name != "scores"}
    if "scores" in joined:
        means["correlation"] = torch.corrcoef(joined["scores"].T)[0, 1].item() if len(samples) > 2 else math.nan
        if math.isnan(means["correlation"]):
            raise ValueError("This model gives one score for a sample, so it needs at least three that differ.")
    return Agreement(len(samples), **means)


def on_device(inputs: Inputs, model: PreTrainedModel) -> Inputs:
    def move(x: Tensor) -> Tensor:
        return x.to(model.device, model.dtype if x.is_floating_point() else None)

    return {name: move(value) if isinstance(value, Tensor) else value for name, value in inputs.items()}


def length_options(model: PreTrainedModel, tokens: int, is_exact: bool = False) -> dict[str, object]:
    """Returns the arguments of `generate()` for a greedy answer of up to `tokens`, or of exactly that many."""
    # A speech model warns on each call that names new tokens. Its length counts the start token too.
    unit, count = ("length", tokens + 1) if model.config.is_encoder_decoder else ("new_tokens", tokens)
    return {"do_sample": False, "num_beams": 1, f"max_{unit}": count, f"min_{unit}": count if is_exact else 0}


def _add_answer(reference: PreTrainedModel, sample: Inputs) -> tuple[Inputs, int | None]:
    """Adds the reference's greedy answer. Returns the inputs, and how many of the last positions predict that."""
    if "decoder_input_ids" in sample:
        return sample, None
    options = {**length_options(reference, _ANSWER_TOKENS), "return_dict_in_generate": True}
    ids = reference.generate(**on_device(sample, reference), **options)["sequences"][:, :-1].cpu()
    if reference.config.is_encoder_decoder:
        return sample | {"decoder_input_ids": ids}, None
    prompt = sample["input_ids"]
    added = ids.shape[1] - prompt.shape[1]
    # Whatever has a value for each token grows with them: a mask by ones, and a token's type by that of text.
    grown = {
        name: torch.nn.functional.pad(value, (0, added), value=int(name == "attention_mask"))
        for name, value in sample.items()
        if isinstance(value, Tensor) and value.shape == prompt.shape
    }
    return sample | grown | {"input_ids": ids}, added + 1


def _run(model: PreTrainedModel, inputs: Inputs, last: int | None, name: str) -> dict[str, Tensor]:
    """Returns the outputs to compare: the logits, or else the embeddings, or else the first output."""
    if model.config.is_encoder_decoder and not model.can_generate() and "input_ids" in inputs:
        inputs = {"decoder_input_ids": inputs["input_ids"], **inputs}
    output = model(**on_device(inputs, model))
    if not isinstance(output, Mapping):
        raise ValueError(f"The {name} returns a {type(output).__name__}, so its outputs have no names to go by.")
    tensors = {key: value for key, value in output.items() if isinstance(value, Tensor) and value.dim()}
    chosen = [key for key in tensors if key.endswith("logits")] or [key for key in tensors if key.endswith("_embeds")]
    found = {key: (tensors[key][:, -last:] if last else tensors[key]).float().cpu() for key in chosen or [*tensors][:1]}
    if not all(map(has_finite_logits, found.values())):
        raise not_finite_error(f"The {name}'s output")
    return found


def _measure(
    ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], labels: int | None
) -> Iterator[tuple[str, Tensor]]:
    for name, x in ours.items():
        y = theirs[name]
        if not name.endswith("logits"):
            if name == "last_hidden_state" and x.dim() == 3:  # an embedding is the mean over tokens
                x, y = x.mean(1), y.mean(1)
            yield "cosine", torch.cosine_similarity(x.flatten(1), y.flatten(1))
        elif x.shape[-1] == 1:
            yield "scores", torch.stack([x.flatten(), y.flatten()], 1)
        else:
            axis = 1 if x.dim() == 4 and x.shape[1] == labels else -1  # a segmentation has labels before pixels
            x, y = x.log_softmax(axis), y.log_softmax(axis)
            yield "kl", torch.where(y.isneginf(), 0.0, y.exp() * (y - x)).sum(axis).flatten()
            yield "label_agreement", (x.argmax(axis) == y.argmax(axis)).flatten()
