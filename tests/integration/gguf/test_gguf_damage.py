"""A damaged GGUF file gets an error that names the fault, before any weight is read."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.gguf_files import EVERY_TYPE, SAVED, Type, edited, gguf, open_packed

from hf_quant_plugin.formats.gguf.header import read_header
from hf_quant_plugin.formats.gguf.tensors import TensorReader

EXPERTS = SAVED / "granitemoe.gguf"
CONTENT, HEADER = EXPERTS.read_bytes(), read_header(EXPERTS)
DATA_START = min(tensor.start for tensor in HEADER.tensors.values())
SIZES = ["block_count", "embedding_length", "feed_forward_length", "expert_count", "attention.head_count_kv"]
NUMBERS = st.integers(0, 70) | st.sampled_from([2**31 - 1, 2**32 - 1]) | st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "model.gguf"


def refusal(path):
    """Returns the error for a file, which must come before the first weight is read."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError) as error:
        patch.delattr(TensorReader, "read_packed")
        patch.delattr(TensorReader, "read_dense")
        open_packed(path)
    return str(error.value)


def after(name):
    """Returns where the header goes on after the name of a key or a tensor."""
    entry = struct.pack("<Q", len(name)) + name.encode()
    return CONTENT.index(entry) + len(entry)


def overwritten(position, code, value):
    return CONTENT[:position] + struct.pack(f"<{code}", value) + CONTENT[position + struct.calcsize(code) :]


@given(st.integers(0, max(tensor.start + tensor.bytes for tensor in HEADER.tensors.values()) - 1))
def test_a_truncated_file_names_the_first_tensor_that_is_cut(path, length):
    path.write_bytes(CONTENT[:length])
    message = refusal(path)
    assert str(path) in message
    if length >= DATA_START:
        assert next(name for name, each in HEADER.tensors.items() if each.start + each.bytes > length) in message


@settings(max_examples=60)
@given(st.sampled_from(list(HEADER.tensors.values())), st.sampled_from(["length", "type", "start"]), NUMBERS)
def test_a_wrong_entry_names_its_tensor(path, tensor, field, value):
    shape = after(tensor.name) + 4
    kind = shape + 8 * len(tensor.shape)
    content = overwritten(*{"length": (shape, "Q"), "type": (kind, "I"), "start": (kind + 4, "Q")}[field], value)
    if content != CONTENT:
        path.write_bytes(content)
        assert tensor.name in refusal(path)


@settings(max_examples=30)
@given(st.sampled_from(SIZES), NUMBERS)
def test_a_size_that_the_tensors_do_not_have_is_refused(path, key, value):
    content = overwritten(after(f"granitemoe.{key}") + 4, "I", value)
    if content != CONTENT:
        path.write_bytes(content)
        message = refusal(path)
        assert key in message or "blk.0." in message or "the limit is" in message


@settings(max_examples=300)
@given(st.integers(0, DATA_START - 8), st.integers(0, 255) | st.integers(0, 2**64 - 1))
def test_any_header_is_refused_or_describes_bytes_that_the_file_has(path, position, value):
    path.write_bytes(overwritten(position, "B" if value < 256 else "Q", value))
    try:
        header = read_header(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        assert header.bytes_by_type().total() <= len(CONTENT)


@pytest.mark.parametrize(
    ("position", "code", "value", "message"),
    [
        (0, "4s", b"vers", "not a GGUF file"),
        (4, "I", 3 << 24, "little-endian"),
        (8, "Q", 2**60, "tensors and .* keys, and the limit is"),
        (after("tokenizer.ggml.tokens") + 8, "Q", 2**40, "tokenizer.ggml.tokens counts"),
        (after("blk.0.attn_q.weight") + 20, "I", 999, "blk.0.attn_q.weight .* unknown type 999"),
        (after("general.architecture") + 12, "3s", b"xyz", "architecture 'xyznitemoe'.* opens .* llama"),
    ],
)
def test_a_fault_in_the_header_is_named(path, position, code, value, message):
    path.write_bytes(overwritten(position, code, value))
    with pytest.raises(ValueError, match=message):
        open_packed(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("blk.0.ffn_up_exps.weight"), "has no blk.0.ffn_up_exps.weight"),
        (lambda tensors: tensors.pop("output_norm.weight"), "has no output_norm.weight"),
        (lambda tensors: tensors.update({"blk.0.attn_q.scale": (Type.F32, np.float32([2]))}), "no place for it"),
        (lambda tensors: tensors.update({"output_norm.weight": (Type.I32, np.ones(32, "i4"))}), "has the type I32"),
        (
            lambda tensors: tensors.update({"output_norm.weight": (Type.Q8_0, gguf.quantize(np.ones(32), Type.Q8_0))}),
            "must hold floats",
        ),
    ],
)
def test_tensors_that_do_not_fit_the_model_are_named(path, change, message):
    assert message in refusal(edited(EXPERTS, path, change))


@pytest.mark.parametrize(("name", "layer"), [("blk.0.attn_v", "0.self_attn.v_proj"), ("blk.0.ffn_down", "0.mlp.down")])
def test_a_scale_that_is_not_a_number_names_its_layer(path, name, layer):
    edited(EVERY_TYPE, path, lambda tensors: tensors[f"{name}.weight"][1][3, :2].fill(0xFF))
    with pytest.raises(ValueError, match=f"{layer}.* NaN"):
        open_packed(path)
