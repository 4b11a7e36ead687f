"""Shorthands for calibrating tiny models."""

import torch
from safetensors.torch import load_file, save_file

from support.models import load, quantize

_generator = torch.Generator().manual_seed(7)
SAMPLES, UNSEEN = (torch.randint(3, 40, (rows, 48), generator=_generator) for rows in (16, 4))


def calibrate(folder, method, **options):
    steps = {"tuning_steps": 8} if method == "tuned" else {}
    return quantize(folder, **{"method": method, "calibration": SAMPLES, **steps, **options})


@torch.no_grad()
def unseen_logits(model):
    extra = {"decoder_input_ids": UNSEEN} if model.config.is_encoder_decoder else {}
    return model(input_ids=UNSEEN, **extra).logits


def with_outliers(folder, into):
    """A copy whose norms make a few channels much larger than the rest, as training does."""
    load(folder).save_pretrained(into)
    tensors = {name: tensor.clone() for name, tensor in load_file(into / "model.safetensors").items()}
    for name, tensor in tensors.items():
        if tensor.dim() == 1 and name.endswith("weight"):
            tensor[::16] += 6
    save_file(tensors, into / "model.safetensors", metadata={"format": "pt"})
    return into


def same_tensors(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
