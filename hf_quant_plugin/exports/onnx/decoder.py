"""A language model as a function of flat tensors, under the names that Optimum and onnxruntime-genai expect."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from ...compat.tracing import cache_keyword, key_value_layers

_NO_STATED_CONTEXT = 1 << 15


class Decoder(nn.Module):
    """Takes `input_names` and gives `output_names`. Raises unless the model's whole state is keys and values."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        inner = next(module for module in model.modules() if isinstance(module, PreTrainedModel))  # under PEFT's
        self.keyword = cache_keyword(inner)
        self.token_names = ["input_ids", "attention_mask"]
        if "position_ids" in inspect.signature(inner.forward).parameters:
            self.token_names.append("position_ids")
        self.config = model.config.get_text_config(decoder=True)
        self.context = getattr(self.config, "max_position_embeddings", None) or _NO_STATED_CONTEXT

        ids = torch.zeros((1, 2), dtype=torch.int64)
        output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=True)
        layers = key_value_layers(output.get(self.keyword))
        if not layers or output.logits.shape[:-1] != ids.shape:
            raise ValueError(
                "the graph carries keys and values from step to step, and this model keeps another kind of state "
                "(recurrent, convolutional or compressed), or none."
            )
        self.vocabulary = min(output.logits.shape[-1], self.config.vocab_size)
        self.windows = sorted({layer.sliding_window for layer in layers if layer.is_sliding})
        self.head_shapes = [(held.shape[1], held.shape[3]) for layer in layers for held in (layer.keys, layer.values)]
        suffixes = [f"{index}.{kind}" for index in range(len(layers)) for kind in ("key", "value")]
        self.input_names = [*self.token_names, *(f"past_key_values.{suffix}" for suffix in suffixes)]
        self.output_names = ["logits", *(f"present.{suffix}" for suffix in suffixes)]

    def tokens(self, mask: Tensor, new: int, first_position: int = 0) -> list[Tensor]:
        """Made-up inputs for the last `new` places of `mask` `[batch, past + new]`."""
        seeded = torch.Generator().manual_seed(mask.shape[1])
        ids = torch.randint(self.vocabulary, (len(mask), new), generator=seeded)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -new:] + first_position
        return [ids, mask.clone(), positions][: len(self.token_names)]

    def past(self, batch: int, length: int) -> list[Tensor]:
        return [torch.zeros(batch, heads, length, size) for heads, size in self.head_shapes]

    def cache(self, past: Sequence[Tensor], windowed: bool) -> Any:
        """The model's own cache is `windowed`. The graph's keeps every token, and leaves windows to the mask."""
        cache = DynamicCache(config=self.config if windowed else None)
        for index, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, index)
        return cache

    def logits(self, tokens: Sequence[Tensor], cache: Any) -> Tensor:
        named = dict(zip(self.token_names, tokens, strict=True))
        return self.model(**named, **{self.keyword: cache}, use_cache=True).logits

    def forward(self, tokens: list[Tensor], past: list[Tensor]) -> tuple[Tensor, ...]:
        cache = self.cache(past, windowed=False)
        logits = self.logits(tokens, cache)
        return logits, *(held for layer in cache.layers for held in (layer.keys, layer.values))
