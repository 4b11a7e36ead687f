"""One weight at a time, through ONNX Runtime's operators, against the format written out in numpy."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.onnx_runtime import session
from support.oracle import decode, random_weight

from hf_quant_plugin.exports.onnx.blocks import to_blocks


def run(kind, weight, x, gain=1.0):
    import onnx_ir as ir

    from hf_quant_plugin.exports.onnx.nodes import NodeBuilder

    held = {}

    def store(name, tensor):
        return held.setdefault(name, ir.val(name, const_value=ir.tensor(tensor.contiguous().numpy(), name=name)))

    tape, source = ir.tape.Tape(), ir.val("x", ir.tensor(x.numpy()).dtype, [None] * x.dim())
    result = getattr(NodeBuilder(tape, store, "layer", to_blocks(weight, gain)), kind)(source, x.dim())
    result.dtype = ir.DataType.FLOAT
    opsets = {"": 18, "com.microsoft": 1}
    graph = ir.Graph([source], [result], nodes=tape.nodes, initializers=list(held.values()), opset_imports=opsets)
    serialized = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
    return torch.from_numpy(session(serialized).run(None, {"x": x.numpy()})[0]), [node.op_type for node in graph]


@st.composite
def weights(draw):
    """A weight of any form, and its float64 values."""
    torch.manual_seed(draw(st.integers(0, 2**31)))
    in_ = draw(st.one_of(st.integers(1, 200), st.sampled_from([64, 128, 576])))
    group_size = min(in_, draw(st.one_of(st.integers(1, 130), st.sampled_from([16, 32, 64, 96, 128, 256, in_]))))
    bits, zeros = draw(st.integers(1, 8)), draw(st.sampled_from(["symmetric", "whole", "fraction", "float"]))
    weight = random_weight(draw(st.integers(1, 20)), in_, bits, group_size, zeros == "symmetric", draw(st.booleans()))
    if zeros == "whole":
        weight = replace(weight, zero_point=weight.zero_point >> (8 - bits) << (8 - bits))
    zero_point = weight.zero_point
    if zeros == "float":  # some outside the range of the codes
        weight = replace(weight, zero_point=torch.randn(weight.scale.shape) * 2**bits)
        zero_point = weight.zero_point * 2 ** (8 - bits)
    dense = decode(in_, bits, group_size, weight.qweight, weight.scale, zero_point, weight.input_scale)
    if draw(st.booleans()):
        weight = replace(weight, input_order=torch.randperm(in_).int())
        dense = torch.empty_like(dense).index_copy(1, weight.input_order.long(), dense)
    return weight, dense


@given(weights(), st.sampled_from([(1,), (2, 3), (1, 1)]), st.sampled_from([1.0, 0.25]))
def test_every_form_of_weight_multiplies_exactly(case, shape, gain):
    weight, dense = case
    x = torch.randn(*shape, weight.in_features)
    torch.testing.assert_close(
        run("multiply", weight, x, gain)[0].double(), x.double() @ dense.T * gain, atol=2e-4, rtol=0
    )


@given(weights(), st.sampled_from([(4,), (2, 3), (1, 1)]))
def test_every_form_of_weight_gives_its_rows(case, shape):
    weight, dense = case
    ids = torch.randint(weight.out_features, shape)
    torch.testing.assert_close(run("look_up", weight, ids)[0].double(), dense[ids], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("in_features", "group_size"), [(128, 64), (100, 64), (4096, 4096), (100, 100)])
def test_an_ordinary_weight_is_one_operator(in_features, group_size):
    weight = random_weight(8, in_features, 4, group_size, input_scale=False)
    weight = replace(weight, zero_point=weight.zero_point & 0xF0)
    assert run("multiply", weight, torch.randn(1, in_features))[1] == ["MatMulNBits"]


@pytest.mark.parametrize(("bits", "wide"), [(1, 2), (2, 2), (3, 4), (4, 4), (5, 8), (8, 8)])
def test_codes_widen_no_further_than_they_must(bits, wide):
    assert to_blocks(random_weight(8, 128, bits, 64)).qweight.numel() == 8 * 128 * wide // 8


def test_a_token_outside_the_table_is_an_error():
    with pytest.raises(Exception, match="out of data bounds"):
        run("look_up", random_weight(8, 64, 4, 64), torch.tensor([8]))
