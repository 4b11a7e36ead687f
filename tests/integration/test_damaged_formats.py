"""A bitsandbytes, FP8, FP4, MLX or AutoRound checkpoint in which one tensor is lost, cut, retyped or not a number."""

import pytest
import torch
from safetensors.torch import load_file
from support.foreign import OTHER_FORMATS
from support.models import edited_copy, quantize, read_config
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from hf_quant_plugin.formats.foreign import describe
from hf_quant_plugin.integration.reading import Reading

CHANGES = {
    "lost": lambda tensor: None,
    "cut": lambda tensor: tensor[:-1] if tensor.dim() else tensor.expand(3),
    "retyped": lambda tensor: tensor.float().long(),
    "not a number": lambda tensor: torch.full(tensor.shape, torch.nan).to(tensor.dtype),
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_damage_to_a_layers_tensor_names_the_layer_or_changes_no_weight(name):
    folder = OTHER_FORMATS[name]
    settings = {key: value for key, value in read_config(folder).items() if not key.startswith("quantization")}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(CONFIG_MAPPING[settings["model_type"]].from_dict(settings))
    tensors, foreign = load_file(folder / "model.safetensors"), describe(folder)
    whole = Reading(model, foreign, tensors, None)
    layer = whole.layout.split_key(min(key for key in whole.used if ".0." in key and "bias" not in key))[0]
    refusals = 0
    for key in (key for key in sorted(whole.used) if whole.layout.split_key(key)[0] == layer):
        for change, function in CHANGES.items():
            holds_bytes = name.startswith("bitsandbytes") and key.endswith("weight")  # which it may call floats
            if change == "not a number" and (holds_bytes or not tensors[key].is_floating_point()):
                continue
            damaged = {
                name: each for name, each in (tensors | {key: function(tensors[key])}).items() if each is not None
            }
            try:
                found = Reading(model, foreign, damaged, None).weights
            except ValueError as error:
                assert layer in str(error), (key, change)
                refusals += 1
            else:
                assert found.keys() == whole.weights.keys(), (key, change)
                assert all(weight.equals(found[name]) for name, weight in whole.weights.items()), (key, change)
    assert refusals >= 6


@pytest.mark.parametrize("name", ["bitsandbytes-nf4", "fp8-block", "mlx-mixed", "modelopt-nvfp4"])
def test_a_truncated_file_is_named(name, tmp_path):
    file = edited_copy(OTHER_FORMATS[name], tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors"):
        quantize(tmp_path)


def test_a_size_that_the_file_does_not_back_is_refused_before_it_is_allocated(tmp_path):
    def claim_a_huge_matrix(tensors):
        key = min(key for key in tensors if "quant_state" in key)
        state = b'{"quant_type": "nf4", "blocksize": 64, "shape": [1000000000, 1000000000]}'
        tensors[key] = torch.tensor(list(state), dtype=torch.uint8)

    edited_copy(OTHER_FORMATS["bitsandbytes-nf4"], tmp_path, claim_a_huge_matrix)
    with pytest.raises(ValueError, match=r"c_attn\.weight"):
        quantize(tmp_path)
