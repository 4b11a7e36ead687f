"""Calibrated methods, through `from_pretrained`."""

from contextlib import nullcontext

import pytest
import torch
from support.calibrating import SAMPLES, calibrate, same_tensors, unseen_logits, with_outliers
from support.models import KINDS, edited_copy, load, logits, quantize, read_config, relative_error

from hf_quant_plugin import QuantConfig, report
from hf_quant_plugin.calibration import store, tuning
from hf_quant_plugin.calibration.limits import Limits
from hf_quant_plugin.calibration.memo import Memo
from hf_quant_plugin.nn.layer import QuantLayer

each_method = pytest.mark.parametrize("method", ["awq", "gptq", "tuned"])


@pytest.fixture(scope="module")
def spiky(tiny, tmp_path_factory):
    return with_outliers(tiny(), tmp_path_factory.mktemp("spiky"))


def error(model, folder):
    return relative_error(unseen_logits(model), unseen_logits(load(folder)))


@each_method
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_stays_close_at_eight_bits_and_reloads(tiny, tmp_path, kind, method):
    model = calibrate(tiny(kind), method, bits=8, embedding_bits=8, calibration=SAMPLES[:3], int8_activations=False)
    assert 0 < error(model, tiny(kind)) < 0.04
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(quantize(tmp_path, int8_activations=False)), logits(model))


@pytest.mark.parametrize(("method", "most"), [("awq", 0.75), ("gptq", 0.5), ("tuned", 0.5)])
@pytest.mark.parametrize("options", [{}, {"group_size": -1}, {"symmetric": True, "group_size": 40}], ids=str)
def test_data_beats_rounding(spiky, method, most, options):
    plain = error(quantize(spiky, method="rtn", bits=3, **options), spiky)
    assert error(calibrate(spiky, method, bits=3, **options), spiky) < most * plain


def test_gptq_does_not_fit_its_samples_at_the_cost_of_other_text(spiky, monkeypatch):
    other = torch.randint(40, 123, (16, 48))  # tokens that no sample has

    @torch.no_grad()
    def error_on_other_text():
        return relative_error(calibrate(spiky, "gptq")(other).logits, load(spiky)(other).logits)

    found = error_on_other_text()
    for name in ("_OWN_NOISE", "_MEAN_NOISE"):
        monkeypatch.setattr(f"hf_quant_plugin.calibration.gptq.{name}", 0)
    assert found < 0.9 * error_on_other_text()


@each_method
def test_results_have_whole_zero_points_and_no_input_scale(spiky, method):
    weights = [
        layer.stored()
        for layer in calibrate(spiky, method, embedding_bits=4).modules()
        if isinstance(layer, QuantLayer)
    ]
    assert len(weights) == 16 and all(w.input_scale is None and not w.zero().frac().any() for w in weights)


@pytest.mark.parametrize(("kind", "method"), [("llama", "gptq"), ("t5", "gptq"), ("llama", "tuned")])
def test_remembered_products_save_work_and_change_nothing(tiny, monkeypatch, kind, method):
    calls, stock = [], QuantLayer.multiply
    monkeypatch.setattr("hf_quant_plugin.calibration.drivers.tuned.measure_impacts", lambda *_: {})
    monkeypatch.setattr(QuantLayer, "multiply", lambda *args: calls.append(1) or stock(*args))
    remembering, count = calibrate(tiny(kind), method), len(calls)
    monkeypatch.setattr(Memo, "serving", lambda *_: nullcontext())
    assert same_tensors(calibrate(tiny(kind), method), remembering)
    assert count < 0.8 * (len(calls) - count)


def test_tuning_improves_on_its_start(spiky):
    options = {"bits": 2, "calibration": torch.randint(3, 40, (64, 48)), "tuning_steps": 40}
    unseen = torch.randint(3, 40, (64, 48))
    with torch.no_grad():
        expected = load(spiky)(unseen).logits
        tuned, start = (calibrate(spiky, method, **options)(unseen).logits for method in ("tuned", "gptq"))
    assert relative_error(tuned, expected) < 0.97 * relative_error(start, expected)


def test_tuning_that_goes_wrong_changes_nothing(spiky, monkeypatch):
    def ascend(travel, loss, *args, descend=tuning.descend):
        return descend(travel, lambda batch: -loss(batch), *args)

    monkeypatch.setattr("hf_quant_plugin.calibration.tuning.descend", ascend)
    monkeypatch.setattr("hf_quant_plugin.calibration.distillation.descend", ascend)
    monkeypatch.setattr("hf_quant_plugin.calibration.drivers.tuned.measure_impacts", lambda *_: {})
    assert same_tensors(calibrate(spiky, "tuned"), calibrate(spiky, "gptq"))


@each_method
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_models_keep_their_dtype(spiky, method, dtype):
    model = calibrate(spiky, method, dtype=dtype, bits=8)
    assert {p.dtype for p in model.parameters() if p.is_floating_point()} == {dtype} == {model.lm_head.weight.dtype}
    assert model.model.layers[0].mlp.up_proj.weight.dtype == dtype and error(model, spiky) < 0.08


@each_method
@pytest.mark.parametrize("case", ["dead channels", "one token", "overflow"])
def test_awkward_activations_give_finite_weights(tiny, tmp_path, method, case):
    def spoil(tensors):
        if case == "dead channels":
            tensors["model.layers.0.input_layernorm.weight"][:70] = 0
            tensors["model.layers.1.post_attention_layernorm.weight"][:] = 0
        if case == "overflow":
            tensors["model.layers.0.post_attention_layernorm.weight"] *= 3e4

    data = [[5] * 40] * 3 if case == "one token" else SAMPLES[:3]
    folder = edited_copy(tiny(), tmp_path, spoil)
    model = calibrate(folder, method, dtype=torch.float16, calibration=data).dequantize()
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert (
        method == "awq"
        or relative_error(model.model.layers[1].mlp.up_proj.weight, load(folder).model.layers[1].mlp.up_proj.weight)
        < 0.6
    )


@each_method
def test_the_seed_decides_the_bytes_and_the_callers_random_state_is_kept(spiky, method):
    first, state = calibrate(spiky, method, calibration_samples=4), torch.get_rng_state()
    with torch.inference_mode():
        assert same_tensors(first, calibrate(spiky, method, calibration_samples=4))
    assert torch.equal(state, torch.get_rng_state())
    assert not same_tensors(first, calibrate(spiky, method, calibration_samples=4, seed=1))


def test_spilling_to_disk_changes_nothing(spiky, monkeypatch):
    expected = calibrate(spiky, "gptq")
    sizes = []
    monkeypatch.setattr("hf_quant_plugin.calibration.run.choose_limits", lambda *_: Limits(stored_bytes=0))
    monkeypatch.setattr(store.Store, "close", lambda self: (sizes.append(self.file_size), self.file.close()))
    assert same_tensors(calibrate(spiky, "gptq"), expected) and sizes[0] > SAMPLES.numel() * 96 * 4


def test_the_model_can_write_its_own_data(spiky):
    options = {"calibration": "self", "calibration_samples": 8, "calibration_length": 48, "bits": 3}
    model = quantize(spiky, **options)
    assert same_tensors(model, quantize(spiky, **options))
    assert error(model, spiky) < 0.75 * error(quantize(spiky, method="rtn", bits=3), spiky)


def test_the_data_is_never_saved_or_kept(spiky, tmp_path):
    model = quantize(spiky, calibration=(row for row in SAMPLES.tolist()), work_dir=tmp_path / "work")
    model.save_pretrained(tmp_path / "saved")
    saved = read_config(tmp_path / "saved")["quantization_config"]
    assert saved["method"] == "gptq" and not {"calibration", "tokenizer", "work_dir"} & saved.keys()
    assert model.config.quantization_config.calibration is None
    with pytest.raises(ValueError, match="calibration was passed"):
        quantize(tmp_path / "saved", calibration=SAMPLES)


def test_a_layer_that_no_data_reaches_is_reported(tiny):
    layers = {layer.name: layer for layer in report(calibrate(tiny(), "gptq", embedding_bits=8)).layers}
    assert "without data" in layers["lm_head"].reason and layers["model.layers.0.mlp.up_proj"].reason is None


@pytest.mark.parametrize("device_map", ["auto", "cpu", {"model.layers.1": "disk"}], ids=str)
def test_the_packed_model_goes_where_device_map_says(spiky, tmp_path, device_map):
    if isinstance(device_map, dict):
        rest = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
        device_map = dict.fromkeys(rest, "cpu") | device_map
    config = QuantConfig(calibration=SAMPLES, fuse=False)  # an offloaded block runs unfused
    model = load(spiky, quantization_config=config, device_map=device_map, offload_folder=tmp_path)
    assert model.model.layers[1].mlp.up_proj.qweight.is_meta == isinstance(device_map, dict)
    assert torch.equal(logits(model), logits(calibrate(spiky, "gptq", fuse=False)))


@pytest.mark.parametrize("options", [{"calibration": SAMPLES}, {"calibration_length": 32}], ids=["gptq", "no data"])
def test_target_bits_spends_the_budget_where_it_matters(tiny, tmp_path, options):
    def quieten(tensors):  # the second block's MLP then hardly matters
        tensors["model.layers.1.mlp.down_proj.weight"] *= 0.01

    folder = edited_copy(tiny(hidden_size=128, intermediate_size=128), tmp_path / "dense", quieten)
    model, uniform = (
        quantize(folder, target_bits=4.7, **options),
        quantize(folder, bits=4, calibration=options.get("calibration")),
    )
    bits = {layer.name.removeprefix("model.layers."): layer.bits for layer in report(model).layers}
    assert 4.5 < report(model).bits_per_weight <= 4.7 and error(model, folder) < 0.8 * error(uniform, folder)
    assert bits["1.mlp.gate_proj"] == bits["1.mlp.up_proj"] == 2
    assert bits["0.self_attn.q_proj"] == bits["0.self_attn.k_proj"] == bits["0.self_attn.v_proj"] > 3
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load(tmp_path / "saved")), logits(model))


def test_target_bits_leaves_fixed_layers_as_they_are(spiky):
    found = report(
        quantize(spiky, target_bits=5, calibration=SAMPLES[:2], embedding_bits=6, overrides={"o_proj": {"bits": 2}})
    )
    assert {layer.bits for layer in found.layers if "o_proj" in layer.name} == {2} and found.layers[0].bits == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gptq"}, "needs calibration"),
        ({"method": "rtn", "calibration": SAMPLES}, "would ignore calibration"),
        ({"method": "gptq", "calibration": SAMPLES, "scale_only": True}, "go with method='awq'"),
        ({"method": "tuned", "calibration": SAMPLES[:1]}, "at least 2 samples"),
        ({"bits": 4, "target_bits": 4}, "Leave bits out"),
        ({"target_bits": 2.1}, "needs .* with scales at 2 bits"),
        ({"work_dir": "unused"}, "work_dir is for"),
    ],
)
def test_options_that_conflict_are_named(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        quantize(tiny(), **options)
