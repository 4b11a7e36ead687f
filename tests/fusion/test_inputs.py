"""Unusual inputs: a fused block gives what the unfused one does, raises only if that raises, and hides no NaN."""

import copy
import random
from collections import Counter
from contextlib import contextmanager
from functools import cache

import pytest
import torch
import transformers
from support.fusing import EXACT, assert_close, native_calls
from support.models import IDS, load, logits, quantize, relative_error
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache, StaticCache

from hf_quant_plugin import QuantConfig, fusion

BATCH, HEADS, KEY_HEADS, HEAD_DIM, WIDTH, PAST, ROOM = 2, 4, 2, 24, 96, 5, 16
NON_FINITE = (torch.nan, torch.inf, -torch.inf)


class Block:
    """The first block of a model, and the arguments that the model gives it."""

    def __init__(self, model):
        self.model, self.module, self.dtype = model, model.model.layers[0], model.dtype
        calls = []
        with self.module.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True):
            logits(model)
        self.kwargs = calls[0]
        self.cache_name = "cache" if "cache" in self.kwargs else "past_key_values"

    @torch.no_grad()
    def __call__(self, hidden, mask=None, tables=None, cache=None):
        past = 0 if cache is None else int(cache.get_seq_length())
        positions = torch.arange(past, past + hidden.shape[1])
        tables = tables or self.model.model.rotary_emb(hidden, positions[None])
        kwargs = {"attention_mask": mask, "position_embeddings": tables, "position_ids": positions[None]}
        if "cache_position" in self.kwargs:
            kwargs["cache_position"] = positions
        return self.module(hidden, **{**self.kwargs, **kwargs, self.cache_name: cache})

    def make_cache(self, kind, key, value):
        if kind == "none":
            return None
        cache = StaticCache(self.model.config, max_cache_len=ROOM) if kind == "static" else DynamicCache()
        cache.update(key.clone(), value.clone(), 0, {"cache_position": torch.arange(PAST)})
        return cache


@pytest.fixture(scope="module")
def blocks(tiny):
    @cache
    def make(attention="sdpa", dtype=torch.float32, int8=False):
        configs = (QuantConfig(method="rtn", int8_activations=int8, fuse=fuse) for fuse in (True, False))
        options = {"dtype": dtype, "attn_implementation": attention}
        return [Block(load(tiny(initializer_range=0.1), **options, quantization_config=each)) for each in configs]

    return make


def strided(tensor):
    """The same values, with a gap after each."""
    return torch.stack([tensor, tensor], -1)[..., 0]


@contextmanager
def changed_parameter(pair, name, change):
    """Swaps the data of a parameter in both blocks, which keeps the parameter itself."""
    parameters = [block.module.get_parameter(name) for block in pair]
    originals = [each.data for each in parameters]
    for each in parameters:
        each.data = change(each.data)
    try:
        yield
    finally:
        for each, original in zip(parameters, originals, strict=True):
            each.data = original


def compare(pair, make_arguments):
    """Checks the fused block against the unfused one, and says how the call went."""
    fused, plain = pair
    theirs, ours = make_arguments(plain), make_arguments(fused)
    try:
        expected = plain(**theirs)
    except (RuntimeError, ValueError, IndexError):
        return "invalid"
    with native_calls() as calls:
        found = fused(**ours)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    is_finite = expected.isfinite().all(-1)
    assert not found[~is_finite].isfinite().all(-1).any(), "a NaN or an infinity was hidden"
    both = is_finite & found.isfinite().all(-1)
    if _are_finite(plain, **ours):  # otherwise SDPA may itself turn a NaN into zeros, which fused code need not copy
        assert torch.equal(both, is_finite)
    if both.any():
        is_exact = plain.dtype == torch.float32 and not plain.module.mlp.up_proj.quant.int8_activations
        assert relative_error(found[both], expected[both]) < (1e-4 if is_exact else 0.05)
    if theirs.get("cache") is not None:  # a call that was declined too late would have grown the cache twice
        assert ours["cache"].layers[0].keys.shape == theirs["cache"].layers[0].keys.shape
        assert ours["cache"].get_seq_length() == theirs["cache"].get_seq_length()
    return ("fused" if calls["residual"] == 2 else "unfused") + ("" if is_finite.all() else " with NaN")


def _are_finite(block, hidden, mask=None, tables=(), cache=None):
    """A mask may hold minus infinity."""
    cached = () if cache is None else (cache.layers[0].keys, cache.layers[0].values)
    is_mask_valid = mask is None or (mask.to_dense() < torch.inf).all()
    return is_mask_valid and all(
        each.isfinite().all() for each in (hidden, *tables, *cached, *block.module.parameters())
    )


def _spoil(rng, tensor):
    tensor[tuple(rng.randrange(size) for size in tensor.shape)] = rng.choice(NON_FINITE)


def _draw_mask(rng, dtype, tokens, keys):
    shape = [rng.choice([1, BATCH]), rng.choice([1, 1, HEADS]), tokens, keys]
    if rng.random() < 0.2:
        shape[rng.choice([2, 3])] = 1
    seen = torch.rand(shape) > 0.3
    seen[..., : rng.randrange(3)] = False  # as left padding does
    seen[..., shape[3] // 2] = True
    mask_dtype = rng.choice([dtype, dtype, dtype, torch.bool, torch.float64])
    if mask_dtype == torch.bool:
        return seen
    lowest = rng.choice([-torch.inf, torch.finfo(dtype).min])
    return torch.randn(shape).to(mask_dtype).masked_fill(~seen, lowest)


def _draw_case(rng, dtype):
    """Returns a function that makes the same arguments, with a cache of its own, for either block."""
    tokens, cache_kind = rng.choice([1, 1, 3, 6]), rng.choice(["none", "dynamic", "dynamic", "static"])
    keys = {"none": tokens, "dynamic": PAST + tokens, "static": ROOM}[cache_kind]
    hidden = torch.randn(BATCH, tokens, WIDTH).to(dtype)
    key, value = torch.randn(2, BATCH, KEY_HEADS, PAST, HEAD_DIM).to(dtype)
    tables = torch.randn(2, rng.choice([1, BATCH]), rng.choice([tokens] * 9 + [1]), HEAD_DIM).to(dtype)
    mask = _draw_mask(rng, dtype, tokens, keys) if rng.random() < 0.8 else None

    fault = rng.choice([None] * 6 + ["hidden", "key", "value", "tables", "mask", "mask row"])
    if fault == "mask row" and mask is not None:
        mask[0, 0, -1] = -torch.inf if mask.is_floating_point() else False
    elif fault == "mask" and mask is not None and mask.is_floating_point():
        _spoil(rng, mask)
    elif fault in ("hidden", "key", "value", "tables"):
        _spoil(rng, {"hidden": hidden, "key": key, "value": value, "tables": tables}[fault])
    hidden, tables, mask = (
        strided(each) if each is not None and rng.random() < 0.3 else each for each in (hidden, tables, mask)
    )
    return lambda block: {
        "hidden": hidden,
        "mask": mask,
        "tables": tuple(tables),
        "cache": block.make_cache(cache_kind, key, value),
    }


def _with_nan(tensor):
    return torch.cat([tensor[:-1], tensor[-1:] * torch.nan])


@pytest.mark.parametrize(
    ("attention", "dtype"), [("sdpa", torch.float32), ("eager", torch.float32), ("sdpa", torch.bfloat16)], ids=str
)
def test_fused_equals_unfused_over_masks_strides_dtypes_and_caches(blocks, attention, dtype):
    pair, rng, outcomes = blocks(attention, dtype), random.Random(0), Counter()
    vectors = [name for name, each in pair[0].module.named_parameters() if each.dim() == 1 and each.numel()]
    for case in range(150):
        change = rng.choice([torch.clone] * 12 + [strided, _with_nan, torch.Tensor.double])
        with changed_parameter(pair, rng.choice(vectors), change):
            try:
                outcomes[compare(pair, _draw_case(rng, dtype))] += 1
            except Exception as error:
                raise AssertionError(f"Case {case} failed.") from error
    assert outcomes["fused"] + outcomes["fused with NaN"] >= 60, outcomes
    assert outcomes["fused with NaN"] >= 10 and outcomes["unfused"] >= 10, outcomes


@pytest.mark.parametrize("tokens", [1, 6])
def test_a_mask_row_that_hides_every_key_gives_nan_only_under_eager_attention(blocks, tokens):
    hidden, mask = torch.randn(BATCH, tokens, WIDTH), torch.zeros(BATCH, 1, tokens, tokens)
    mask[0, 0, -1] = -torch.inf
    assert compare(blocks("eager"), lambda _: {"hidden": hidden, "mask": mask}) == "fused with NaN"
    assert compare(blocks("sdpa"), lambda _: {"hidden": hidden, "mask": mask}) == "fused"


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("spoilt", [0, 1], ids=["key", "value"])
def test_a_nan_in_a_masked_part_of_the_cache_is_not_skipped(blocks, attention, spoilt):
    hidden, mask = torch.randn(BATCH, 1, WIDTH), torch.zeros(BATCH, 1, 1, PAST + 1)
    mask[..., :2] = torch.finfo(torch.float32).min
    past = torch.randn(2, BATCH, KEY_HEADS, PAST, HEAD_DIM)
    past[spoilt, 1, 1, 0, 3] = torch.nan
    arguments = lambda block: {"hidden": hidden, "mask": mask, "cache": block.make_cache("dynamic", *past)}  # noqa: E731
    assert compare(blocks(attention), arguments) == "fused with NaN"


@pytest.mark.parametrize("value", NON_FINITE)
def test_rounding_the_activations_hides_no_nan(blocks, value):
    hidden = torch.randn(BATCH, 1, WIDTH)
    hidden[0, 0, 7] = value
    pair = blocks(int8=True)
    assert compare(pair, lambda _: {"hidden": hidden}) == "fused with NaN"
    with changed_parameter(pair, "self_attn.v_proj.bias", lambda bias: bias.index_fill(0, torch.tensor(3), value)):
        assert compare(pair, lambda _: {"hidden": hidden[1:]}) == "fused with NaN"


ODD_PARAMETERS = {
    "a strided norm weight": ("post_attention_layernorm.weight", strided, "is not contiguous"),
    "a strided bias": ("self_attn.o_proj.bias", strided, "is not contiguous"),
    "an fp64 bias": ("self_attn.o_proj.bias", torch.Tensor.double, "is torch.float64"),
    "a norm weight of one value": ("post_attention_layernorm.weight", lambda weight: weight[:1] * 2, "is not an RMS"),
    "a norm weight that promotes": ("post_attention_layernorm.weight", torch.Tensor.float, "another dtype"),
}


@pytest.mark.parametrize("name", ODD_PARAMETERS)
def test_a_parameter_that_the_kernel_cannot_read_is_left_to_torch(blocks, name, caplog):
    pair, (parameter, change, reason) = blocks(dtype=torch.bfloat16), ODD_PARAMETERS[name]
    hidden, past = torch.randn(BATCH, 1, WIDTH).bfloat16(), torch.randn(2, BATCH, KEY_HEADS, PAST, HEAD_DIM).bfloat16()
    arguments = lambda block: {"hidden": hidden, "cache": block.make_cache("dynamic", *past)}  # noqa: E731
    assert compare(pair, arguments) == "fused"
    with changed_parameter(pair, parameter, change):
        assert compare(pair, arguments) == "unfused"
    assert reason in caplog.text
    assert compare(pair, arguments) == "fused"


def test_a_bias_that_is_no_parameter_is_added(blocks):
    pair = copy.deepcopy(blocks())
    hidden, bias = torch.randn(BATCH, 1, WIDTH), torch.randn(WIDTH)
    assert compare(pair, lambda _: {"hidden": hidden}) == "fused"
    for block in pair:
        del block.module.mlp.down_proj.bias
        block.module.mlp.down_proj.register_buffer("bias", bias)
    assert compare(pair, lambda _: {"hidden": hidden}) == "unfused"


ODD_ARGUMENTS = {
    "an fp64 mask": lambda: {"mask": torch.randn(BATCH, 1, 3, 3).double()},
    "a sparse mask": lambda: {"mask": torch.randn(BATCH, HEADS, 3, 3).to_sparse()},
    "a mask of one row": lambda: {"mask": torch.randn(BATCH, 1, 1, 3)},
    "a mask of one column": lambda: {"mask": torch.randn(BATCH, 1, 3, 1)},
    "integer tables": lambda: {"tables": tuple(torch.randint(2, (2, 1, 3, HEAD_DIM)))},
    "tables of one column": lambda: {"tables": tuple(torch.randn(2, 1, 3, 1))},
    "tables of two shapes": lambda: {"tables": (torch.randn(1, 3, HEAD_DIM), torch.randn(BATCH, 3, HEAD_DIM))},
    "tables in a list": lambda: {"tables": list(torch.randn(2, 1, 3, HEAD_DIM))},
}


@pytest.mark.parametrize("name", ODD_ARGUMENTS)
def test_an_unusual_argument_gives_the_unfused_result_and_does_not_end_fusion(blocks, name):
    if name == "a sparse mask" and transformers.__version__ < "5":
        pytest.skip("transformers 4 slices the mask, which a sparse one does not allow")
    pair, hidden = blocks("eager"), torch.randn(BATCH, 3, WIDTH)
    arguments = {"hidden": hidden, **ODD_ARGUMENTS[name]()}
    assert compare(pair, lambda _: {**arguments, "cache": DynamicCache()}) != "invalid"
    assert compare(pair, lambda _: {"hidden": hidden, "cache": DynamicCache()}) == "fused"


@torch.no_grad()
def test_empty_inputs_give_empty_outputs(tiny):
    fused, plain = (quantize(tiny(), dtype=torch.bfloat16, **EXACT, fuse=fuse) for fuse in (True, False))
    for shape in ((0, 3, WIDTH), (2, 0, WIDTH), (0, WIDTH)):
        x = torch.zeros(shape, dtype=torch.bfloat16)
        assert_close(*(model.lm_head(model.model.layers[0].mlp(x)) for model in (fused, plain)))


def test_an_empty_input_fails_as_it_does_unfused_and_leaves_the_cache_alone(blocks):
    for block in blocks():
        cache = DynamicCache()
        with pytest.raises(RuntimeError, match="cannot reshape tensor of 0 elements"):
            block(torch.zeros(BATCH, 0, WIDTH), cache=cache)
        assert not cache.layers


def test_a_mask_with_too_many_columns_is_refused_if_the_original_refuses_it(blocks):
    arguments = {"hidden": torch.randn(BATCH, 3, WIDTH), "mask": torch.zeros(BATCH, 1, 3, 5)}
    fused, _ = pair = blocks("eager")
    if compare(pair, lambda _: arguments) == "invalid":  # transformers 4 cuts the mask
        with pytest.raises(RuntimeError, match="5 columns"):
            fused(**arguments)


@pytest.mark.parametrize("change", [strided, lambda bias: bias[:1]], ids=["strided", "one value"])
@torch.no_grad()
def test_a_dense_head_takes_any_bias_that_torch_does(blocks, change):
    head, x = copy.deepcopy(blocks(dtype=torch.bfloat16)[0].model.lm_head), torch.randn(1, WIDTH).bfloat16()
    head.bias = nn.Parameter(change(torch.randn(123).bfloat16()))
    assert torch.equal(head(x), nn.functional.linear(x, head.weight, head.bias))


class DoubleSiluFunctions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {}) * 2 if func is nn.functional.silu else func(*args, **kwargs or {})


class DoubleSiluOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {}) * 2 if func is torch.ops.aten.silu.default else func(*args, **kwargs or {})


@pytest.mark.parametrize("mode", [DoubleSiluFunctions, DoubleSiluOperators])
def test_a_torch_mode_sees_the_original_operations(blocks, mode):
    fused, plain = (block.model for block in blocks())
    before = logits(plain)
    with mode():
        found, expected = logits(fused), logits(plain)
    assert relative_error(expected, before) > 0.01
    assert torch.equal(found, expected)


def test_a_default_device_is_no_obstacle(blocks):
    with torch.device("cpu"), native_calls() as calls:
        logits(blocks()[0].model)
    assert calls["residual"] == 4


def _with_dual_input(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


TRANSFORMS = {
    "forward mode": _with_dual_input,
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (torch.ones_like(x),))[1],
    "vmap": lambda function, x: torch.func.vmap(function)(x[None]),
    "functionalize": lambda function, x: torch.func.functionalize(function)(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@torch.no_grad()
def test_a_transform_meets_the_original_code(blocks, name):
    """The packed layers refuse some transforms. Fused code must then not answer in their place."""

    def attempt(function):
        try:
            return repr(TRANSFORMS[name](function, x))
        except Exception as error:
            return repr(error)

    fused, plain = (block.model for block in blocks(dtype=torch.bfloat16))
    x = plain.get_input_embeddings()(IDS[:1, :2])
    with native_calls() as calls:
        assert attempt(fused.model.layers[0].mlp) == attempt(plain.model.layers[0].mlp)
    assert not calls
    assert attempt(fused.lm_head) == attempt(plain.lm_head)
    assert set(fusion.notes(fused).values()) == {"block"}
