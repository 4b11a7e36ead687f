"""`.weight` and the state dict of a quantized layer."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from support.models import load, logits, quantize, relative_error
from torch import nn


@pytest.fixture(
    params=[("llama", "model.layers.0.mlp.up_proj"), ("gpt2", "transformer.h.0.mlp.c_fc")], ids=lambda p: p[0]
)
def model_and_layer(request, tiny):
    kind, name = request.param
    model = quantize(tiny(kind), bits=8, int8_activations=False)
    return model, model.get_submodule(name), load(tiny(kind)).get_submodule(name)


def test_the_layer_still_looks_dense(model_and_layer):
    _, layer, dense = model_and_layer
    assert isinstance(layer, type(dense)) and isinstance(layer.weight, nn.Parameter)
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device) == (
        dense.weight.shape,
        torch.float32,
        dense.weight.device,
    )
    assert relative_error(layer.weight, dense.weight) < 0.01


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "read",
    [
        lambda w: w.T[3:9, ::2] + 1,
        lambda w: w.t().reshape(-1),
        lambda w: w.data.half(),
        lambda w: w.T.contiguous(),
        lambda w: torch.cat(w.chunk(2), 1),
        lambda w: w[torch.tensor([4, 1])],
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.tensor(w.detach().cpu().numpy()),
        lambda w: copy.deepcopy(w),
        lambda w: torch.ones(2, w.shape[0]) @ w,
        lambda w: torch.ones(2, w.shape[1]) @ w.T,
        lambda w: nn.functional.linear(torch.ones(2, w.shape[1]), w, torch.ones(w.shape[0])),
    ],
)
def test_reads_give_the_dense_values(model_and_layer, read, mode):
    layer = model_and_layer[1]
    weight = layer.weight
    with mode():
        torch.testing.assert_close(read(weight).clone(), read(layer.dense()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        "layer.weight.div_(3)",
        "layer.weight.data.mul_(torch.tensor(-2.0))",
        "layer.weight.data /= 4",
        "layer.weight *= 2",
        "layer.weight[:].div_(2)",
        "layer.weight[3:40].zero_()",
        "layer.weight[5, 7] = 0.25",
        "layer.weight.T[:50].mul_(2)",
        "layer.weight.view(-1)[::3].add_(0.02)",
        "layer.weight[torch.tensor([1, 9])] = 0.25",
        "layer.weight.mul_(torch.linspace(0.5, 2, layer.weight.shape[1]))",
        "layer.weight.clamp_(-0.01, 0.01)",
        "layer.weight.copy_(other)",
        "layer.weight.data = other",
        "layer.weight.data += other",
        "layer.weight = torch.nn.Parameter(other)",
        "torch.add(other, other, out=layer.weight)",
        "torch._foreach_add_([layer.weight], [other])",
        "torch.nn.init.constant_(layer.weight, 0.5)",
    ],
)
def test_writes_reach_the_codes_and_are_saved(model_and_layer, write, mode, tmp_path):
    model, layer, dense = model_and_layer
    other = torch.randn_like(dense.weight) * 0.02
    with mode():
        for each in (layer, dense):
            exec(write, {"layer": each, "other": other.clone(), "torch": torch})
        x = torch.randn(3, 96)
        assert relative_error(layer.weight, dense.weight) < 0.015 and relative_error(layer(x), dense(x)) < 0.02
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(quantize(tmp_path, int8_activations=False)), logits(model))


@pytest.mark.parametrize("method", ["rtn", "sinq"])
def test_a_write_leaves_other_groups_exactly_as_they_were(tiny, method):
    layer = quantize(tiny(), method=method).model.layers[0].mlp.up_proj
    before = layer.weight.clone()
    layer.weight[3, :5] = 0.1
    assert (layer.weight != before).nonzero()[:, 0].unique().tolist() == [3]
    assert torch.equal(layer.weight[3, 64:], before[3, 64:])


@pytest.mark.parametrize(
    "write",
    [
        "layer.weight.fill_(torch.nan)",
        "layer.weight.data = torch.ones(3, 3)",
        "layer.weight[0].data = torch.ones(96)",
        "layer.weight.t_()",
        "layer.weight.view(torch.int32).zero_()",
        "layer.weight.numpy()[0] = 1",
    ],
)
def test_a_write_that_cannot_reach_the_codes_raises(model_and_layer, write):
    layer = model_and_layer[1]
    before = layer.weight.clone()
    with pytest.raises((ValueError, RuntimeError), match=r"quantized weight|read-only"):
        exec(write, {"layer": layer, "torch": torch})
    assert torch.equal(layer.weight, before)


def test_a_write_to_a_tied_weight_reaches_both_layers(tiny):
    model = quantize(tiny("gpt2"), embedding_bits=8)
    model.lm_head.weight[5] = 0
    assert not model.transformer.wte(torch.tensor([5])).any()


@pytest.mark.parametrize("kind", ["falcon", "gemma3_text", "t5"])
def test_code_that_only_multiplies_by_the_weight_stays_on_the_kernel(tiny, caplog, kind):
    logits(quantize(tiny(kind), embedding_bits=8))
    assert "reads the values" not in caplog.text


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "olmo"])
def test_a_state_dict_loads_into_a_model_of_the_same_scheme(tiny, kind, assign):
    source, target = (quantize(tiny(kind), method=method, embedding_bits=4) for method in ("hqq", "rtn"))
    target.load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(logits(target), logits(source))
    assert torch.equal(logits(target.to(torch.bfloat16)), logits(source.to(torch.bfloat16)))


@pytest.mark.parametrize(("options", "message"), [({"bits": 3}, "qweight is"), ({"group_size": 60}, r"weight is \[")])
def test_a_state_dict_of_another_scheme_is_refused(tiny, tmp_path, options, message):
    quantize(tiny(), **options).save_pretrained(tmp_path)
    model = quantize(tiny())
    before = logits(model)
    for tensors in (load_file(tmp_path / "model.safetensors"), load(tiny()).state_dict()):
        with pytest.raises(RuntimeError, match=f"{message}|qweight is missing"):
            model.load_state_dict(tensors, strict=False)
    assert torch.equal(logits(model), before)


def test_leaving_the_cpu_restores_the_checkpoints_layout(tiny):
    model = quantize(tiny("gpt2"), embedding_bits=4)
    shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in model.state_dict().items()}
    model.to("meta")
    assert model.lm_head.qweight.shape == (123, 12) and model.lm_head.weight.is_meta
    assert {name: (tensor.shape, tensor.dtype) for name, tensor in model.state_dict().items()} == shapes


class Wrapper(nn.Module):
    """A user's own module, with methods that are named as a model's are."""

    def __init__(self, part, layer):
        super().__init__()
        self.part, self.layer = part, layer

    @torch.no_grad()
    def forward(self):
        self.layer.weight.mul_(2)

    def train(self, mode=True):
        self.layer.weight.data = self.layer.weight.data * 2
        return self


def edit_in_a_hook(model, layer):
    def double(*_):
        layer.weight.mul_(2)

    with layer.register_forward_pre_hook(double):
        logits(model)


def edit_in_a_module_inside(model, layer):
    model.transformer.drop = inserted = Wrapper(None, layer)
    inserted.forward = lambda x: (Wrapper.forward(inserted), x)[1]
    logits(model)
    model.transformer.drop = nn.Identity()


@pytest.mark.parametrize(
    "edit",
    [
        lambda model, layer: Wrapper(model, layer)(),
        lambda model, layer: Wrapper(model, layer).train(),
        lambda model, layer: Wrapper(model.transformer.h[0], layer)(),
        edit_in_a_hook,
        edit_in_a_module_inside,
    ],
    ids=["forward", "train", "around a block", "hook", "inserted module"],
)
def test_an_edit_by_the_users_code_is_saved_wherever_it_runs(tiny, tmp_path, edit):
    model = quantize(tiny("gpt2"))
    layer = model.transformer.h[0].mlp.c_fc
    doubled = 2 * layer.weight
    edit(model, layer)
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path).transformer.h[0].mlp.c_fc.weight.clone(), doubled)


def test_a_rescale_by_the_models_own_code_is_not_saved_even_inside_a_users_module(tiny, tmp_path):
    class Runner(nn.Module):
        def forward(self, model):
            return logits(model)

    model = copy.deepcopy(quantize(tiny("rwkv")))
    layer = model.rwkv.blocks[1].attention.output
    before, expected = layer.weight.clone(), Runner()(model)
    assert torch.equal(layer.weight.clone(), before / 2)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), expected)
