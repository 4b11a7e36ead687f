"""Stops transformers 5 from breaking up packed layers as it saves them."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from transformers import PreTrainedModel

if TYPE_CHECKING:
    from transformers.core_model_loading import WeightTransform


def keep_packed_layers_whole_on_save(model: PreTrainedModel, packed_layers: Collection[str]) -> None:
    """Saving undoes the conversions that the loader applied. This drops those that would harm a packed layer from
    the model's record, so that such a layer is saved under the model's own name for it."""
    if conversions := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [each for each in conversions if not _undoing_harms(each, packed_layers)]


def _undoing_harms(conversion: "WeightTransform", packed_layers: Collection[str]) -> bool:
    """Whether undoing a conversion would merge or split a packed layer, or rename only some of its tensors."""
    from transformers.core_model_loading import WeightConverter

    rename = conversion.reverse_transform().rename_source_key
    for layer in packed_layers:
        descriptor, descriptor_matched = rename(f"{layer}.weight")
        codes, codes_matched = rename(f"{layer}.qweight")
        _, bias_matched = rename(f"{layer}.bias")
        if isinstance(conversion, WeightConverter) and (descriptor_matched or codes_matched or bias_matched):
            return True
        if descriptor.removesuffix(".weight") != codes.removesuffix(".qweight"):
            return True
    return False
