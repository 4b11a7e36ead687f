"""Checks that a saved model loads back as the model that was saved."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..calibration.work_dir import digest
from ..structure.vocabulary import vocabulary_size

# Another format may hold the same codes in another order, and a model in bf16 then adds up differently.
_TOLERANCE = 0.05


@dataclass(frozen=True)
class Fingerprint:
    """Enough of a model to compare another with it after it has been freed."""

    digests: dict[str, str]  # of each tensor that is not offloaded
    logits: Tensor | None  # for a few tokens, if the model generates from tokens alone


@torch.no_grad()
def take_fingerprint(model: PreTrainedModel) -> Fingerprint:
    tensors = model.state_dict()
    digests = {name: digest([(name, tensor.cpu())]) for name, tensor in tensors.items() if not tensor.is_meta}
    if model.main_input_name != "input_ids" or not model.can_generate():
        return Fingerprint(digests, None)
    ids = vocabulary_size(model) // torch.arange(2, 10, device=model.device)[None]
    inputs = {"input_ids": ids}
    if model.config.is_encoder_decoder:
        inputs |= {"attention_mask": torch.ones_like(ids), "decoder_input_ids": ids}
    return Fingerprint(digests, model(**inputs).logits.float().cpu())


def check_reloaded(saved: Fingerprint, reloaded: Fingerprint, exact: bool) -> None:
    """Raises unless the logits are close and, with `exact`, the tensors are equal too."""
    is_same = not exact or all(reloaded.digests.get(name, value) == value for name, value in saved.digests.items())
    if saved.logits is not None and reloaded.logits is not None:
        if saved.logits.isnan().any():
            raise ValueError("The quantized model's output is not finite. Try --dtype float32, or more bits.")
        finite = saved.logits.isfinite()  # a model may rule tokens out with -inf
        error = (reloaded.logits - saved.logits)[finite].norm()
        is_same &= bool(error <= _TOLERANCE * saved.logits[finite].norm())
    if not is_same:
        raise RuntimeError("The saved model does not load back as it was, so it has not been kept.")
