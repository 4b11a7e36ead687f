import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import IDS, edited_copy, load, logits, quantize, relative_error
from support.remote_model.configuration_decay import DecayConfig
from support.remote_model.modeling_decay import DecayForCausalLM
from transformers import AutoModelForCausalLM

from hf_quant_plugin import QuantConfig, report
from hf_quant_plugin.integration.remote_code.subclasses import original_class

DECAY = "blocks.1.time_decay"


@pytest.fixture(params=[(1, 1, 64), (4, 16)], ids=str)
def published(request, tmp_path):
    """A folder with the code and weights, and the dense model, built with no loader."""
    dense = DecayForCausalLM(DecayConfig()).eval()
    folder = shutil.copytree(Path(__file__).parents[2] / "support" / "remote_model", tmp_path / "published")
    tensors = {
        name: t.reshape(request.param) if name.endswith("decay") else t for name, t in dense.state_dict().items()
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    classes = {
        "AutoConfig": "configuration_decay.DecayConfig",
        "AutoModelForCausalLM": "modeling_decay.DecayForCausalLM",
    }
    (folder / "config.json").write_text(json.dumps({"model_type": "decay", "auto_map": classes}))
    return folder, dense


def load_remote(folder, dtype=torch.float16, **options):
    config = {"quantization_config": QuantConfig(**options)} if options else {}
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=dtype, **config)


def test_it_quantizes_saves_after_a_forward_pass_and_reloads(published, tmp_path):
    folder, dense = published
    model = load_remote(folder, bits=8)
    expected = logits(model)
    assert relative_error(expected, logits(dense)) < 0.02
    assert model.get_parameter(DECAY).shape == (1, 1, 64)
    assert torch.equal(model.get_parameter(DECAY).flatten(), dense.get_parameter(DECAY).flatten())

    model.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved" / "modeling_decay.py").read_text() == (folder / "modeling_decay.py").read_text()
    edited_copy(tmp_path / "saved", tmp_path / "other", lambda t: t.update({DECAY: t[DECAY].view(4, 16)}))
    for saved in ("saved", "other"):
        again = load_remote(tmp_path / saved)
        assert torch.equal(logits(again), expected)
        assert torch.equal(again.generate(IDS, max_new_tokens=4), model.generate(IDS, max_new_tokens=4))


def test_its_own_rescales_are_never_saved(published, tmp_path):
    model = load_remote(published[0], bits=4, int8_activations=False)
    model.save_pretrained(tmp_path / "before")
    expected = logits(model)
    assert relative_error(logits(model.train()), expected) < 0.01
    assert torch.equal(logits(model.eval()), expected)
    model.save_pretrained(tmp_path / "after")
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("before", "after"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_dense_layer_that_it_rescaled_is_not_saved_in_silence(published, tmp_path):
    model = load_remote(published[0], skip=["blocks.1.output"])
    model.save_pretrained(tmp_path / "before")
    logits(model)
    with pytest.raises(RuntimeError, match=r"has changed blocks\.1\.output"):
        model.save_pretrained(tmp_path / "after")


@pytest.mark.parametrize("method", ["awq", "gptq", "tuned"])
def test_rescales_made_while_calibrating_are_not_saved(published, tmp_path, method):
    model = load_remote(published[0], bits=8, method=method, calibration=IDS, tuning_steps=2)
    assert relative_error(logits(model), logits(published[1])) < 0.03
    model.save_pretrained(tmp_path / "saved")
    assert relative_error(logits(load_remote(tmp_path / "saved")), logits(model)) < 1e-6


def test_reading_a_weights_values_is_reported_once(published, caplog):
    logits(load_remote(published[0], bits=4))
    assert caplog.text.count("reads the values") == 1


def test_generation_carries_its_state(published):
    model = load_remote(published[0], torch.float32, bits=8, int8_activations=False)
    expected, lengths = IDS, []
    for _ in range(5):
        expected = torch.cat([expected, model(expected).logits[:, -1:].argmax(-1)], 1)
    model.embeddings.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    assert torch.equal(model.generate(IDS, max_new_tokens=5, do_sample=False), expected)
    assert lengths == [7, 1, 1, 1, 1]


def test_beam_search_does_not_mix_up_its_state(published):
    model = load_remote(published[0], torch.float32, bits=8, int8_activations=False)
    options = {"num_beams": 4, "length_penalty": 0.0, "output_scores": True, "return_dict_in_generate": True}
    found = model.generate(IDS[:1], max_new_tokens=8, **options)
    log_probabilities = model(found.sequences).logits[0, 6:-1].log_softmax(-1)
    assert found.sequences_scores.item() == pytest.approx(
        log_probabilities.gather(1, found.sequences[0, 7:, None]).sum().item(), abs=1e-3
    )


def test_the_repairs_stay_on_the_loaded_model(published):
    model = load_remote(published[0], bits=4)
    original = original_class(type(model))
    assert not hasattr(original, "generate") and original._tied_weights_keys == ["head.weight"]
    assert "Old model code: kept the values from __init__ of: half_width" in repr(report(model))


def test_other_values_under_the_name_are_refused(published, tmp_path):
    edited_copy(published[0], tmp_path / "bad", lambda t: t.update({DECAY: torch.zeros(4, 8)}))
    with pytest.raises(ValueError, match=rf"{DECAY} is \[4, 8\]"):
        load_remote(tmp_path / "bad", bits=4)


def test_the_librarys_own_rwkv_saves_after_a_forward_pass(tiny, tmp_path):
    model = quantize(tiny("rwkv"))
    expected = logits(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), expected)
