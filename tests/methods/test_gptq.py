import pytest
import torch
from support.models import relative_error

from hf_quant_plugin.methods.gptq import factorise, gptq
from hf_quant_plugin.methods.rtn import rtn
from hf_quant_plugin.tensor.scheme import Scheme


def correlated(tokens, size):
    return torch.randn(tokens, size) @ (torch.randn(size, size) * torch.randn(size, 1).exp())


@pytest.mark.parametrize("group_size", [48, 150])
def test_it_agrees_with_the_textbook_recursion(group_size):
    """Optimal brain quantization in float64: round one column, then update the inverse Hessian."""
    weight, x = torch.randn(12, 150), correlated(600, 150)
    hessian = x.T @ x
    found = gptq(weight, Scheme(4, group_size), factorise(hessian.clone())).packed()
    scale, zero = found.per_input(found.scale.double()), found.per_input(found.zero().double())
    inverse = (hessian.double() + 0.01 * hessian.diagonal().mean() * torch.eye(150)).inverse()
    rest, codes = weight.double(), torch.empty(12, 150, dtype=torch.uint8)
    for j in hessian.diagonal().argsort(descending=True):
        codes[:, j] = (rest[:, j] / scale[:, j] + zero[:, j]).round().clamp(0, 15).byte()
        rest -= torch.outer((rest[:, j] - (codes[:, j] - zero[:, j]) * scale[:, j]) / inverse[j, j], inverse[j])
        inverse -= torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    assert (found.codes() == codes).all(1).sum() >= 11  # one near tie sends a row another way
    plain = rtn(weight, Scheme(4, group_size))
    assert relative_error(x @ found.dequantize().T, x @ weight.T) < 0.5 * relative_error(
        x @ plain.dequantize().T, x @ weight.T
    )


def test_it_corrects_the_error_in_its_inputs():
    weight, x0 = torch.randn(16, 64), torch.randn(2000, 64)
    x = x0 @ (torch.eye(64) + 0.02 * torch.randn(64, 64))
    aimed, plain = (
        relative_error(
            x @ gptq(weight, Scheme(8, 64), factorise(x.T @ x), drift).packed().dequantize().T, x0 @ weight.T
        )
        for drift in (weight @ (x0 - x).T @ x, None)
    )
    assert aimed < 0.35 * plain


def test_a_large_factor_inverts_the_damped_hessian():
    x = torch.randn(2000, 601) * torch.rand(601).add(0.5)
    hessian = x.T @ x
    order, upper = factorise(hessian.clone())
    damped = hessian[order][:, order] + 0.01 * hessian.diagonal().mean() * torch.eye(601)
    assert torch.equal(upper, upper.triu())
    torch.testing.assert_close(upper @ damped @ upper.T, torch.eye(601), atol=1e-4, rtol=0)


def test_damping_rises_until_the_factor_exists():
    hessian = torch.tensor([[1.0, 1.5], [1.5, 1.0]])  # an eigenvalue of -0.5
    upper = factorise(hessian.clone()).upper
    torch.testing.assert_close((upper.T @ upper).inverse(), hessian + torch.eye(2))
