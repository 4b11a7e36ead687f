"""Settles each layer's scheme where the options leave that to its role or to the length of its rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from transformers import PretrainedConfig

from ..config import QuantConfig, has_fixed_bits, scheme_for, with_codebook
from ..formats.gguf.mixes import type_in_mix
from ..log import warn_once
from ..methods.ggml_types import GGML_TYPES, MIXES, TYPE_BY_BITS, fit_rows
from ..tensor.scheme import AFFINE, Scheme

Role = Literal["head", "embedding", "other"]  # a tied weight counts as a head

_SMALLEST_BLOCK = 32
_FEWEST_BITS_IN_SMALL_BLOCKS = 4
_LEAST_HEAD_BITS = 6


def choose_scheme(
    config: QuantConfig, model_config: PretrainedConfig, names: Sequence[str], role: Role, in_features: int
) -> Scheme | str:
    """Returns the scheme of the weight that goes by `names`, or the reason that it stays dense."""
    scheme = scheme_for(config, names, is_embedding=role != "other")
    is_fixed = has_fixed_bits(config, names) or (role != "other" and config.embedding_bits)
    if scheme.codebook in GGML_TYPES and not is_fixed:
        if role == "head":
            scheme = with_codebook(scheme, TYPE_BY_BITS[max(scheme.bits, _LEAST_HEAD_BITS)])
        elif config.codebook in MIXES:
            scheme = with_codebook(scheme, type_in_mix(config.codebook, names[0], in_features, model_config))
    return _fit_to_rows(scheme, in_features) or f"its rows are not a multiple of {_SMALLEST_BLOCK}"


def _fit_to_rows(scheme: Scheme, in_features: int) -> Scheme | None:
    """ggml and MLX have no short groups."""
    if scheme.codebook in GGML_TYPES:
        fitting = fit_rows(scheme.codebook, in_features)
        if fitting and fitting != scheme.codebook and scheme.bits < _FEWEST_BITS_IN_SMALL_BLOCKS:
            warn_once(
                f"{scheme.codebook} needs rows that are a multiple of 256. Others get {fitting}, which is larger."
            )
        return with_codebook(scheme, fitting) if fitting else None
    if scheme.codebook == AFFINE and scheme.group_size > 0:
        sizes = (scheme.group_size, *(size for size in (64, _SMALLEST_BLOCK) if size < scheme.group_size))
        return next((replace(scheme, group_size=size) for size in sizes if in_features % size == 0), None)
    return scheme.fitted(in_features)
