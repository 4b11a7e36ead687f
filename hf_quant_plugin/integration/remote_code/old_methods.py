"""Methods and flags that `PreTrainedModel` has lost. They come last among a repaired model's bases, to fill gaps."""

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig


class OldMethods:
    config: PretrainedConfig
    dtype: torch.dtype

    framework = "pt"
    is_parallelizable = False
    _supports_cache_class = _supports_static_cache = _supports_quantized_cache = _supports_flash_attn_2 = False

    def get_head_mask(
        self, head_mask: Tensor | None, num_hidden_layers: int, is_attention_chunked: bool = False
    ) -> Tensor | list[None]:
        """A factor for each layer's attention weights, from a mask of shape [heads] or [layers, heads]."""
        if head_mask is None:
            return [None] * num_hidden_layers
        factors = self._convert_head_mask_to_5d(head_mask, num_hidden_layers)
        return factors[..., None] if is_attention_chunked else factors

    def _convert_head_mask_to_5d(self, head_mask: Tensor, num_hidden_layers: int) -> Tensor:
        return head_mask.expand(num_hidden_layers, -1)[:, None, :, None, None].to(self.dtype)

    def invert_attention_mask(self, encoder_attention_mask: Tensor) -> Tensor:
        """The mask to add to the scores, from one of shape [batch, keys] or [batch, queries, keys]."""
        return _to_additive_mask(encoder_attention_mask, self.dtype)

    def get_extended_attention_mask(
        self,
        attention_mask: Tensor,
        input_shape: tuple[int, ...],
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """As `invert_attention_mask`. For a decoder, a mask of shape [batch, keys] is also made causal."""
        if attention_mask.dim() == 2 and getattr(self.config, "is_decoder", False):
            attention_mask = self.create_extended_attention_mask_for_decoder(input_shape, attention_mask)[:, 0]
        return _to_additive_mask(attention_mask, dtype or self.dtype)

    @staticmethod
    def create_extended_attention_mask_for_decoder(
        input_shape: tuple[int, ...], attention_mask: Tensor, device: torch.device | None = None
    ) -> Tensor:
        """Ones where a query may see a key, [batch, 1, queries, keys]. The queries are the last of the keys."""
        queries, keys = input_shape[1], attention_mask.shape[1]
        return attention_mask[:, None, None, :].expand(-1, 1, queries, keys).tril(keys - queries)

    def _tie_or_clone_weights(self, output_embeddings: nn.Module, input_embeddings: nn.Module) -> None:
        output_embeddings.weight = input_embeddings.weight

    @classmethod
    def _check_and_enable_sdpa(cls, config: PretrainedConfig, hard_check_only: bool = False) -> PretrainedConfig:
        if getattr(cls, "_supports_sdpa", False) and not hard_check_only:
            config._attn_implementation = "sdpa"
        return config

    @classmethod
    def _autoset_attn_implementation(
        cls, config: PretrainedConfig, *args: object, **kwargs: object
    ) -> PretrainedConfig:
        """The choice is now made in `PreTrainedModel.__init__`, which is yet to run."""
        return config


def _to_additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dim() not in (2, 3):
        raise ValueError(f"attention_mask has the shape {list(mask.shape)}; it must have two or three dimensions.")
    visible = mask.reshape(mask.shape[0], 1, -1, mask.shape[-1]).to(dtype)
    return (1 - visible) * torch.finfo(dtype).min
