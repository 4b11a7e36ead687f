"""Wrappers for the parts of PEFT that take a base layer's weight to be a dense parameter."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor, nn

from ...nn.convert import dequantize_layers
from ...nn.layer import QuantLayer
from ...structure.vocabulary import find_input_embeddings

if TYPE_CHECKING:
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper


def packed_layers(model: nn.Module) -> dict[str, QuantLayer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantLayer)}


def read_base_weight(original: Callable[..., Tensor], tuner_layer: "BaseTunerLayer") -> Tensor:
    """Gives the weight's values. PEFT would give the packed words, as it does for any layer with a `qweight`."""
    base = tuner_layer.get_base_layer()
    return base.weight if isinstance(base, QuantLayer) else original(tuner_layer)


def copy_as_dense(
    original: Callable[..., None], wrapper: "ModulesToSaveWrapper", adapter_name: str, *args: object, **kwargs: object
) -> None:
    """Makes the copy of a module that `modules_to_save` trains. It has to be dense to learn."""
    is_new = adapter_name not in wrapper.modules_to_save
    shares_an_earlier_copy = kwargs.get("tied_module") is not None
    if is_new and not shares_an_earlier_copy and packed_layers(wrapper.original_module):
        dense = copy.deepcopy(wrapper.original_module)
        dequantize_layers(dense, None)
        wrapper.modules_to_save[adapter_name] = dense
    return original(wrapper, adapter_name, *args, **kwargs)


def run_dora_on_the_kernel(original: Callable[..., Tensor], dora: nn.Module, x: Tensor, **kwargs: object) -> Tensor:
    """Gives DoRA the base layer's result. With dropout it would multiply by a dense copy of the weight, which the
    backward pass would keep."""
    base = kwargs.get("base_layer")
    if isinstance(base, QuantLayer) and kwargs.get("base_result") is None:
        kwargs["base_result"] = base.multiply(x, base.bias)
    return original(dora, x, **kwargs)


def point_out_the_embeddings(
    original: Callable[..., None], model: "PeftModel", *args: object, **kwargs: object
) -> None:
    """Shows a packed table as `embeddings.word_embeddings` while a prompt is set up. Prompt learning looks there
    first, and then guesses by the shapes of parameters."""
    base = model.base_model
    table = find_input_embeddings(base) if packed_layers(base) else None
    if not isinstance(table, QuantLayer) or hasattr(base, "embeddings"):
        return original(model, *args, **kwargs)
    vars(base)["embeddings"] = nn.ModuleDict({"word_embeddings": table})
    try:
        return original(model, *args, **kwargs)
    finally:
        del vars(base)["embeddings"]
