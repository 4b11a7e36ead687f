"""The fused C routines against plain torch in fp64, on every instruction set that this CPU runs."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from hf_quant_plugin.fusion.formulas import apply_rotary
from hf_quant_plugin.kernels import cpu
from hf_quant_plugin.kernels.cpu import fused
from hf_quant_plugin.kernels.cpu.tiles import to_tiles
from hf_quant_plugin.methods.rtn import rtn
from hf_quant_plugin.tensor.scheme import Scheme

DTYPES = st.sampled_from(fused.DTYPES)
ISAS = st.sampled_from(range(len(cpu.ISAS)))
ACTIVATIONS = [
    functional.silu,
    lambda x: functional.gelu(x, approximate="tanh"),
    functional.gelu,
    functional.relu,
    lambda x: functional.relu(x) ** 2,
]


@pytest.fixture(autouse=True)
def restore_isa(monkeypatch):
    monkeypatch.setattr(cpu, "isa", 0)


def check(found, expected):
    error = (found.double() - expected).abs().max() if found.numel() else 0
    assert found.shape == expected.shape
    assert error <= (torch.finfo(found.dtype).eps + 3e-5) * (expected.abs().max() + 1e-2 if found.numel() else 1)


def make_layer(draw, out_features, in_features, dtype):
    """As the kernel takes it, and as a function."""
    weight = rtn(torch.randn(out_features, in_features), Scheme(draw(st.integers(2, 8)), 32).fitted(in_features))
    if draw(st.booleans()):
        weight = replace(weight, input_order=torch.randperm(in_features).int())
    bias, w = torch.randn(out_features).to(dtype) if draw(st.booleans()) else None, to_tiles(weight)
    parameters = {**w.tensors(), "bias": bias, "input_order": weight.input_order}
    state = {**w._asdict(), "int8_activations": False}
    return (parameters, state), lambda x: x @ weight.dequantize().double().T + (0 if bias is None else bias.double())


def make_norm(draw, width, dtype):
    if width < 4 or draw(st.booleans()):
        return None, lambda x: x
    tensors = {"w": torch.randn(width).to(dtype), "b": torch.randn(width).to(dtype)}
    weight, bias, offset, centre = draw(st.tuples(*map(st.sampled_from, (["w", None], ["b", None], [0, 1], [0, 1]))))

    def expected(x):
        y = (functional.layer_norm if centre else functional.rms_norm)(x.unflatten(-1, (-1, width)), [width], eps=0.01)
        y = y * (tensors["w"].double() + offset) if weight else y
        return (y + tensors["b"].double() if bias else y).flatten(-2)

    return fused.Norm(tensors, weight, bias, width, 0.01, offset, centre), expected


@settings(max_examples=60)
@given(st.data(), ISAS, DTYPES, st.sampled_from([0, 1, 5, 259]), st.integers(0, 4), st.integers(0, 2))
def test_a_branch_matches_torch(data, isa, dtype, rows, activation, count):
    cpu.isa, width, inner = isa, data.draw(st.sampled_from([7, 40, 300])), data.draw(st.integers(1, 70))
    first = [make_layer(data.draw, inner, width, dtype) for _ in range(count)]
    last, last_of = make_layer(data.draw, width, inner if count else width, dtype)
    (before, before_of), (after, after_of) = (make_norm(data.draw, width, dtype) for _ in range(2))
    x = (torch.randn(rows, width) / 10).to(dtype)
    value = before_of(x.double())
    if first:
        value = ACTIVATIONS[activation](first[0][1](value)) * (first[1][1](value) if count == 2 else 1)
    expected = x.double() + 0.01 * after_of(last_of(value))
    spec = fused.Branch(tuple(layer for layer, _ in first), activation, (last,), before, after, 0.01)
    check(fused.branch(x, spec, x), expected)


@settings(max_examples=60)
@given(st.data(), ISAS, DTYPES, st.sampled_from([1, 3, 130]), st.sampled_from([2, 10, 32]), st.integers(0, 2))
def test_heads_match_torch(data, isa, dtype, tokens, width, style):
    cpu.isa, turned = isa, 2 * data.draw(st.integers(0, width // 2))
    layers = [make_layer(data.draw, heads * width, 20, dtype) for heads in (4, 2, 2)]
    norms = [make_norm(data.draw, size, dtype) for size in (20, width, 2 * width)]
    x, (cos, sin) = torch.randn(2, tokens, 20).to(dtype), torch.randn(2, data.draw(st.integers(1, 2)), tokens, turned)
    key, value = torch.empty(2, 2, 2, tokens, width, dtype=dtype)
    spec = fused.Heads(
        norms[0][0], tuple(each[0] for each in layers), norms[1][0], norms[2][0], 4, 2, width, style, turned
    )
    query = fused.heads(x, spec, cos, sin, key, value)
    for i, found in enumerate((query, key, value)):
        y = layers[i][1](norms[0][1](x.double()))
        y = (norms[i + 1][1](y) if i < 2 else y).unflatten(-1, (-1, width)).transpose(1, 2)
        check(found, apply_rotary(y, cos, sin, fused.ROTARY_STYLES[style]) if i < 2 and turned else y)


@given(st.data(), ISAS, DTYPES, st.integers(1, 3), st.integers(1, 40), st.sampled_from([3, 24, 64, 139]))
def test_attention_matches_torch(data, isa, dtype, tokens, keys, width):
    cpu.isa, cap = isa, data.draw(st.sampled_from([0.0, 2.0, 50.0]))
    kind = data.draw(st.sampled_from(["none", "causal", "bool", "float"]))
    query, (key, value) = torch.randn(2, 4, tokens, width) * 3, torch.randn(2, 2, 2, keys, width).to(dtype)
    shape = (data.draw(st.integers(1, 2)), data.draw(st.sampled_from([1, 4])), tokens, keys + 2)
    seen = torch.rand(shape) > 0.6
    seen[..., data.draw(st.integers(0, keys - 1))] = True
    mask = {"bool": seen, "float": torch.randn(shape).masked_fill(~seen, torch.finfo(dtype).min).to(dtype)}.get(kind)
    scores = query.double() @ key.double().repeat_interleave(2, 1).mT * 0.2
    scores = cap * (scores / cap).tanh() if cap else scores
    if kind == "causal":
        scores = scores + torch.ones(tokens, keys).tril().log()
    elif mask is not None:
        scores = scores + (mask.double().log() if kind == "bool" else mask.double())[..., :keys]
    expected = (scores.softmax(-1) @ value.double().repeat_interleave(2, 1)).transpose(1, 2).flatten(2)
    check(fused.attend(query, key, value, mask, 0.2, cap, kind == "causal"), expected)


def test_a_nan_reaches_the_output_and_a_row_that_sees_nothing_is_zero():
    query, key = torch.randn(1, 2, 1, 8), torch.randn(1, 1, 5, 8)
    query[0, 0, 0, 0] = torch.nan
    assert fused.attend(query, key, key, None, 1.0, 0.0, False).isnan().tolist() == [[[True] * 8 + [False] * 8]]
    assert not fused.attend(key[:, :, :1], key, key, torch.zeros(1, 1, 1, 5, dtype=torch.bool), 1.0, 0.0, False).any()


def test_a_row_that_sees_nothing_is_nan_on_request():
    key, mask = torch.randn(1, 1, 5, 8), torch.full((1, 1, 1, 5), -torch.inf)
    assert fused.attend(key[:, :, :1], key, key, mask, 1.0, 0.0, False, if_no_key=torch.nan).isnan().all()


@pytest.mark.parametrize(("position", "is_read"), [(0, True), (3, True), (4, True), (5, False)])
def test_hidden_keys_are_read_up_to_the_unwritten_end_of_a_static_cache(position, is_read):
    query, (key, value) = torch.randn(1, 1, 1, 8), torch.randn(2, 1, 1, 7, 8)
    key[:, :, 4:], value[:, :, position] = 0, torch.nan
    mask = torch.tensor([False, True, True, False, False, False, False]).view(1, 1, 1, 7)
    assert fused.attend(query, key, value, mask, 1.0, 0.0, False).isnan().all() == is_read


@given(ISAS, DTYPES, st.integers(0, 3), st.integers(1, 50), st.integers(1, 90), st.booleans())
def test_a_dense_product_matches_torch(isa, dtype, rows, out_features, in_features, has_bias):
    cpu.isa = isa
    x, weight, bias = (
        torch.randn(s).to(dtype) for s in ((rows, in_features), (out_features, in_features), out_features)
    )
    expected = x.double() @ weight.double().T + (bias.double() if has_bias else 0)
    check(fused.dense(x, weight, bias if has_bias else None), expected)


def test_it_refuses_sizes_that_the_tensors_do_not_back():
    layer, _ = make_layer(lambda strategy: 4, 8, 8, torch.float32)
    spec, x, key = fused.Branch((), 0, (layer,)), torch.randn(1, 8), torch.randn(1, 1, 5, 8)
    norm = fused.Norm({"w": torch.ones(7)}, "w", None, 8, 0.1, 0.0, False)
    out_of_range = ({**layer[0], "input_order": torch.full((8,), 8, dtype=torch.int32)}, layer[1])
    faults = {
        "x has": lambda: fused.branch(x[:, :7], spec),
        "residual has": lambda: fused.branch(x, spec, torch.randn(1, 9)),
        "norm's weight has": lambda: fused.branch(x, spec._replace(before=norm)),
        "out of range": lambda: fused.branch(x, spec._replace(last=(out_of_range,))),
        "must be fp32, fp16 or bf16": lambda: fused.branch(x.double(), spec),
        "do not fit": lambda: fused.heads(
            x[None], fused.Heads(None, (layer,), None, None, 1, 1, 8, 0, 0), None, None, x, x
        ),
        "value has": lambda: fused.attend(key, key, key[:, :, :4], None, 1.0, 0.0, False),
        "mask's length": lambda: fused.attend(key, key, key, torch.zeros(1, 1, 5, 4), 1.0, 0.0, False),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()
