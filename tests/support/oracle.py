"""docs/format.md and the kernel's arithmetic, written again in numpy with no code from the package."""

import numpy as np
import torch
from hypothesis import strategies as st

from hf_quant_plugin.tensor.weight import QuantWeight


def read_codes(qweight, bits, count):
    stream = np.unpackbits(qweight.contiguous().numpy().view(np.uint8), axis=1, bitorder="little")
    return stream[:, : count * bits].reshape(len(stream), count, bits) @ (1 << np.arange(bits))


def decode(in_features, bits, group_size, qweight, scale, zero_point=None, input_scale=None):
    """float64 `[out, in]`."""
    group = np.arange(in_features) // group_size
    symmetric_zero = 0.5 if bits == 1 else 2 ** (bits - 1)
    zero = symmetric_zero if zero_point is None else zero_point.numpy()[:, group] / 2 ** (8 - bits)
    dense = (read_codes(qweight, bits, in_features) - zero) * scale.double().numpy()[:, group]
    return torch.from_numpy(dense if input_scale is None else dense * input_scale.numpy())


def decode_checkpoint(tensors):
    """A saved file's tensors, with each packed layer as a dense `[out, in]` weight."""
    dense = dict(tensors)
    for layer in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        parts = [dense.pop(f"{layer}.{name}", None) for name in ("qweight", "scale", "zero_point", "input_scale")]
        dense[f"{layer}.weight"] = decode(*tensors[f"{layer}.weight"].tolist()[1:], *parts).float()
    return dense


def round_activations(x, group_size):
    runs = [run for group in x.split(group_size, -1) for run in group.split(64, -1)]
    tops = [run.abs().amax(-1, keepdim=True).clamp(min=1e-30) for run in runs]
    steps = [(run * (torch.tensor(127.0) / top)).round() * (top / 127) for run, top in zip(runs, tops, strict=True)]
    return torch.cat(steps, -1)


def product(x, weight, bias=None, int8=False, gain=1.0):
    """The float64 result, and a bound on the terms that were summed for each output."""
    x = x.float() if weight.input_scale is None else x.float() * weight.input_scale
    if int8:
        x = round_activations(x, weight.group_size)
    dense = gain * decode(
        weight.in_features, weight.bits, weight.group_size, weight.qweight, weight.scale, weight.zero_point
    )
    y = x.double() @ dense.T + (0 if bias is None else bias.double())
    return y, x.double().abs().sum(-1, keepdim=True) * weight.scale.abs().max() * 2**weight.bits * abs(gain) + y.abs()


def assert_product(y, x, weight, bias=None, int8=False, gain=1.0):
    expected, bound = product(x, weight, bias, int8, gain)
    assert y.dtype == x.dtype and y.shape == expected.shape
    assert ((y.double() - expected).abs() <= 1e-6 * bound + torch.finfo(y.dtype).eps * expected.abs() + 1e-7).all()


def random_weight(out, in_, bits, group_size, symmetric=False, input_scale=True, scale_dtype=torch.float16):
    stream = np.unpackbits(torch.randint(256, (out, in_ * bits // 8 + 4), dtype=torch.uint8).numpy(), axis=1)
    stream[:, in_ * bits :] = 0
    words = np.packbits(stream[:, : -(-in_ * bits // 32) * 32].copy(), axis=1, bitorder="little").view(np.int32)
    groups = (out, -(-in_ // group_size))
    return QuantWeight(
        torch.from_numpy(words),
        (torch.randn(groups) / 2**bits).to(scale_dtype),
        None if symmetric else torch.randint(256, groups, dtype=torch.uint8),
        torch.rand(in_) + 0.5 if input_scale else None,
        in_,
        bits,
        group_size,
    )


@st.composite
def problems(draw):
    """`(x, weight, bias, int8)`, with sizes around every boundary of tile, block, segment, panel and slab."""
    torch.manual_seed(draw(st.integers(0, 2**31)))
    in_ = draw(st.one_of(st.integers(1, 200), st.sampled_from([64, 128, 1024, 1100, 2112])))
    group_size = min(in_, draw(st.one_of(st.integers(1, 130), st.sampled_from([32, 64, 96, 128, in_]))))
    out, bits = draw(st.integers(1, 50)), draw(st.integers(1, 8))
    scale_dtype = draw(st.sampled_from([torch.float16, torch.float32]))
    weight = random_weight(out, in_, bits, group_size, draw(st.booleans()), draw(st.booleans()), scale_dtype)
    dtype = draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
    x = torch.randn(draw(st.sampled_from([1, 1, 2, 3, 4, 5, 11, 33, 259])), in_).to(dtype)
    return x, weight, torch.randn(out).to(dtype) if draw(st.booleans()) else None, draw(st.booleans())
