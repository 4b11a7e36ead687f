"""Weights of every codebook run fused, alone and mixed in one block, and give the unfused results."""

import copy
from itertools import cycle
from unittest import mock

import pytest
import torch
from support.codebook_weights import FORMS, codebook_weight
from support.fusing import EXACT, assert_close, native_calls
from support.models import IDS, quantize, relative_error
from support.trellis_weights import trellis_weight
from transformers import DynamicCache, GraniteMoeForCausalLM

from hf_quant_plugin import fusion
from hf_quant_plugin.fusion.modules import is_packed
from hf_quant_plugin.fusion.probe.candidates import looks_like_experts
from hf_quant_plugin.kernels.cpu import fused as native
from hf_quant_plugin.nn.experts import stack_weights
from hf_quant_plugin.nn.state import QuantState
from hf_quant_plugin.tensor.codebooks import CODEBOOKS

# The layers take these in turn. A block's are q, k, v, o, gate, up and down.
LAYOUTS = {
    **{name: [name] for name in FORMS},
    "trellis": ["trellis"],
    "Q4_K_M": ["q4_k", "q4_k", "q6_k", "q4_k", "q4_k", "q4_k", "q6_k"],
    "mixed": ["fp8", "nf4_nested", "uniform", "q2_k", "nvfp4", "affine", "mxfp8", "iq4_xs", "q3_k", "trellis"],
}


@pytest.fixture(scope="module")
def llama(tiny):
    return quantize(tiny(initializer_range=0.1), **EXACT, embedding_bits=8, fuse=False)


@pytest.fixture(scope="module")
def mixture(tiny):
    if not hasattr(GraniteMoeForCausalLM, "set_experts_implementation"):
        pytest.skip("transformers 4 has no interface for experts")
    model = quantize(tiny("granitemoe", intermediate_size=64, initializer_range=0.1), **EXACT, fuse=False)
    if not hasattr(next(filter(looks_like_experts, model.modules())), "_is_expert_parallel"):
        pytest.skip("this release clamps the experts' indices, which fusion does not support")
    return model


def _give_random_weight(layer, codebook):
    shape = (layer.quant.out_features, layer.quant.in_features)
    if codebook != "trellis":
        weight = codebook_weight(codebook, *shape, supers=6)
    elif layout := getattr(layer, "layout", None):
        weight = stack_weights([trellis_weight(layout.rows, layout.in_features) for _ in range(layout.experts)])
    else:
        weight = trellis_weight(*shape)
    layer.quant = QuantState.of(weight, layer.quant.dtype)
    layer.quant.loading = False
    layer.hold(weight.tensors())
    layer.store(weight)


def make_pair(model, layout, int8=False):
    """Returns a fused and an unfused copy of the model, whose layers have the layout's codebooks."""
    plain = copy.deepcopy(model)
    for layer, codebook in zip(filter(is_packed, plain.modules()), cycle(LAYOUTS[layout])):
        if codebook != "uniform":
            _give_random_weight(layer, codebook)
        layer.quant.int8_activations = int8
    fused = copy.deepcopy(plain)
    fusion.fuse(fused)
    return fused, plain


@torch.no_grad()
def decode(model):
    """Returns the logits of a prompt and of two more steps."""
    cache = DynamicCache()
    return torch.cat([model(ids, past_key_values=cache).logits for ids in IDS.split([5, 1, 1], 1)], 1)


def test_every_codebook_is_tried():
    assert set(CODEBOOKS) == {name for layout in LAYOUTS.values() for name in layout}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("int8", [False, True], ids=["exact", "int8"])
def test_blocks_under_a_packed_head_are_fused_and_agree(llama, layout, int8):
    fused, plain = make_pair(llama, layout, int8)
    assert set(fusion.notes(fused).values()) == {"block"}
    assert fused.lm_head.resident().is_tiled
    with native_calls() as calls:
        found = decode(fused)
    assert (calls["heads"], calls["mlp"], calls["residual"]) == (2 * 3, 2 * 3, 2 * 2 * 3)
    # A difference in the last bit can round an activation the other way.
    assert relative_error(found, decode(plain)) < (5e-3 if int8 else 1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("int8", [False, True], ids=["exact", "int8"])
def test_experts_are_fused_and_agree(mixture, layout, int8, caplog):
    fused, plain = make_pair(mixture, layout, int8)
    assert set(fusion.notes(fused).values()) == {"block"}
    with native_calls() as calls:
        found = decode(fused)
    assert calls["mixture"] == 2 * 3
    assert "unfused" not in caplog.text
    assert relative_error(found, decode(plain)) < (5e-3 if int8 else 1e-5)


def test_stacks_that_differ_in_rounding_their_activations_each_keep_their_own(mixture):
    pair = make_pair(mixture, "Q4_K_M", int8=True)
    for model in pair:
        for holder in filter(looks_like_experts, model.modules()):
            holder.packed_down_proj.quant.int8_activations = False
    x, index, routing_weights = torch.randn(1, 96), torch.tensor([[3, 1]]), torch.rand(1, 2)
    with torch.no_grad():
        results = [next(filter(looks_like_experts, model.modules()))(x, index, routing_weights) for model in pair]
    assert relative_error(*results) < 1e-5


def test_a_dense_16_bit_head_is_fused_over_mixed_blocks(tiny):
    fused, plain = make_pair(quantize(tiny(), dtype=torch.bfloat16, **EXACT, fuse=False), "Q4_K_M")
    with native_calls() as calls, mock.patch.object(native, "dense", wraps=native.dense) as dense:
        found = decode(fused)
    assert (calls["residual"], dense.call_count) == (2 * 2 * 3, 3)
    assert relative_error(found, decode(plain)) < 0.03


def test_a_layer_that_gets_another_codebook_after_a_call_stays_fused(llama):
    pair = make_pair(llama, "q4_k")
    for model in pair:
        decode(model)
        torch.manual_seed(0)
        _give_random_weight(layer := model.model.layers[0].self_attn.v_proj, "nvfp4")
        layer.quant.int8_activations = False
    with native_calls() as calls:
        assert_close(*map(decode, pair))
    assert calls["residual"] == 2 * 2 * 3
