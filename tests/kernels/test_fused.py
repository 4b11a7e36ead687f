"""The fused C routines against plain torch in fp64, on every instruction set that this CPU runs."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from hf_quant_plugin.cache.packing import pack, unpack
from hf_quant_plugin.fusion.formulas import apply_rotary
from hf_quant_plugin.kernels import cpu
from hf_quant_plugin.kernels.cpu import fused, steps
from hf_quant_plugin.kernels.cpu.program import ROW_FORMATS, KeysAndValues, Program, describe_mask, describe_tables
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
    lambda x: x * torch.sigmoid(1.702 * x),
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
    dense, adapter = weight.dequantize().double(), None
    if rank := draw(st.sampled_from([0, 0, 3, 16])):
        a, b = torch.randn(rank, in_features).to(dtype), torch.randn(out_features, rank)
        dense, adapter = (
            dense + 0.25 * b.double() @ a.double(),
            steps.Adapter({"weight": a}, {"weight": b}, rank, {"x": 0.25}, "x"),
        )
    return steps.Layer(parameters, state, adapter), lambda x: x @ dense.T + (0 if bias is None else bias.double())


def make_identity(width):
    """A layer that is exact: its weight is zero, and its adapter is the identity."""
    w, eye = to_tiles(rtn(torch.zeros(width, width), Scheme(4, 32).fitted(width))), {"weight": torch.eye(width)}
    state = {**w._asdict(), "int8_activations": False}
    return steps.Layer(w.tensors(), state, steps.Adapter(eye, eye, width, {"x": 1.0}, "x"))


def attend(query, rows, mask=None, bias=None, scores=steps.Scores(1.0)):  # noqa: B008
    """Takes queries of `[batch, heads, tokens, width]`, and returns `[batch, tokens, heads * width]`."""
    _, heads, _, width = query.shape
    layers = (make_identity(heads * width),)
    body = steps.Attention(steps.PROJECTS_QUERIES, layers, layers, heads, rows.keys.shape[1], width, scores)
    x = query.transpose(1, 2).flatten(2).contiguous()
    result = x.clone()  # attention leaves its result here, where no layer has spread a NaN to other heads
    inputs = (None, describe_mask(mask), describe_mask(bias), rows)
    Program([steps.make_step(body)]).finish_from_query(x, torch.empty_like(x), inputs, result)
    return result


def make_norm(draw, width, dtype):
    if width < 4 or draw(st.booleans()):
        return None, lambda x: x
    tensors = {"w": torch.randn(width).to(dtype), "b": torch.randn(width).to(dtype)}
    weight, bias, offset, centre = draw(st.tuples(*map(st.sampled_from, (["w", None], ["b", None], [0, 1], [0, 1]))))

    def expected(x):
        y = (functional.layer_norm if centre else functional.rms_norm)(x.unflatten(-1, (-1, width)), [width], eps=0.01)
        y = y * (tensors["w"].double() + offset) if weight else y
        return (y + tensors["b"].double() if bias else y).flatten(-2)

    return steps.Norm(tensors, weight, bias, width, 0.01, offset, centre), expected


@settings(max_examples=60)
@given(st.data(), ISAS, DTYPES, st.sampled_from([0, 1, 5, 259]), st.integers(0, 5), st.integers(1, 2))
def test_an_mlp_step_matches_torch(data, isa, dtype, rows, activation, count):
    cpu.isa, width, inner = isa, data.draw(st.sampled_from([7, 40, 300])), data.draw(st.integers(1, 70))
    first = [make_layer(data.draw, inner, width, dtype) for _ in range(count)]
    last, last_of = make_layer(data.draw, width, inner, dtype)
    (before, before_of), (after, after_of), (post, post_of) = (make_norm(data.draw, width, dtype) for _ in range(3))
    x = (torch.randn(1, rows, width) / 10).to(dtype)
    value = before_of(x.double())
    value = ACTIVATIONS[activation](first[0][1](value)) * (first[1][1](value) if count == 2 else 1)
    body = steps.Mlp(tuple(layer for layer, _ in first), activation, (last,))
    program = Program([steps.make_step(body, steps.Residual(before, after, 0.01, post))])
    check(program.run(x, torch.empty_like(x)), post_of(x.double() + 0.01 * after_of(last_of(value))))


@settings(max_examples=60)
@given(st.data(), ISAS, DTYPES, st.sampled_from([1, 3, 130]), st.sampled_from([2, 10, 32]), st.integers(0, 2))
def test_projections_match_torch(data, isa, dtype, tokens, width, style):
    cpu.isa, rotary_dim = isa, 2 * data.draw(st.integers(0, width // 2))
    layers = [make_layer(data.draw, heads * width, 20, dtype) for heads in (4, 2, 2)]
    norms = [make_norm(data.draw, size, dtype) for size in (20, width, 2 * width)]
    x = torch.randn(2, tokens, 20).to(dtype)
    cos, sin = torch.randn(2, data.draw(st.integers(1, 2)), tokens, rotary_dim)
    query, (key, value) = torch.empty(2, tokens, 4 * width), torch.zeros(2, 2, 2, tokens + 5, width, dtype=dtype)
    output, projections = make_layer(data.draw, 20, 4 * width, dtype)[0], tuple(each[0] for each in layers)
    details = (steps.Scores(1.0), norms[1][0], norms[2][0], style, rotary_dim)
    body = steps.Attention(steps.PROJECTS_ALL, projections, (output,), 4, 2, width, *details)
    rows = KeysAndValues(key, value, ROW_FORMATS[dtype], tokens + 5, 1, tokens + 3)
    inputs = (describe_tables(cos, sin), None, None, rows)
    Program([steps.make_step(body, steps.Residual(norms[0][0]))]).project(x, inputs, query)
    assert not key[:, :, :3].any() and not key[:, :, -2:].any()
    results = (query.unflatten(-1, (4, width)).transpose(1, 2), key[:, :, 3:-2], value[:, :, 3:-2])
    for i, found in enumerate(results):
        y = layers[i][1](norms[0][1](x.double()))
        y = (norms[i + 1][1](y) if i < 2 else y).unflatten(-1, (-1, width)).transpose(1, 2)
        check(found, apply_rotary(y, cos, sin, steps.ROTARY_STYLES[style]) if i < 2 and rotary_dim else y)


def draw_mask(draw, kind, dtype, heads, tokens, keys):
    shape = (draw(st.integers(1, 2)), draw(st.sampled_from([1, heads])), draw(st.sampled_from([1, tokens])), keys + 2)
    seen = torch.rand(shape) > 0.6
    if draw(st.booleans()):  # whole tiles are hidden, as by a window
        seen[..., : keys // 3] = seen[..., 2 * keys // 3 :] = False
    seen[..., draw(st.integers(0, keys - 1))] = True
    return seen if kind == "bool" else torch.randn(shape).masked_fill(~seen, torch.finfo(dtype).min).to(dtype)


@settings(max_examples=250)
@given(
    st.data(),
    ISAS,
    st.sampled_from([*fused.DTYPES, 8, 4]),
    st.sampled_from([1, 1, 2, 3, 5, 70]),
    st.sampled_from([1, 7, 40, 65, 200, 1100]),
    st.sampled_from([3, 24, 16, 64, 80, 128]),
    st.sampled_from([1, 2, 3, 5]),
)
def test_attention_matches_torch(data, isa, row_format, tokens, keys, width, group):
    cpu.isa, cap = isa, data.draw(st.sampled_from([0.0, 0.0, 2.0, 50.0]))
    kind, heads = data.draw(st.sampled_from(["none", "causal", "bool", "float"])), 2 * group
    dtype = torch.float32 if row_format in (8, 4) else row_format
    query, held = torch.randn(2, heads, tokens, width) * 3, torch.randn(2, 2, 2, keys + 3, width).to(dtype)
    plain = held
    if row_format in (8, 4):
        held = pack(held, row_format)
        plain = unpack(held, row_format, width, dtype)
    key, value = plain[..., 2:-1, :].double().repeat_interleave(group, 2)
    mask = draw_mask(data.draw, kind, dtype, heads, tokens, keys) if kind in ("bool", "float") else None
    bias = torch.randn(1, heads, tokens, keys).to(dtype) if data.draw(st.booleans()) else None

    scores = query.double() @ key.mT * 0.2
    scores = (cap * (scores / cap).tanh() if cap else scores) + (0 if bias is None else bias.double())
    if kind == "causal":
        scores = scores + torch.ones(tokens, keys).tril().log()
    elif mask is not None:
        scores = scores + (mask.double().log() if kind == "bool" else mask.double())[..., :keys]
    rows = KeysAndValues(*held, ROW_FORMATS[row_format], keys + 3, 2, keys + 2)
    found = attend(query, rows, mask, bias, steps.Scores(0.2, cap, kind == "causal"))
    check(found, (scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("isa", range(len(cpu.ISAS)))
@pytest.mark.parametrize(("bits", "width"), [(8, 64), (4, 64), (8, 24), (4, 40)])
def test_the_kernel_packs_keys_as_torch_does(isa, bits, width):
    cpu.isa, x = isa, torch.randn(1, 50, 2 * width) * torch.logspace(-6, 6, 50)[:, None]
    x[0, 7] = 0
    expected = pack(x.view(1, 50, 2, width).permute(2, 0, 1, 3)[:, :, None], bits)
    found, body = torch.empty_like(expected), (make_identity(2 * width),)
    step = steps.Attention(steps.PROJECTS_KEYS_AND_VALUES, body, (make_identity(width),), 1, 1, width, steps.Scores(1))
    rows = KeysAndValues(*found, ROW_FORMATS[bits], 50, 0, 50)
    Program([steps.make_step(step)]).project(x, (None, None, None, rows), None)
    assert (found != expected).float().mean() < 1e-3  # the last bit of a rotation may round a code the other way


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_nan_reaches_its_own_head_and_a_row_that_sees_nothing_is_zero_or_nan(tokens):
    query, rows = torch.randn(1, 2, tokens, 16), KeysAndValues.of(*torch.randn(2, 1, 1, 5, 16))
    hidden = torch.zeros(1, 1, 1, 5, dtype=torch.bool)
    assert not attend(query, rows, hidden).any()
    assert attend(query, rows, hidden, scores=steps.Scores(1.0, if_no_key=torch.nan)).isnan().all()
    query[0, 0, :, 0] = torch.nan
    assert attend(query, rows).isnan().tolist() == [[[True] * 16 + [False] * 16] * tokens]


@pytest.mark.parametrize("part", [0, 1], ids=["key", "value"])
def test_a_hidden_tile_passes_on_its_nan(part):
    held, mask = torch.randn(2, 1, 1, 200, 16), (torch.arange(200) < 10).view(1, 1, 1, 200)
    held[part, 0, 0, 150] = torch.nan
    assert attend(torch.randn(1, 1, 9, 16), KeysAndValues.of(*held), mask).isnan().all()


def test_a_row_that_a_finite_mask_hides_whole_averages_all_the_values():
    key, value = torch.randn(2, 1, 1, 200, 16)
    mask = torch.full((1, 1, 9, 200), torch.finfo(torch.float32).min)
    check(attend(torch.randn(1, 1, 9, 16), KeysAndValues.of(key, value), mask), value[0].mean(1).expand(1, 9, 16))


@pytest.mark.parametrize(("position", "is_read"), [(0, True), (3, True), (4, True), (5, False)])
def test_hidden_keys_are_read_up_to_the_unwritten_end_of_a_static_cache(position, is_read):
    query, (key, value) = torch.randn(1, 1, 1, 16), torch.randn(2, 1, 1, 7, 16)
    key[:, :, 4:], value[:, :, position] = 0, torch.nan
    mask = torch.tensor([False, True, True, False, False, False, False]).view(1, 1, 1, 7)
    assert attend(query, KeysAndValues.of(key, value), mask).isnan().all() == is_read


def test_a_program_follows_a_tensor_that_is_replaced_or_moved():
    layer, x = make_identity(8), torch.rand(1, 1, 8)
    program = Program([steps.make_step(steps.Mlp((make_identity(8),), 3, (layer,)))])
    assert torch.equal(program.run(x, torch.empty_like(x)), x)
    layer.parameters["bias"] = torch.ones(8)
    assert torch.equal(program.run(x, torch.empty_like(x)), x + 1)
    layer.parameters["bias"].data = torch.full((8,), 2.0)
    assert torch.equal(program.run(x, torch.empty_like(x)), x + 2)
    layer.adapter.scales["x"] = 0.0
    assert torch.equal(program.run(x, torch.empty_like(x)), torch.full_like(x, 2))


@given(
    ISAS,
    DTYPES,
    st.sampled_from([0, 1, 3, 8, 70]),
    st.sampled_from([1, 17, 50, 300]),
    st.integers(1, 90),
    st.booleans(),
)
def test_a_dense_product_matches_torch(isa, dtype, rows, out_features, in_features, has_bias):
    cpu.isa = isa
    x, weight, bias = (
        torch.randn(s).to(dtype) for s in ((rows, in_features), (out_features, in_features), out_features)
    )
    expected = x.double() @ weight.double().T + (bias.double() if has_bias else 0)
    check(fused.dense(x, weight, bias if has_bias else None), expected)


def test_it_refuses_sizes_that_the_tensors_do_not_back():
    layer, x, key = make_identity(8), torch.randn(1, 1, 8), torch.randn(1, 1, 5, 8)
    mlp, rows = steps.Mlp((layer,), 0, (layer,)), KeysAndValues.of(key, key)
    norm = steps.Norm({"w": torch.ones(7)}, "w", None, 8, 0.1, 0.0, False)

    def run(body=mlp, residual=None, x=x, y=x):
        Program([steps.make_step(body, residual)]).run(x, y.clone())

    faults = {
        "x has": lambda: run(x=x[..., :7]),
        "y has": lambda: run(y=torch.randn(1, 9)),
        "norm's weight has": lambda: run(residual=steps.Residual(norm)),
        "lora_A has": lambda: run(mlp._replace(down=(layer._replace(adapter=layer.adapter._replace(rank=9)),))),
        "do not chain": lambda: run(mlp._replace(down=(make_identity(16),))),
        "must be fp32, fp16 or bf16": lambda: run(x=x.double()),
        "do not fit": lambda: run(steps.Attention(steps.PROJECTS_ALL, (layer,), (layer,), 1, 1, 8, steps.Scores(1))),
        "the values has": lambda: attend(key, rows._replace(values=key[:, :, :4])),
        "the end of the keys": lambda: attend(key, rows._replace(end=6)),
        "mask's length": lambda: attend(key, rows, torch.zeros(1, 1, 5, 4)),
        "does not broadcast": lambda: attend(key, rows, torch.zeros(1, 1, 2, 5)),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()
    layer.parameters["input_order"] = torch.full((8,), 8, dtype=torch.int32)
    with pytest.raises(RuntimeError, match="input_order is out of range"):
        run()
