"""Weights for the GPU kernels, and how close their products must be to the oracle's."""

import torch

from hf_quant_plugin.kernels import ops
from support.oracle import decode, random_weight


def layer(device, out, in_, bits=4, group_size=64, gain=1.0, **options):
    """A weight as a layer on `device` holds it, and its values in float64."""
    weight = random_weight(out, in_, bits, min(group_size, in_), **options)
    sizes = (in_, bits, weight.group_size)
    dense = decode(*sizes, weight.qweight, weight.scale, weight.zero_point, weight.input_scale)
    return ops.to_resident(weight.to(device))._replace(gain=gain), gain * dense


def assert_close(y, x, dense, bias=None):
    """Within the rounding of the weight and of the result to the dtype of `x`, and the error of fp32 sums."""
    assert y.dtype == x.dtype and y.device == x.device
    eps, x = torch.finfo(x.dtype).eps, x.detach().cpu().double()
    expected = x @ dense.T + (0 if bias is None else bias.detach().cpu().double())
    rounding = 3 * eps * (x.square() @ dense.square().T).sqrt() + eps * expected.abs()
    sums = 1e-6 * x.abs().sum(-1, keepdim=True) * dense.abs().max()
    assert y.shape == expected.shape
    assert ((y.detach().cpu().double() - expected).abs() <= rounding + sums).all()
