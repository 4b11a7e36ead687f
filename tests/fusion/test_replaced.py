"""A function that the probe ran is replaced, before or after the load: the original code runs, with the replacement."""

import cProfile
import pstats
import sys
from unittest import mock

import pytest
import torch
from support.fusing import EXACT, assert_close, native_calls
from support.models import logits, quantize, relative_error, save_tiny
from torch import nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma3 import modeling_gemma3 as code

from hf_quant_plugin import fusion
from hf_quant_plugin.fusion.probe import plans
from hf_quant_plugin.nn.convert import QuantLinear


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny("gemma3_text", tmp_path_factory.mktemp("gemma"), initializer_range=0.1)


@pytest.fixture(scope="module")
def pair(folder):
    """Shared by the tests, so each one also shows that fusion returns once the last one's patch is undone."""
    return [quantize(folder, **EXACT, fuse=fuse) for fuse in (True, False)]


def _distort(stock):
    """Changes the first result of a function, in a way that no norm undoes."""

    def replacement(*args, **kwargs):
        result = stock(*args, **kwargs)
        return (result[0].sin(), *result[1:]) if isinstance(result, tuple) else result.sin()

    return replacement


def _attribute(owner, name):
    return lambda patch, block: patch.setattr(owner, name, _distort(getattr(owner, name)))


def _register(patch, block):
    patch.setitem(AttentionInterface._global_mapping, "sdpa", stock := ALL_ATTENTION_FUNCTIONS["sdpa"])  # to undo it
    AttentionInterface.register("sdpa", _distort(stock))


def _swap_code(patch, block):
    patch.setattr(code.rotate_half, "__code__", (lambda x: x.flip(-1)).__code__)


PATCHES = {
    "a class's forward": _attribute(code.Gemma3MLP, "forward"),
    "a helper method": _attribute(code.Gemma3RMSNorm, "_norm"),
    "a class's __call__": _attribute(code.Gemma3RMSNorm, "__call__"),
    "rotate_half": _attribute(code, "rotate_half"),
    "apply_rotary_pos_emb": _attribute(code, "apply_rotary_pos_emb"),
    "the code of a function": _swap_code,
    "a function of torch": _attribute(torch, "rsqrt"),
    "torch's attention": _attribute(nn.functional, "scaled_dot_product_attention"),
    "a method of tensors": _attribute(torch.Tensor, "type_as"),
    "the activation's class": lambda patch, block: _attribute(type(block.mlp.act_fn), "forward")(patch, block),
    "a registered attention": _register,
    "a local attention": lambda patch, block: patch.setitem(
        ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", _distort(ALL_ATTENTION_FUNCTIONS["sdpa"])
    ),
    "a packed layer's forward": _attribute(QuantLinear, "forward"),
}


def _fused_halves(model):
    with native_calls() as calls:
        logits(model)
    return calls["residual"]


@pytest.mark.parametrize("name", PATCHES)
def test_a_function_replaced_after_loading_is_run(pair, name):
    fused, plain = pair
    before = logits(plain)
    assert _fused_halves(fused) == 4
    with pytest.MonkeyPatch.context() as patch:
        PATCHES[name](patch, plain.model.layers[0])
        assert relative_error(logits(plain), before) > 0.01
        assert_close(logits(fused), logits(plain), 1e-4)
        assert "block" not in fusion.notes(fused).values()
    assert _fused_halves(fused) == 4


@pytest.mark.parametrize("name", ["a helper method", "rotate_half", "a registered attention"])
def test_a_model_loaded_after_a_replacement_runs_it(folder, pair, monkeypatch, name):
    """The fixture's model has left a plan for this very architecture in the cache."""
    PATCHES[name](monkeypatch, None)
    model = quantize(folder, **EXACT)
    assert_close(logits(model), logits(pair[1]), 1e-4)
    assert "was replaced by" in fusion.notes(model)[model.model.layers[0].self_attn.q_proj]


@pytest.mark.parametrize("name", ["forward", "__getattr__"])
def test_a_patch_on_the_type_of_a_fused_module_is_run(folder, pair, name):
    """`type(block.mlp)` is the fused subclass, and not the class that the probe runs."""

    def run_patched(model, reload):
        kind = type(model.model.layers[0].mlp)
        with pytest.MonkeyPatch.context() as patch:
            if name == "forward":
                patch.setattr(kind, "forward", _distort(kind.forward))
            else:
                patch.setattr(kind, "__getattr__", _getattr_with_another_activation, raising=False)
            return logits(quantize(folder, **EXACT) if reload else model)

    expected = run_patched(pair[1], reload=False)
    assert relative_error(expected, logits(pair[1])) > 0.01
    for reload in (False, True):
        assert_close(run_patched(pair[0], reload), expected, 1e-4)
    assert _fused_halves(pair[0]) == 4


def _getattr_with_another_activation(self, name):
    return torch.tanh if name == "act_fn" else nn.Module.__getattr__(self, name)


def test_a_subclass_and_a_new_instance_of_a_fused_modules_type_run_their_own_code(folder):
    results = []
    for fuse in (True, False):
        model = quantize(folder, **EXACT, fuse=fuse)
        first, second = model.model.layers

        class Distorted(type(first.mlp)):
            def forward(self, x):
                return super().forward(x).sin()

        first.mlp.__class__ = Distorted
        torch.manual_seed(0)
        second.mlp = type(second.mlp)(model.config).eval()
        results.append(logits(model))
    assert_close(*results, 1e-4)


def test_a_spy_that_changes_nothing_sees_each_real_call_and_no_other(pair, caplog):
    fused, _ = pair
    with mock.patch.object(code, "apply_rotary_pos_emb", wraps=code.apply_rotary_pos_emb) as spy:
        logits(fused)
    assert [call.args[0].shape for call in spy.call_args_list] == [(2, 4, 7, 24)] * 2
    assert "apply_rotary_pos_emb was replaced by unittest.mock" in caplog.text


def test_a_replaced_function_is_probed_once_and_not_for_each_token(pair, monkeypatch):
    PATCHES["rotate_half"](monkeypatch, None)
    logits(pair[0])
    with mock.patch.object(plans, "_probe", wraps=plans._probe) as probe:
        logits(pair[0])
    assert not probe.called


def test_a_replaced_function_of_the_dense_head_is_run(folder):
    head = quantize(folder, dtype=torch.bfloat16, **EXACT).lm_head
    x = torch.randn(1, 96, dtype=torch.bfloat16)
    for patch_in in (_attribute(nn.Linear, "forward"), _attribute(nn.functional, "linear")):
        with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
            expected = nn.functional.linear(x, head.weight).sin()
            patch_in(patch, None)
            assert torch.equal(head(x), expected)


def test_probing_leaves_the_callers_profiler_running(folder):
    model = quantize(folder, **EXACT)
    plans._outcomes.clear()
    with cProfile.Profile() as profile:
        active = sys.getprofile()
        logits(model)
        assert sys.getprofile() is active
    assert any(name in ("_run_chain", "_run_whole") for _, _, name in pstats.Stats(profile).stats)
