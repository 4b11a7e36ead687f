"""Every mode of differentiation gives what a dense layer does, or is refused by name."""

import pytest
import torch
from support.models import IDS, quantize, relative_error
from support.oracle import random_weight
from torch import func
from torch.autograd import forward_ad

from hf_quant_plugin.kernels import ops
from hf_quant_plugin.kernels.experts import expert_linear


def forward_mode(f, x):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.flip(0)))).tangent


def second_order(f, x):
    x = x.clone().requires_grad_()
    (grad,) = torch.autograd.grad(f(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), x)[0]


AUTOGRAD = {
    "forward mode": forward_mode,
    "second order": second_order,
    "vectorized jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}
TRANSFORMS = {
    "vmap": lambda f, x: func.vmap(f, in_dims=2)(torch.stack([x, -x, 2 * x], 2)),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.flip(0),))[1],
    "grad": lambda f, x: func.grad(lambda x: f(x).sin().sum())(x),
    "per-sample grad": lambda f, x: func.vmap(func.grad(lambda x: f(x).sin().sum()))(torch.stack([x, -x])),
    "hessian": lambda f, x: func.hessian(lambda x: f(x).sin().sum())(x),
}


@pytest.mark.parametrize("mode", AUTOGRAD | TRANSFORMS)
def test_a_layer_differentiates_as_a_dense_one(mode):
    weight, x, bias, run = (
        random_weight(20, 70, 4, 32),
        torch.randn(3, 70),
        torch.randn(20),
        (AUTOGRAD | TRANSFORMS)[mode],
    )
    w, dense = ops.to_resident(weight), weight.dequantize()
    assert relative_error(run(lambda x: ops.linear(x, w, bias, True), x), run(lambda x: x @ dense.T + bias, x)) < 1e-4


@pytest.mark.parametrize("mode", AUTOGRAD)
def test_experts_differentiate_as_dense_ones(mode):
    weight, x, index = random_weight(4 * 8, 70, 4, 32, input_scale=False), torch.randn(3, 70), torch.tensor([3, 0, 3])
    w, dense = ops.to_resident(weight), weight.dequantize().view(4, 8, 70)[index]
    found = AUTOGRAD[mode](lambda x: expert_linear(x, w, index, 8, True), x)
    assert relative_error(found, AUTOGRAD[mode](lambda x: (dense @ x[..., None])[..., 0], x)) < 1e-4


@pytest.mark.parametrize("mode", TRANSFORMS)
def test_experts_refuse_torch_func_by_name(mode):
    w, index = ops.to_resident(random_weight(4 * 8, 70, 4, 32, input_scale=False)), torch.tensor([3, 0, 3])
    with pytest.raises(NotImplementedError, match=r"torch\.func.*packed experts"):
        TRANSFORMS[mode](lambda x: expert_linear(x, w, index, 8, True), torch.randn(3, 70))


def test_a_batch_of_packed_weights_is_refused_by_name():
    w, x = ops.to_resident(random_weight(20, 70, 4, 32)), torch.randn(3, 70)
    with pytest.raises(NotImplementedError, match=r"torch\.func.*packed weights"):
        func.vmap(lambda codes: ops.linear(x, w._replace(qweight=codes), None, True))(w.qweight[None])


def test_a_whole_model_has_the_tangent_of_its_dense_form(tiny):
    models = [quantize(tiny(), fuse=False) for _ in range(2)]
    models[1].dequantize()
    for model in models:
        model.set_attn_implementation("eager")  # torch's fused attention has no forward mode
    x = models[0].get_input_embeddings()(IDS).detach()
    found, expected = (forward_mode(lambda x, model=model: model(inputs_embeds=x).logits, x) for model in models)
    assert relative_error(found, expected) < 1e-4
