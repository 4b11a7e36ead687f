"""Each of ggml's block types decodes to exactly the values that the gguf package gives."""

from itertools import combinations

import numpy as np
import pytest
import torch
from support.gguf_files import Type, gguf
from support.models import relative_error

from hf_quant_plugin.formats.gguf import blocks, encoders
from hf_quant_plugin.formats.gguf.block_types import EXACT_SCHEMES, known_types
from hf_quant_plugin.methods.rtn import rtn
from hf_quant_plugin.tensor.scheme import Scheme

TYPES = {kind.name: kind for kind in known_types().values()}
# The gguf package cannot decode Q1_0. The file with every type checks it against llama.cpp.
WITH_REFERENCE = [name for name in EXACT_SCHEMES if name != "Q1_0"]


def random_rows(name, rows=9, columns=512):
    """Returns rows of random bytes that stand for finite values, and those values."""
    kind = TYPES[name]
    content = np.random.default_rng(0).integers(0, 256, (2 * rows * columns // kind.values + 50, kind.bytes), np.uint8)
    with np.errstate(all="ignore"):
        is_valid = (np.abs(gguf.dequantize(content, Type[name])) < 1e30).all(1)
    if name == "NVFP4":  # no quantizer writes this scale, and it is refused on loading
        is_valid &= (content[:, :4] != 0xFF).all(1)
    content = content[is_valid][: rows * columns // kind.values].reshape(rows, -1)
    return torch.from_numpy(content), torch.from_numpy(gguf.dequantize(content, Type[name]))


@pytest.mark.parametrize("name", WITH_REFERENCE)
def test_a_type_keeps_its_values_and_its_size(name):
    content, expected = random_rows(name)
    weight = blocks.to_weight(content, TYPES[name])
    assert weight.scheme == EXACT_SCHEMES[name]
    assert torch.equal(weight.dequantize(), expected)
    size = sum(tensor.nbytes for tensor in weight.tensors().values())
    assert size <= content.nbytes * (1.25 if name == "TQ1_0" else 1.05)


@pytest.mark.parametrize("name", ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"])
def test_a_lattice_type_is_held_at_8_bits(name):
    content, expected = random_rows(name)
    weight = blocks.to_weight(content, TYPES[name])
    assert weight.bits == 8
    assert relative_error(weight.dequantize(), expected) < 0.01


def test_any_two_types_fit_one_scheme():
    decoded = {name: blocks.to_weight(random_rows(name)[0], TYPES[name]) for name in WITH_REFERENCE}
    for pair in combinations(decoded.values(), 2):
        scheme = blocks.common_scheme({weight.scheme for weight in pair})
        for weight in pair:
            widened = blocks.widen(weight, scheme)
            assert widened.scheme == scheme
            torch.testing.assert_close(widened.dequantize(), weight.dequantize(), rtol=2e-5, atol=0)


@pytest.mark.parametrize("name", [name for name in WITH_REFERENCE if name not in ("TQ1_0", "NVFP4")])
def test_a_type_is_encoded_to_the_bytes_that_it_came_from(name):
    content, _ = random_rows(name)
    weight = blocks.to_weight(content, TYPES[name])
    assert encoders.type_of(weight) == TYPES[name]
    assert torch.equal(encoders.to_blocks(weight).flatten(1), content)


@pytest.mark.parametrize(
    ("bits", "group_size", "name"), [(4, 96, "Q4_0"), (5, 64, "Q5_0"), (8, 256, "Q8_0"), (1, 128, "Q1_0")]
)
def test_symmetric_uniform_codes_in_longer_groups_are_encoded_exactly(bits, group_size, name):
    weight = rtn(torch.randn(5, 256), Scheme(bits, group_size, symmetric=True))
    content = encoders.to_blocks(weight).flatten(1)
    assert torch.equal(blocks.to_floats(content, TYPES[name]), weight.dequantize())


def test_scales_that_a_block_cannot_hold_are_refused():
    weight = blocks.to_weight(random_rows("Q4_K")[0], TYPES["Q4_K"])
    with pytest.raises(ValueError, match="six bits"):
        encoders.to_blocks(weight.with_tensors({"scale": weight.scale | 64}))
    with pytest.raises(ValueError, match="fp16 cannot hold"):
        encoders.to_blocks(rtn(torch.randn(4, 32) * 1e-6, Scheme(4, 32, symmetric=True)))
