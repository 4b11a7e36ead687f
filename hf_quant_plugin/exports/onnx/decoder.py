"""Wraps a language model as a function of flat tensors, under the names that Optimum and onnxruntime-genai expect."""

import inspect
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from ...compat.tracing import cache_keyword, key_value_layers
from ...structure.roles import transformers_part

_DEFAULT_CONTEXT_LENGTH = 1 << 15  # for a config that states none


class HeadShape(NamedTuple):
    """Cached keys or values are `[batch, heads, length, size]`."""

    heads: int
    size: int


class Decoder(nn.Module):
    """Takes `input_names` and gives `output_names`. Raises unless the model's whole state is keys and values.

    Its methods pass around two lists of tensors: `tokens`, in the order of `token_names`, and `past`, which holds
    each layer's keys and then its values.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        unwrapped = transformers_part(model) or model
        self.cache_keyword = cache_keyword(unwrapped)
        self.token_names = ["input_ids", "attention_mask"]
        if "position_ids" in inspect.signature(unwrapped.forward).parameters:
            self.token_names.append("position_ids")
        self.config = model.config.get_text_config(decoder=True)
        self.context_length = getattr(self.config, "max_position_embeddings", None) or _DEFAULT_CONTEXT_LENGTH

        # One short run shows what the model caches.
        ids = torch.zeros((1, 2), dtype=torch.int64)
        output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=True)
        layers = key_value_layers(output.get(self.cache_keyword))
        if not layers or output.logits.shape[:-1] != ids.shape:
            raise ValueError(
                "the graph carries keys and values from step to step, and this model keeps another kind of state "
                "(recurrent, convolutional or compressed), or none."
            )
        self.vocab_size = min(output.logits.shape[-1], self.config.vocab_size)
        self.sliding_windows = sorted({layer.sliding_window for layer in layers if layer.is_sliding})
        cached = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
        self.head_shapes = [HeadShape(tensor.shape[1], tensor.shape[3]) for tensor in cached]
        suffixes = [f"{index}.{kind}" for index in range(len(layers)) for kind in ("key", "value")]
        self.input_names = [*self.token_names, *(f"past_key_values.{suffix}" for suffix in suffixes)]
        self.output_names = ["logits", *(f"present.{suffix}" for suffix in suffixes)]

    def make_tokens(self, mask: Tensor, new: int, first_position: int = 0) -> list[Tensor]:
        """Makes up inputs for the last `new` places of `mask`, which is `[batch, past + new]`."""
        seeded = torch.Generator().manual_seed(mask.shape[1])
        ids = torch.randint(self.vocab_size, (len(mask), new), generator=seeded)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -new:] + first_position
        return [ids, mask.clone(), positions][: len(self.token_names)]

    def make_past(self, batch: int, length: int) -> list[Tensor]:
        return [torch.zeros(batch, heads, length, size) for heads, size in self.head_shapes]

    def make_cache(self, past: Sequence[Tensor], windowed: bool) -> DynamicCache:
        """The model's own cache is `windowed`. The graph's keeps every token, and leaves windows to the mask."""
        cache = DynamicCache(config=self.config if windowed else None)
        for index, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, index)
        return cache

    def compute_logits(self, tokens: Sequence[Tensor], cache: DynamicCache) -> Tensor:
        """Runs the model, which adds the new tokens to `cache`."""
        inputs = dict(zip(self.token_names, tokens, strict=True))
        return self.model(**inputs, **{self.cache_keyword: cache}, use_cache=True).logits

    def forward(self, tokens: list[Tensor], past: list[Tensor]) -> tuple[Tensor, ...]:
        cache = self.make_cache(past, windowed=False)
        logits = self.compute_logits(tokens, cache)
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))
