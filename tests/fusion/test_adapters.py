"""A LoRA adapter runs inside the native call, and gives what PEFT's own code does."""

import pytest
import torch
from support.fusing import EXACT, assert_close, generate, native_calls
from support.models import quantize, relative_error

from hf_quant_plugin import fusion

peft = pytest.importorskip("peft")


def add(model, name="default", **options):
    torch.manual_seed(len(name))
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options})
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
        return model.eval()
    return peft.get_peft_model(model, config).eval()


@pytest.fixture
def pair(tiny):
    def load(kind="llama", dtype=torch.float32, **options):
        folder = tiny(kind, initializer_range=0.1)
        return [add(quantize(folder, dtype, **EXACT, fuse=fuse), **options) for fuse in (True, False)]

    return load


def assert_agree_in_one_call(models, tolerance=1e-4):
    generate(models[0])
    with native_calls() as calls:
        assert_close(*map(generate, models), tolerance)
    assert calls["calls"] == 6


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"target_modules": ["q_proj", "down_proj"], "use_rslora": True, "lora_dropout": 0.5}),
        ("llama", {"r": 16, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"up_proj": 1}}),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
    ids=str,
)
def test_an_adapter_keeps_a_step_in_one_call(pair, kind, options):
    models = pair(kind, **options)
    assert_agree_in_one_call(models)
    assert set(fusion.notes(models[0]).values()) == {"block"}
    adapted = generate(models[1])[1]
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert relative_error(generate(models[1])[1], adapted) > 0.01
        assert_agree_in_one_call(models)
    assert_agree_in_one_call(models)


def _layer(model):
    return model.base_model.model.model.layers[1].mlp.down_proj


CHANGES = {
    "a write": lambda model: _layer(model).lora_B["default"].weight.mul_(5),
    "new data": lambda model: setattr(_layer(model).lora_A["default"].weight, "data", torch.ones(4, 100)),
    "a scale": lambda model: _layer(model).scale_layer(5),
    "another adapter": lambda model: add(model, "second").set_adapter("second"),
    "unloading": lambda model: model.unload(),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_to_an_adapter_is_honoured(pair, change):
    models = pair()
    assert_agree_in_one_call(models)
    before = generate(models[1])[1]
    for model in models:
        CHANGES[change](model)
    assert relative_error(generate(models[1])[1], before) > 0.01
    assert_agree_in_one_call(models)


@torch.no_grad()
def test_a_merged_adapter_is_not_added_twice(pair):
    models = pair()
    assert_agree_in_one_call(models)
    for model in models:
        model.merge_adapter()
    assert_agree_in_one_call(models)


OTHERS = {
    "several active adapters": lambda model: add(model, "second").base_model.set_adapter(["default", "second"]),
    "not plain LoRA": lambda model: add(model, "second", use_dora=True).set_adapter("second"),
    "has a hook": lambda model: _layer(model).lora_A["default"].register_forward_hook(lambda *call: call[2] * 5),
}


@pytest.mark.parametrize("reason", OTHERS)
def test_anything_else_runs_pefts_own_code_and_the_report_says_why(pair, reason):
    models = pair()
    assert_agree_in_one_call(models)
    for model in models:
        OTHERS[reason](model)
    assert_close(*map(generate, models), 1e-4)
    assert reason in fusion.notes(models[0])[_layer(models[0]).base_layer]


def test_a_replaced_forward_of_peft_is_run(pair, monkeypatch):
    models, kind = pair(), peft.tuners.lora.Linear
    assert_agree_in_one_call(models)
    monkeypatch.setattr(kind, "forward", lambda self, x, stock=kind.forward: stock(self, x) * 1.5)
    assert_close(*map(generate, models), 1e-3)


def test_a_batch_of_mixed_adapters_runs_pefts_own_code(pair):
    models = [add(model, "second") for model in pair()]
    assert_agree_in_one_call(models)
    assert_close(*(generate(model, adapter_names=["second", "__base__"]) for model in models), 1e-4)
