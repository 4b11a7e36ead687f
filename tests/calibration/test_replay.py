from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from support.models import IDS, load
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from hf_quant_plugin.calibration.placement import on_device
from hf_quant_plugin.calibration.replay import Output, Replay, Step
from hf_quant_plugin.calibration.store import Store
from hf_quant_plugin.structure.blocks import candidate_blocks, input_groups
from hf_quant_plugin.structure.nested import leaves

CPU, META = torch.device("cpu"), torch.device("meta")


class Block(nn.Module):
    def __init__(self, rotary):
        super().__init__()
        self.first, self.second, self.last = (nn.Linear(8, 8) for _ in range(3))
        self.rotary, self.plain_tensor, self.drift = rotary, torch.rand(8), 0.0

    def forward(self, tables, hidden, *, extras, carried=None):
        (cosine, sine), shared = tables["pair"], extras.shared
        x = hidden * cosine + sine + self.rotary.table + self.plain_tensor + extras.masks[0] + shared.get("keys", 0)
        shared["keys"] = self.first(x) * self.second(x)
        self.drift *= 2
        return self.last(shared["keys"]) + (0 if carried is None else carried) + self.drift, None, x.tanh()


class Awkward(nn.Module):
    """Nested arguments that differ between layers, tuple outputs, work between blocks, and a block used twice."""

    dtype = torch.float32

    def __init__(self):
        super().__init__()
        self.embed, self.rotary = nn.Embedding(123, 8), nn.Module()
        self.rotary.register_buffer("table", torch.rand(8))
        self.stack = nn.ModuleList(Block(self.rotary) for _ in range(3))

    def forward(self, input_ids):
        hidden, carried, shared = self.embed(input_ids), None, {}
        for depth in (0, 1, 2, 1):
            tables = {"pair": (self.rotary.table.cos() * (depth + 1), self.rotary.table.sin())}
            extras = SimpleNamespace(masks=[(input_ids[..., None] > 9 * depth).float()], shared=shared)
            hidden = hidden / 2 if depth == 2 else hidden
            hidden, _, carried = self.stack[depth](tables, hidden, extras=extras, carried=carried)
        return hidden


@pytest.fixture
def record():
    with closing(Store(None, 1 << 30)) as store, torch.no_grad():

        def recorded(model, **extra):
            blocks = candidate_blocks(model, [module for module in model.modules() if isinstance(module, nn.Linear)])
            return Replay(model, blocks, [{"input_ids": ids, **extra} for ids in (IDS[:1], IDS[:, :5])], store, CPU)

        yield recorded


def play(replay):
    stream = replay.start()
    for step in replay.steps:
        with on_device(replay.blocks[step.block], CPU, replay.dtype):
            stream = replay.advance(step, stream, check=True)
    return stream[1][Output(replay.steps[-1], 0)].load(CPU)


def test_replay_reproduces_an_awkward_model(record):
    replay = record(model := Awkward())
    assert replay.steps == [Step("stack.0", 0), Step("stack.1", 0), Step("stack.2", 0), Step("stack.1", 1)]
    torch.testing.assert_close(play(replay), model(IDS[:, :5]))


def test_blocks_do_not_run_to_record_a_plain_model(record, tiny):
    model, calls = load(tiny()), []
    model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1))
    replay = record(model, use_cache=False)
    assert len(calls) == 1
    torch.testing.assert_close(model.model.norm(play(replay)), model.model(IDS[:, :5]).last_hidden_state)


def test_a_block_with_state_of_its_own_is_refused(record):
    model = Awkward()
    model.stack[2].drift = 1.0
    with pytest.raises(ValueError, match=r"stack\.2 again"):
        play(record(model))


class NothingLeftBehind(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {tensor.device for tensor in leaves((args, kwargs)) if tensor.dim()}
        assert len(devices) < 2, f"{func} mixes {devices}"
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", ["awkward", "llama", "gemma3_text"])
def test_a_block_and_all_its_arguments_reach_another_device(record, tiny, kind):
    """The meta device stands in for a GPU."""
    model = Awkward() if kind == "awkward" else load(tiny(kind), attn_implementation="eager")
    replay = record(model) if kind == "awkward" else record(model, use_cache=False)
    before = [*model.parameters(), *model.buffers()]
    first, second = replay.steps[:2]
    stream = replay.advance(first, replay.start())
    replay.device = META
    with pytest.raises(AssertionError, match="mixes"), NothingLeftBehind():
        replay.run(second, stream, 1)
    with on_device(replay.blocks[second.block], META, torch.float32), NothingLeftBehind():
        assert all(tensor.is_meta for tensor in leaves(replay.run(second, stream, 1)))
        assert not any(parameter.is_meta for parameter in replay.blocks[first.block].parameters())
    assert all(a is b and a.is_cpu for a, b in zip(before, [*model.parameters(), *model.buffers()], strict=True))


def test_layers_that_share_an_input_are_grouped_in_order():
    model, unused = Awkward(), nn.Linear(8, 8)
    block = model.stack[1]
    groups = input_groups(lambda: model(IDS), [unused, block.last, block.second, block.first])
    assert groups == [[block.first, block.second], [block.last], [unused]]
