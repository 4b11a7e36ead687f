"""The forms of a weight that only other libraries' checkpoints have, against plain torch."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from hf_quant_plugin.kernels import cpu
from hf_quant_plugin.nn.convert import quantize_layer
from hf_quant_plugin.tensor.packing import pack
from hf_quant_plugin.tensor.weight import QuantWeight, check_order

OUT, IN = 20, 160
FORMS = ["fp16 zeros", "fp32 zeros", "input order", "shared scales"]


def make(form):
    """A layer, and the matrix that it stands for."""
    torch.manual_seed(0)
    codes = torch.randint(16, (OUT, IN), dtype=torch.uint8)
    shape, size = ((5, IN), 1) if form == "shared scales" else ((OUT, 3), 64)
    scale = (torch.rand(shape) / 10 + 0.01).half()
    zero = (torch.rand(shape) * 20 - 2).to(torch.float16 if form == "fp16 zeros" else torch.float32)
    rows, groups = torch.arange(OUT)[:, None] % shape[0], torch.arange(IN) // size
    dense = (codes - zero.float()[rows, groups]) * scale.float()[rows, groups]
    weight = QuantWeight(pack(codes, 4), scale, zero, None, IN, 4, size)
    if form == "input order":
        order = torch.randperm(IN)
        weight, dense = replace(weight, input_order=order.int()), torch.empty_like(dense).index_copy(1, order, dense)
    layer = quantize_layer(nn.Linear(IN, OUT, bias=False), weight).eval()
    layer.store(weight)
    layer.quant.loading = False
    assert layer.stored().equals(weight)
    assert torch.equal(weight.dequantize(), dense)
    return layer, dense


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("isa", range(len(cpu.ISAS) or 1))
def test_products_and_gradients_are_the_dense_ones(form, isa, monkeypatch):
    monkeypatch.setattr(cpu, "isa", isa)
    layer, dense = make(form)
    assert torch.equal(layer.weight.clone(), dense)
    assert layer.is_plain == form.endswith("zeros")
    for rows in (1, 7, 40):
        x = torch.randn(2, rows, IN)
        assert (layer(x) - x @ dense.T).norm() < 0.02 * (x @ dense.T).norm()
        y = layer(x.requires_grad_())
        torch.testing.assert_close(y, x @ dense.T, atol=1e-4, rtol=1e-4)
        y.sum().backward()
        torch.testing.assert_close(x.grad, dense.sum(0).expand_as(x), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="this layer takes"):
        layer(torch.randn(1, IN + 1))


@pytest.mark.parametrize("form", FORMS)
def test_a_cast_changes_no_stored_value(form):
    layer, _ = make(form)
    before = layer.stored()
    assert layer.bfloat16().stored().equals(before)


@pytest.mark.parametrize("form", FORMS)
def test_a_write_rounds_only_the_group_that_it_touches(form):
    layer, dense = make(form)
    layer.weight[3, 7] = 0.3
    changed = (layer.weight.clone() - dense).abs() > 1e-6
    assert abs(layer.weight[3, 7].item() - 0.3) < 0.1
    assert 0 < changed.sum() <= (4 if form == "shared scales" else 64)


def test_an_order_that_repeats_an_input_is_refused():
    with pytest.raises(ValueError, match=r"a\.input_order does not name each input once"):
        check_order(torch.tensor([0, 1, 1], dtype=torch.int32), "a.")
