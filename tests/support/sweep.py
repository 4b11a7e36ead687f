"""What every architecture must do. The tests and benchmarks/architectures.py both run it."""

import copy
import math
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from hf_quant_plugin import QuantConfig, report
from hf_quant_plugin.fusion.install import unfuse
from hf_quant_plugin.structure.roles import in_block, in_task_head
from support.shrinking import VOCABULARY, small_model

METHODS = ("sinq", "awq", "gptq")
_PARTS = ("block", "attention", "MLP", "mixture", "experts")
_generator = torch.Generator().manual_seed(0)
_SAMPLES, _PROMPTS = (torch.randint(5, VOCABULARY, shape, generator=_generator) for shape in ((4, 64), (1, 12)))
_NEXT_TOKENS = (17, 99, 42, 250, 8)
# Random models differ a hundredfold in how much they make of noise, so each is held to a multiple of its own.
_MOST_TIMES_NOISE = 4


class Dense(NamedTuple):
    folder: object
    logits: torch.Tensor
    noise: float


@torch.no_grad()
def _logits(model):
    """For each token of a prompt, then for each step of `generate()`, which is made to choose the same tokens."""
    torch.manual_seed(0)  # a few models draw random numbers
    mask = torch.ones_like(_PROMPTS)
    prompt = model(input_ids=_PROMPTS, attention_mask=mask).logits[0]
    steps = model.generate(
        _PROMPTS,
        attention_mask=mask,
        max_new_tokens=len(_NEXT_TOKENS),
        prefix_allowed_tokens_fn=lambda _, ids: [_NEXT_TOKENS[len(ids) - _PROMPTS.shape[1]]],
        forced_eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    ).logits
    return torch.cat([prompt, *steps]).clamp(min=-1e4)


def _error(found, expected):
    """The median token's, in the prompt or in decoding: a near tie in a router changes single tokens wholly."""
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.isfinite().all(), "the logits are not finite"
    return max(part.median().item() for part in errors.tensor_split([_PROMPTS.shape[1]]))


def dense_model(model_type, folder):
    """Raises if transformers itself cannot build, save or reload it, or generate with it."""
    built = small_model(model_type)
    built.save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(logits := _logits(model), _logits(built), rtol=1e-3, atol=1e-3)
    return Dense(folder, logits, _error_from_noise(model, logits))


def _is_body_layer(model, name):
    """Such as a projection of the embeddings, which is quantized too."""
    layer = model.get_submodule(name.rpartition(".")[0])
    is_head = layer is model.get_output_embeddings() or in_task_head(model, name)
    return isinstance(layer, torch.nn.Linear) and not is_head


@torch.no_grad()
def _error_from_noise(model, logits):
    """The error that noise of the size of 8-bit rounding causes, with no part of the plugin involved."""
    errors = []
    for seed in range(3):
        noisy, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
        for name, weight in noisy.named_parameters():
            if weight.dim() > 1 and (in_block(noisy, name) or _is_body_layer(noisy, name)):
                weight += torch.randn(weight.shape, generator=generator) * weight.std() * 0.006
        errors.append(_error(_logits(noisy), logits))
    return max(errors)


def check(dense, method):
    """Quantizes to 8 bits, runs, saves, reloads and dequantizes. Gives what it measured."""
    data = {} if method == "sinq" else {"calibration": _SAMPLES}
    model = AutoModelForCausalLM.from_pretrained(
        dense.folder, quantization_config=QuantConfig(method=method, bits=8, **data)
    )
    model.save_pretrained(dense.folder / method)
    logits, layers = _logits(model), report(model).layers
    reloaded = AutoModelForCausalLM.from_pretrained(dense.folder / method)
    if [layer.fusion for layer in report(reloaded).layers] != [layer.fusion for layer in layers]:
        # A model may swap its own modules while it is calibrated, as BigBird does. Fused sums have another order.
        unfuse(model)
        unfuse(reloaded)
    assert torch.equal(_logits(reloaded), _logits(model)), "the reloaded model has other logits"
    dequantized = _logits(reloaded.dequantize())
    errors = {"dense": _error(logits, dense.logits), "dequantized": _error(logits, dequantized)}
    for other, error in errors.items():
        assert error <= _MOST_TIMES_NOISE * dense.noise, f"{error:.4f} from the {other} model; noise: {dense.noise:.4f}"

    matrices = [layer for layer in layers if in_block(model, layer.name) and not layer.tied_to]
    total, left = sum(math.prod(layer.shape) for layer in matrices), {}
    for layer in matrices:
        if not layer.bits:
            left[layer.reason] = left.get(layer.reason, 0) + math.prod(layer.shape) / total
    return {
        "error": errors["dense"],
        "noise": dense.noise,
        "quantized": 1 - sum(left.values()),
        "left": left,
        "fused": [part for part in _PARTS if any((layer.fusion or "").split(";")[0] == part for layer in layers)],
        "notes": sorted({layer.reason for layer in layers if layer.bits and layer.reason}),
    }
