"""Mixtures of experts: a router of a known formula runs natively, and any other stays the model's own code."""

from unittest import mock

import pytest
import torch
from support.fusing import EXACT, PADDED, assert_close, generate, native_calls
from support.models import logits, quantize, relative_error, save_tiny
from support.shrinking import small_model
from torch import nn
from transformers import GraniteMoeForCausalLM

from hf_quant_plugin import fusion
from hf_quant_plugin.fusion.probe.candidates import looks_like_experts
from hf_quant_plugin.kernels.cpu import fused as native

pytestmark = pytest.mark.skipif(
    not hasattr(GraniteMoeForCausalLM, "set_experts_implementation"),
    reason="transformers 4 has no interface for experts",
)


@pytest.fixture
def pair(tmp_path):
    def load(kind="granitemoe", method="rtn", **changes):
        folder = save_tiny(kind, tmp_path, **{"intermediate_size": 72, "initializer_range": 0.1, **changes})
        return [quantize(folder, **EXACT | {"method": method}, fuse=fuse) for fuse in (True, False)]

    return load


def _holder(model):
    return next(module for module in model.model.layers[1].modules() if looks_like_experts(module))


def _parts(model):
    return {note.split(";")[0] for note in fusion.notes(model).values()}


@pytest.mark.parametrize(
    ("method", "changes"),
    [("rtn", {"residual_multiplier": 0.3}), ("sinq", {"hidden_act": "gelu", "num_experts_per_tok": 5})],
)
def test_a_block_and_its_experts_are_fused_and_agree(pair, method, changes):
    fused, plain = pair(method=method, **changes)
    refusal = "experts not fused: its code calls clamp, an operation that fusion does not support there"
    assert _parts(fused) == ({"block"} if _can_fuse(fused) else {"block", refusal})
    for ids in (PADDED, PADDED[:1]):
        with native_calls() as calls:
            assert_close(generate(fused, ids), generate(plain, ids))
        assert (calls["heads"], calls["mixture"]) == (2 * 6, 2 * 6 * _can_fuse(fused))


def _can_fuse(model):
    return hasattr(_holder(model), "_is_expert_parallel")  # before that flag, transformers always clamps the index


_GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
ROUTERS = {
    "softmax, normalised": ("mixtral", {}),
    "softmax": ("olmoe", {"norm_topk_prob": False}),
    "a gated shared expert": ("qwen2_moe", {}),
    "sigmoid, a bias and a shared expert": ("glm4_moe", {"routed_scaling_factor": 1.7, "head_dim": 32}),
    "groups, outside a fused block": ("deepseek_v3", _GROUPS),
}


@pytest.mark.parametrize("name", ROUTERS)
def test_a_common_router_runs_natively_and_agrees(tmp_path, name):
    kind, changes = ROUTERS[name]
    dense = small_model(kind, initializer_range=0.1, **changes)
    for key, tensor in dense.state_dict().items():
        if key.endswith("correction_bias"):
            tensor.normal_(std=0.2)
    dense.save_pretrained(tmp_path)
    fused, plain = (quantize(tmp_path, **EXACT, fuse=fuse) for fuse in (True, False))
    with native_calls() as calls:
        assert_close(generate(fused), generate(plain), 1e-4)
    assert calls["mixture"] == 6 * sum(map(looks_like_experts, fused.modules())) * _can_fuse(fused)


def test_another_router_is_called_and_its_experts_stay_fused(pair):
    fused, plain = pair()

    class Capped(type(_mixture(plain).router)):
        def forward(self, hidden_states):
            return super().forward(hidden_states.clamp(max=1))

    for block in (*fused.model.layers, *plain.model.layers):
        block.block_sparse_moe.router.__class__ = Capped
    with native_calls() as calls, mock.patch.object(native, "mixture", wraps=native.mixture) as mixture:
        assert_close(generate(fused), generate(plain), 1e-4)
    assert (calls["residual"], calls["mixture"], mixture.call_count) == (2 * 6, 0, 2 * 6 * _can_fuse(fused))


@pytest.mark.parametrize(("kind", "changes"), [("gpt_oss", {}), ("granitemoe", {"intermediate_size": 70})])
def test_experts_with_a_clamp_or_an_odd_size_keep_their_own_code(pair, kind, changes):
    fused, plain = pair(kind, **changes)
    assert "experts not fused" in fusion.notes(fused)[_holder(fused).packed_down_proj]
    assert_close(generate(fused), generate(plain))


def _mixture(model):
    return next(child for child in model.model.layers[1].children() if _holder(model) in child.children())


CHANGES = {
    "another activation": lambda model: setattr(_holder(model), "act_fn", nn.Tanh()),
    "a hook on a stack": lambda model: _holder(model).packed_down_proj.register_forward_hook(lambda *c: c[2] * 3),
    "a hook on the experts": lambda model: _holder(model).register_forward_hook(lambda *call: call[2] * 3),
    "more experts for each token": lambda model: setattr(_mixture(model).router, "top_k", 4),
    "a router write": lambda model: next(p for p in _mixture(model).parameters() if p.shape == (5, 96)).neg_(),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_after_loading_is_honoured(pair, change):
    results = []
    for model in pair():
        before = generate(model)[1]
        CHANGES[change](model)
        results.append(generate(model)[1])
        assert relative_error(results[-1], before) > 0.01
    assert_close(*results)


def test_a_block_that_asks_what_kind_of_module_it_has_gets_the_true_answer(pair, monkeypatch):
    fused, plain = pair()
    block, kind = type(plain.model.layers[1]), type(_mixture(plain))
    stock = block.forward

    def forward(self, hidden_states, attention_mask=None, **kwargs):
        output = stock(self, hidden_states, attention_mask=attention_mask, **kwargs)
        return output * 2 + 1 if any(isinstance(child, kind) for child in self.children()) else output

    before = logits(plain)
    monkeypatch.setattr(block, "forward", forward)
    assert relative_error(logits(plain), before) > 0.01
    assert_close(logits(fused), logits(plain))
