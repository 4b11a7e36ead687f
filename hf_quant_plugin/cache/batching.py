"""Joins and splits the caches of sequences that decode together. Shorter ones are padded on the left."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from .layers import GrowingLayer


def can_be_joined(cache: object) -> bool:
    """Whether a cache is nothing but keys and values, with no window."""
    if not isinstance(cache, DynamicCache) or type(cache) is not DynamicCache:
        return False
    kinds = {getattr(layer, "stock_class", type(layer)) for layer in cache.layers}
    return kinds == {DynamicLayer} and all(layer.get_seq_length() for layer in cache.layers)


def _rows(layer: Any) -> tuple[Tensor, Tensor]:
    """Packed rows are moved as they are, so that they are not rounded again."""
    return layer.stored_rows() if isinstance(layer, GrowingLayer) else (layer.keys, layer.values)


def join(cache: DynamicCache, other: DynamicCache) -> None:
    """Adds the sequences of `other` after those of `cache`."""
    length = max(cache.get_seq_length(), other.get_seq_length())
    for layer, added in zip(cache.layers, other.layers, strict=True):
        layer.keys, layer.values = (
            torch.cat([pad(rows, (0, 0, length - rows.shape[2], 0)) for rows in pair])
            for pair in zip(_rows(layer), _rows(added), strict=True)
        )


def keep(cache: DynamicCache, sequences: list[int], length: int) -> None:
    """Keeps the last `length` tokens of some sequences."""
    for layer in cache.layers:
        layer.keys, layer.values = (rows[sequences, :, -length:] for rows in _rows(layer))
