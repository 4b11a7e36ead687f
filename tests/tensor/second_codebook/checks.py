"""Tests for a copy of the package that has the `squares` codebook. test_codebooks.py makes it, and runs them."""

import copy
from dataclasses import replace

import pytest
import torch
from support.models import logits, quantize, relative_error

from hf_quant_plugin import export, report
from hf_quant_plugin.formats import exporters
from hf_quant_plugin.fusion.plan import MlpPlan
from hf_quant_plugin.fusion.runtime.steps import bind_mlp
from hf_quant_plugin.kernels import cpu, ops
from hf_quant_plugin.kernels.backends import BACKENDS
from hf_quant_plugin.kernels.cpu import backend as cpu_backend
from hf_quant_plugin.kernels.cpu import fused, program, steps
from hf_quant_plugin.kernels.experts import expert_linear
from hf_quant_plugin.kernels.triton import backend as gpu_backend
from hf_quant_plugin.methods import METHODS
from hf_quant_plugin.nn.convert import quantize_layer
from hf_quant_plugin.nn.experts import stack_weights
from hf_quant_plugin.tensor.packing import pack
from hf_quant_plugin.tensor.weight import QuantWeight

refused = lambda: pytest.raises(ValueError, match="'squares' codebook")  # noqa: E731


def make_weight(rows=96, columns=96):
    """Returns a weight in groups of 32, and the matrix that it stands for."""
    codes = torch.randint(16, (rows, columns), dtype=torch.uint8)
    scale, floor = (torch.rand(rows, columns // 32).mul(size).half() for size in (1e-3, -0.08))
    weight = QuantWeight(pack(codes, 4), scale, None, None, columns, 4, 32, codebook="squares", extra={"floor": floor})
    return weight, codes.float() ** 2 * scale.repeat_interleave(32, 1) + floor.repeat_interleave(32, 1)


@pytest.fixture
def models(tiny):
    """A fused model with one layer in the new codebook, and the same model dense."""
    model = quantize(tiny(intermediate_size=128), method="rtn", group_size=32, int8_activations=False)
    logits(model)  # so that fusion has already bound the layer that is replaced
    dense = copy.deepcopy(model)
    dense.dequantize()
    weight, dense.model.layers[0].self_attn.o_proj.weight.data = make_weight()
    layer = quantize_layer(model.model.layers[0].self_attn.o_proj, weight)
    layer.store(weight)
    layer.quant.loading = False
    return model, dense


def test_a_model_runs_it_on_plain_torch_and_says_so(models, caplog):
    model, dense = models
    assert relative_error(logits(model), logits(dense)) < 1e-4
    assert caplog.text.count("no cpu kernel runs the 'squares' codebook") == 1
    assert [layer.name for layer in report(model).layers if layer.kernel == "torch"] == [
        "model.layers.0.self_attn.o_proj"
    ]


def test_a_layer_keeps_its_extra_tensor_through_casts_and_state_dicts(models):
    layer, dense = (each.model.layers[0].self_attn.o_proj for each in models)
    other = quantize_layer(copy.deepcopy(dense), make_weight()[0])
    other.quant.loading = False
    other.load_state_dict(layer.bfloat16().float().state_dict())
    torch.testing.assert_close(other.weight.clone(), dense.weight.data)


def test_it_has_gradients_rows_and_experts():
    (weight, dense), x = make_weight(16), torch.randn(3, 96, requires_grad=True)
    ops.linear(x, ops.to_resident(weight), None, False).sum().backward()
    torch.testing.assert_close(x.grad, dense.sum(0).expand(3, -1))
    torch.testing.assert_close(ops.rows(ops.to_resident(weight), torch.tensor([5, 2])), dense[[5, 2]])
    stack = ops.to_resident(stack_weights([make_weight(16)[0], weight]))
    torch.testing.assert_close(expert_linear(x, stack, torch.ones(3, dtype=torch.long), 16, False), x @ dense.T)


def test_every_kernel_refuses_it(models):
    w, x = ops.to_resident(make_weight()[0]), torch.randn(2, 96)
    in_c, in_triton, *in_torch = (backend.refusal(w) for backend in BACKENDS)
    assert in_c and in_triton and not any(in_torch)
    attention = models[0].model.layers[0].self_attn
    stack = steps.Stack(attention.o_proj._parameters, vars(attention.o_proj.quant), 96)
    for run in (
        lambda: cpu_backend.linear(x, w, None, False),
        lambda: cpu._C.rows(0, 1, w, torch.tensor([0]), torch.empty(1, 96), 1),
        lambda: fused.mixture(x, torch.zeros(2, 1).long(), torch.ones(2, 1), steps.Experts(stack, 0, stack)),
        lambda: program.Program([steps.make_step(bind_mlp(MlpPlan(("o_proj",), "relu", "o_proj"), attention))]).bind(),
        lambda: gpu_backend.products(x, [w], [None]),
        lambda: gpu_backend.dequantize(w, torch.float32),
    ):
        with refused():
            run()


@pytest.mark.parametrize("format", exporters())
def test_every_exporter_refuses_it(models, tmp_path, format):
    if format == "onnx":
        pytest.importorskip("onnxruntime")
    with pytest.raises(ValueError, match="squares"):
        export(models[0], tmp_path / "out", format)
    assert not (tmp_path / "out").exists()


def test_saving_editing_and_every_method_refuse_it(models, tmp_path):
    with refused():
        models[0].save_pretrained(tmp_path)
    weight = models[0].model.layers[0].self_attn.o_proj.weight
    for edit in (weight.mul_, weight.add_):
        with refused():
            edit(2)
    for method in METHODS.values():
        with refused():
            method.quantize(torch.randn(8, 32), make_weight()[0].scheme)


def test_it_cannot_lose_its_extra_tensor():
    with pytest.raises(ValueError, match=r"extra tensors \['floor'\]"):
        replace(make_weight()[0], extra={})
