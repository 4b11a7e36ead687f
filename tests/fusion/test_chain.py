"""All the blocks run in one native call, and each still steps aside for a hook or a change."""

import copy

import pytest
import torch
from support.fusing import EXACT, PADDED, assert_close, generate, native_calls
from support.models import logits, quantize, relative_error
from torch import nn

from hf_quant_plugin import fusion


@pytest.fixture
def pair(tiny):
    """Fused and unfused, with four blocks that have been linked."""
    models = [quantize(tiny(num_hidden_layers=4, initializer_range=0.1), **EXACT, fuse=fuse) for fuse in (True, False)]
    generate(models[0])
    generate(models[0])
    return models


def count_calls(model):
    generate(model)
    with native_calls() as calls:
        generate(model)
    return calls["calls"] / 6


def test_each_step_is_one_native_call(pair):
    assert count_calls(pair[0]) == 1
    assert_close(*map(generate, pair))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_call_gives_the_same_bits_as_one_for_each_block(tiny, dtype, monkeypatch):
    model = quantize(tiny(num_hidden_layers=4, initializer_range=0.1), dtype=dtype, method="rtn")
    assert count_calls(model) == 1
    chained = generate(model)[1]
    monkeypatch.setattr(fusion.runtime.chain, "MOST_ROWS", 0)
    assert count_calls(model) == 4
    assert torch.equal(generate(model)[1], chained)


def _double_next_block(model):
    def hook(*_):
        model.model.layers[2].input_layernorm.weight.mul_(1.1)

    return model.model.layers[1].register_forward_hook(hook)


HOOKS = {
    "on its output": lambda model: model.model.layers[1].register_forward_hook(lambda *call: call[2] * 2),
    "on its input": lambda model: model.model.layers[1].register_forward_pre_hook(lambda _, args: args[0] * 2),
    "that changes the next block": _double_next_block,
    "inside it": lambda model: model.model.layers[1].mlp.register_forward_hook(lambda *call: call[2] * 2),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_takes_out_only_its_own_block(pair, hook):
    before, handles = generate(pair[1])[1], [HOOKS[hook](model) for model in pair]
    found, expected = (generate(model)[1] for model in pair)
    assert relative_error(expected, before) > 0.01
    assert_close(found, expected, 1e-4)
    assert count_calls(pair[0]) == (4 if hook == "inside it" else 3)
    handles[0].remove()
    assert count_calls(pair[0]) == 1


CHANGES = {
    "a weight": lambda model: model.model.layers[2].mlp.down_proj.weight.mul_(3),
    "an attribute": lambda model: setattr(model.model.layers[3].self_attn, "scaling", 2.0),
    "a block in training mode": lambda model: setattr(model.model.layers[2].train(), "mlp", nn.Identity()),
    "a replaced block": lambda model: model.model.layers[2].load_state_dict(model.model.layers[0].state_dict()),
    "another order": lambda model: setattr(
        model.model, "layers", nn.ModuleList(model.model.layers[i] for i in (0, 2, 1, 3))
    ),
    "fewer blocks": lambda model: setattr(model.config, "num_hidden_layers", 2),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_to_a_later_block_is_honoured(pair, change):
    before = generate(pair[1])[1]
    for model in pair:
        CHANGES[change](model)
    assert relative_error(generate(pair[1])[1], before) > 0.01
    assert_close(*map(generate, pair))


class Loop(nn.Module):
    """Calls a model's blocks, and `between` after the second."""

    def __init__(self, model):
        super().__init__()
        self.layers, self.rotary, self.between = model.model.layers, model.model.rotary_emb, lambda *_: None
        self.register_forward_pre_hook(fusion.runtime.chain.begin_pass)
        self.register_forward_hook(fusion.runtime.chain.end_pass, always_call=True)

    def forward(self, x):
        tables, mask = self.rotary(x, torch.arange(3)[None]), torch.zeros(1, 1, 3, 3)
        for number, block in enumerate(self.layers):
            x = block(x, attention_mask=mask, position_embeddings=tables)
            if number == 1:
                self.between(x, mask, tables)
        return x


IN_PLACE = {
    "the hidden states": lambda x, mask, tables: x[:, 0].mul_(3),
    "the mask": lambda x, mask, tables: mask[..., 0].fill_(-9),
    "the tables": lambda x, mask, tables: tables[0].neg_(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", IN_PLACE)
def test_a_loop_that_changes_a_tensor_in_place_is_noticed(pair, name, mode):
    (fused, plain), x = map(Loop, pair), torch.randn(1, 3, 96)
    with mode():
        before = fused(x)
        with native_calls() as calls:
            fused(x)
        assert calls["calls"] == 1
        fused.between = plain.between = IN_PLACE[name]
        assert relative_error(plain(x), before) > 0.01
        for _ in range(4):
            with native_calls() as calls:
                assert_close(fused(x), plain(x))
    assert calls["residual"] == 2 * 4  # it has stopped running blocks in vain


@torch.no_grad()
def test_blocks_that_the_caller_runs_do_not_run_ahead(pair):
    loop, x = Loop(pair[0]), torch.randn(1, 3, 96)
    loop(x)
    with native_calls() as calls:
        loop.forward(x)  # which skips the hooks
    assert calls["calls"] == 4


@torch.no_grad()
def test_blocks_that_were_never_called_leave_their_cache_alone(pair):
    model = pair[0]
    cache = next(value for value in model(PADDED[:1]).values() if hasattr(value, "layers"))
    step = {"cache" if hasattr(model(PADDED[:1]), "cache") else "past_key_values": cache}
    for _ in range(2):
        model(PADDED[:1, :1], **step)
    blocks = model.model.layers
    model.model.layers = blocks[:2]
    with native_calls() as calls:
        model(PADDED[:1, :1], **step)
    assert calls["heads"] == 4
    assert [layer.get_seq_length() for layer in cache.layers] == [10, 10, 9, 9]


def test_a_copy_makes_its_own_chain_and_unfusing_removes_the_hooks(pair):
    model, copied = pair[0], copy.deepcopy(pair[0])
    with torch.no_grad():
        model.model.layers[3].mlp.down_proj.weight.mul_(5)
    assert count_calls(copied) == 1
    assert_close(logits(copied), logits(pair[1]))
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.dequantize().modules())
