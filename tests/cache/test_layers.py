"""A growing layer against transformers' own, through any sequence of operations."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import relative_error
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_quant_plugin.cache.layers import grow
from hf_quant_plugin.cache.packing import pack, unpack

STOCK = {"full": DynamicLayer, "sliding": lambda: DynamicSlidingWindowLayer(sliding_window=6)}


def growing(kind="full", bits=None):
    grow(layer := STOCK[kind](), bits)
    return layer


def batch_of(layer):
    return len(layer.keys) if layer.get_seq_length() else 2


def attempt(operation, layer):
    try:
        operation(layer)
    except (RuntimeError, ValueError) as error:  # such as cropping past a window
        return type(error)
    return None


OPERATIONS = {
    "reorder": lambda layer: layer.reorder_cache(torch.arange(batch_of(layer)).flip(0)),
    "crop": lambda layer: layer.get_seq_length() > 2 and layer.crop(-2),
    "repeat": lambda layer: batch_of(layer) < 4 and layer.batch_repeat_interleave(2),
    "select": lambda layer: layer.batch_select_indices(torch.tensor([0])),
    "record": lambda layer: getattr(layer, "activate_past_recording", lambda: None)(),
    "reset": lambda layer: layer.reset(),
}


@given(
    st.sampled_from(list(STOCK)),
    st.sampled_from([None, 8, 4]),
    st.lists(st.sampled_from([1, 1, 1, 3, 40, 90, *OPERATIONS]), max_size=20),
)
@torch.no_grad()
def test_it_behaves_as_the_stock_layer_does(kind, bits, script):
    """The stock layer is given what packing makes of each row, so any second rounding would show."""
    ours, stock = growing(kind, bits), STOCK[kind]()
    for action in script:
        if isinstance(action, str):
            assert attempt(OPERATIONS[action], ours) == attempt(OPERATIONS[action], stock)
        else:
            batch = len(stock.keys) if stock.keys is not None and stock.keys.dim() == 4 else 2
            new = [torch.randn(batch, 2, action, width) for width in (24, 16)]
            rounded = [unpack(pack(each, bits), bits, each.shape[3], each.dtype) for each in new] if bits else new
            torch.testing.assert_close(ours.update(*new), stock.update(*rounded))
        assert (ours.get_seq_length(), ours.is_initialized) == (stock.get_seq_length(), stock.is_initialized)
        torch.testing.assert_close((ours.keys, ours.values), (stock.keys, stock.values))


@pytest.mark.parametrize("kind", STOCK)
@torch.no_grad()
def test_steps_rarely_copy_and_never_change_an_earlier_view(kind):
    layer, views = growing(kind), []
    for _ in range(300):
        keys, _ = layer.update(*torch.randn(2, 1, 2, 1, 8))
        views.append((keys, keys.clone()))
    assert len({view.untyped_storage().data_ptr() for view, _ in views}) <= 10
    assert all(torch.equal(*each) for each in views)


@torch.no_grad()
def test_a_window_frees_a_long_prompt():
    layer = growing("sliding")
    layer.update(*torch.randn(2, 1, 1, 2000, 8))
    layer.update(*torch.randn(2, 1, 1, 1, 8))
    assert layer.keys.untyped_storage().nbytes() < 50 * 8 * 4


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
@pytest.mark.parametrize("bits", [None, 8])
@torch.no_grad()
def test_a_copy_and_its_original_grow_apart(duplicate, bits):
    layer, (start, first, second) = growing(bits=bits), torch.randn(3, 2, 1, 1, 3, 16)
    layer.update(*start)
    copied = duplicate(layer)
    layer.update(*first), copied.update(*second)
    assert relative_error(layer.keys, torch.cat([start[0], first[0]], 2)) < 0.01
    assert relative_error(copied.values, torch.cat([start[1], second[1]], 2)) < 0.01


@torch.no_grad()
def test_a_saved_layer_names_nothing_of_this_package():
    layer = growing("sliding", 4)
    layer.update(*torch.randn(2, 1, 1, 9, 16))
    assert b"hf_quant_plugin" not in pickle.dumps(layer)
    assert type(pickle.loads(pickle.dumps(layer))) is DynamicSlidingWindowLayer


def test_gradients_pass_through_and_inference_mode_can_be_left():
    layer, new = growing(), torch.randn(1, 1, 2, 8, requires_grad=True)
    with torch.inference_mode():
        layer.update(*torch.randn(2, 1, 1, 3, 8))
    with torch.no_grad():
        layer.update(new, new)
    layer.update(new, new)
    layer.update(new, new)[0].sum().backward()
    assert torch.equal(new.grad, torch.full_like(new, 2))


@pytest.mark.parametrize(("bits", "most"), [(8, 0.005), (4, 0.08)])
def test_rotation_keeps_a_few_large_channels_from_drowning_the_rest(bits, most):
    keys = torch.randn(500, 64)
    keys[:, 5] += 60
    assert relative_error(unpack(pack(keys, bits), bits, 64, keys.dtype), keys) < most
    keys[0, 0] = torch.nan
    assert unpack(pack(keys, bits), bits, 64, keys.dtype)[0].isnan().all()
