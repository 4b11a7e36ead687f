"""Mixtures of experts: routing stays the model's own, and what is around it is fused."""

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
from hf_quant_plugin.fusion.runtime import experts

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
    can_fuse = hasattr(_holder(fused), "_is_expert_parallel")  # before that flag, transformers always clamps the index
    refusal = "experts not fused: its code calls clamp, an operation that fusion does not support there"
    assert _parts(fused) == {"block", "experts" if can_fuse else refusal}
    for ids in (PADDED, PADDED[:1]):
        with native_calls() as calls, mock.patch.object(experts, "mixture", wraps=experts.mixture) as mixture:
            assert_close(generate(fused, ids), generate(plain, ids))
        assert calls["residual"] == 2 * 6
        assert (mixture.call_count >= 2 * 5) == can_fuse


def test_experts_are_fused_whichever_stack_was_packed_first(tmp_path):
    small_model("olmoe").save_pretrained(tmp_path)
    fused, plain = (quantize(tmp_path, **EXACT, fuse=fuse) for fuse in (True, False))
    assert ("experts" in _parts(fused)) == hasattr(_holder(fused), "_is_expert_parallel")
    assert_close(generate(fused), generate(plain))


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
