"""The host's side of a launch: what is cached, and which layers share one."""

import copy
import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.models import IDS, quantize, relative_error, run_python
from support.on_gpu import assert_close
from support.oracle import random_weight
from torch import nn

from hf_quant_plugin.calibration.layers import install
from hf_quant_plugin.fusion.runtime import shared_input
from hf_quant_plugin.kernels.triton import backend as gpu
from hf_quant_plugin.kernels.triton import variants


@pytest.mark.skipif(torch.cuda.is_available() or not shutil.which("cc"), reason="needs a C compiler, and no GPU")
def test_tritons_launcher_is_given_addresses_and_asks_the_driver_nothing(tmp_path):
    pytest.importorskip("triton")
    here = Path(__file__)
    path = os.pathsep.join(filter(None, [str(here.parents[2]), os.environ.get("PYTHONPATH")]))
    settings = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": path}
    assert "launched" in run_python(here.with_name("launch_on_stub.py"), tmp_path, env=settings)


@pytest.fixture
def packed(device):
    layer = nn.Linear(64, 8, dtype=torch.float16, device=device).eval()
    install(layer, random_weight(8, 64, 4, 32).to(device))
    return layer


def assert_right(layer, x):
    assert_close(layer(x), x, layer.quant.gain * layer.stored().to("cpu").dequantize().double(), layer.bias)


@torch.no_grad()
def test_a_second_call_repeats_the_first_launch(launches, packed, device, monkeypatch):
    assert_right(packed, torch.randn(1, 64).to(device, torch.float16))
    monkeypatch.setattr(gpu, "describe_layer", None)
    assert_right(packed, torch.randn(65).to(device, torch.float16)[None, 1:])
    assert launches == ["gemv", "gemv"]


CHANGES = {
    "new weight": lambda layer: layer.store(random_weight(8, 64, 4, 32).to(layer.bias.device)),
    "wider scales": lambda layer: layer.store(replace(layer.stored(), scale=layer.stored().scale.float() * 2)),
    "write": lambda layer: layer.qweight.bitwise_not_(),
    "gain": lambda layer: setattr(layer.quant, "gain", 2.0),
    "no bias": lambda layer: setattr(layer, "bias", None),
    "new bias": lambda layer: setattr(layer.bias, "data", layer.bias + 1),
    "order": lambda layer: layer.hold(
        {**layer.resident().tensors(), "input_order": torch.randperm(64).to(layer.qweight)}
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_repeated_launch_follows_each_change(launches, packed, device, change):
    x = torch.randn(1, 64).to(device, torch.float16)
    assert_right(packed, x)
    CHANGES[change](packed)
    assert_right(packed, x)
    assert_right(packed, x.repeat(2, 1))


@torch.no_grad()
def test_a_bias_that_has_to_be_cast_is_read_afresh(launches, packed, device):
    x = torch.randn(1, 64).to(device, torch.bfloat16)
    before = packed(x)
    packed.bias += 4
    assert ((packed(x) - before) - 4).abs().max() < 0.2


@torch.no_grad()
def test_an_embedding_can_serve_as_the_head(launches, device):
    table, x = nn.Embedding(8, 64, dtype=torch.float16).eval(), torch.randn(1, 64).to(device, torch.float16)
    install(table, (weight := random_weight(8, 64, 4, 32)).to(device))
    assert_close(nn.functional.linear(x, table.weight), x, weight.dequantize().double())


def test_gradients_autocast_and_copies_do_not_repeat_a_launch(launches, packed, device):
    x = torch.randn(1, 64).to(device, torch.float16)
    with torch.no_grad():
        packed(x)
        with torch.autocast(device, torch.bfloat16):
            assert packed(x).dtype == torch.bfloat16
        for twin in (copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
            twin.qweight.bitwise_not_()
            assert_right(twin, x)
    assert packed(x).grad_fn


@pytest.fixture
def small_model(device, tiny, monkeypatch):
    monkeypatch.setattr(shared_input, "launches_are_costly", lambda tensor: True)
    folder = tiny(num_hidden_layers=1, hidden_size=32, intermediate_size=32, vocab_size=24, num_attention_heads=2)
    return lambda **options: quantize(folder, torch.float16, **options).to(device)


@torch.no_grad()
def test_layers_that_share_an_input_share_a_launch_also_when_compiled(launches, small_model, device):
    ids, graphs = IDS[:1, :1].to(device), []
    expected = small_model(fuse=False)(ids).logits
    assert len(launches) == 7
    model = small_model()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for each in (model, compiled, compiled):
        launches.clear()
        assert relative_error(each(ids, use_cache=False).logits, expected) < 5e-3
        assert len(launches) == 4
    (graph,) = graphs
    assert graph.code.count("hf_quant_plugin.products") == 2


@torch.no_grad()
def test_a_layer_with_a_hook_waits_for_its_turn(launches, small_model, device):
    ids, results = IDS[:1, :2].to(device), []
    for model in (small_model(), small_model(fuse=False)):
        model.model.layers[0].self_attn.q_proj.register_forward_hook(
            lambda _, inputs, y: inputs[0].mul_(3)[:0].sum() + y
        )
        results.append(model(ids).logits)
    assert relative_error(*results) < 5e-3


def test_a_card_without_tensor_cores_dequantizes_for_many_rows():
    t4, form = variants.Card.of(40, 7, 5, is_amd=False), variants.Form(4096, 4, 64, torch.float16, None, False, False)
    chosen = [variants.for_products(torch.float16, (form,), (4096,), rows, None, t4) for rows in (4, 5, 256)]
    assert chosen[0].kernel == "gemv" and chosen[1:] == [None, None]
    assert variants.for_experts(torch.float16, form, 1000, 8, t4).kernel == "gemv"
