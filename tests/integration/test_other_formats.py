"""bitsandbytes, FP8, FP4, MLX and AutoRound checkpoints, as their own libraries wrote them."""

import pytest
import torch
from safetensors.torch import load_file
from support.foreign import OTHER_FORMATS, stored_weights
from support.models import edited_copy, load, quantize, read_config, relative_error

from hf_quant_plugin import QuantConfig, report

# One checkpoint for each format. The slow tests take the rest too.
USUAL = (
    *("auto-round-sym", "bitsandbytes-nf4-nested", "compressed-tensors-mixed", "fp8-block", "mlx-gpt-oss"),
    *("modelopt-nvfp4", "mxfp4-gpt-oss"),
)
EACH = [name if name in USUAL else pytest.param(name, marks=pytest.mark.slow) for name in OTHER_FORMATS]


def imported(folder, **options):
    return quantize(folder, **{"int8_activations": False, "fuse": False, **options})


def expected_of(name):
    return load_file(OTHER_FORMATS[name] / "expected.safetensors")


@torch.no_grad()
def run(model, name):
    return model(expected_of(name)["input_ids"]).logits


def error_of(model, name):
    return relative_error(run(model, name), expected_of(name)["logits"])


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_it_opens_packed_and_gives_its_own_librarys_logits(name):
    config = QuantConfig(int8_activations=False, fuse=False)
    model, info = load(OTHER_FORMATS[name], dtype=torch.float32, quantization_config=config, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert error_of(model, name) < 2e-6
    dense = [layer.name for layer in report(model).layers if layer.bits is None and "mlp" in layer.name]
    assert all(each.endswith(("gate.weight", "gate", "router.weight", "_bias")) for each in dense), dense


@pytest.mark.parametrize("name", EACH)
def test_lora_trains_and_the_result_reloads_exactly(name, tmp_path):
    peft = pytest.importorskip("peft")
    base, ids = imported(OTHER_FORMATS[name]), expected_of(name)["input_ids"]
    base.save_pretrained(tmp_path / "base")
    assert "quantization" not in read_config(tmp_path / "base")
    again = imported(tmp_path / "base")
    weights = stored_weights(again)
    assert weights.keys() == stored_weights(base).keys()
    assert all(weight.equals(weights[layer]) for layer, weight in stored_weights(base).items())

    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj", "c_attn"])).train()
    optimizer, losses = torch.optim.Adam((p for p in model.parameters() if p.requires_grad), lr=0.02), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.97 * losses[0]
    model.save_pretrained(tmp_path / "adapter")
    for reopened in (again, imported(OTHER_FORMATS[name])):
        assert torch.equal(
            run(peft.PeftModel.from_pretrained(reopened, tmp_path / "adapter"), name), run(model.eval(), name)
        )


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_in_16_bits_it_has_the_same_weights_and_runs_with_the_default_options(name):
    """While a model loads, torch's default dtype is the model's."""
    model = load(OTHER_FORMATS[name], dtype=torch.bfloat16, quantization_config=QuantConfig())
    weights = stored_weights(imported(OTHER_FORMATS[name]))
    assert all(weight.equals(weights[layer]) for layer, weight in stored_weights(model).items())
    assert error_of(model, name) < 0.1


@pytest.mark.parametrize(
    ("name", "says_so"),
    [("compressed-tensors-nvfp4", True), ("compressed-tensors-mxfp4", False), ("modelopt-fp8", True)],
)
def test_the_report_says_when_activations_were_quantized_too(name, says_so):
    assert ("runs as weights alone" in str(report(imported(OTHER_FORMATS[name])))) == says_so


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "mlx-mixed"])
def test_older_checkpoints_have_no_quantization_config(name, tmp_path):
    edited_copy(OTHER_FORMATS[name], tmp_path, config=lambda config: config.pop("quantization_config"))
    assert error_of(imported(tmp_path), name) < 2e-6


def test_options_may_agree_with_the_checkpoint_but_not_contradict_it():
    assert error_of(imported(OTHER_FORMATS["modelopt-nvfp4"], codebook="nvfp4"), "modelopt-nvfp4") < 2e-6
    with pytest.raises(ValueError, match=r"codebook='nf4' was passed.*codebook='nvfp4'"):
        imported(OTHER_FORMATS["modelopt-nvfp4"], codebook="nf4")
