"""Every codebook, on the C kernel and in plain torch, against numpy."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from support.codebook_weights import FORMS, assert_codebook_product, codebook_problems, codebook_weight, decode_codebook
from support.models import relative_error
from support.oracle import problems

from hf_quant_plugin.kernels import cpu, ops
from hf_quant_plugin.kernels.cpu import backend
from hf_quant_plugin.kernels.cpu.tiles import from_tiles, to_tiles
from hf_quant_plugin.kernels.experts import expert_linear
from hf_quant_plugin.nn.experts import stack_weights
from hf_quant_plugin.tensor.codebooks import CODEBOOKS

each_isa = pytest.mark.parametrize("isa", range(len(cpu.ISAS)), ids=cpu.ISAS)
each_codebook = pytest.mark.parametrize("name", FORMS)


def test_the_c_kernel_and_these_tests_know_every_codebook():
    assert {"uniform", "trellis", *FORMS} == set(CODEBOOKS) == set(cpu.CODEBOOKS)


@each_isa
@settings(max_examples=300)
@given(problem=codebook_problems())
def test_products_and_rows_match_numpy(isa, problem):
    x, weight, bias, int8 = problem
    tiled = to_tiles(weight)
    with patch.object(cpu, "isa", isa):
        y = backend.linear(x, tiled._replace(gain=0.5), bias, int8)
        rows = backend.rows(tiled, torch.arange(weight.out_features))
    assert_codebook_product(y, x, weight, bias, int8 and x.dtype in cpu.DTYPE_CODES, gain=0.5)
    assert torch.equal(rows, weight.dequantize()) and from_tiles(tiled).equals(weight)


@pytest.mark.skipif("avx512-vnni" not in cpu.ISAS, reason="needs a CPU with AVX-512 VNNI")
@given(problems() | codebook_problems())
def test_vnni_gives_the_same_bits_as_avx2(problem):
    x, weight, bias, int8 = problem
    results = []
    for name in ("avx512-vnni", "avx2"):
        with patch.object(cpu, "isa", cpu.ISAS.index(name)):
            results.append(backend.linear(x, to_tiles(weight), bias, int8))
    assert torch.equal(*results)


@each_isa
@pytest.mark.parametrize("code", [0, 1, 254])
def test_the_smallest_and_largest_powers_of_two_are_exact(isa, code):
    weight = codebook_weight("mxfp4", 8, 32)
    weight.scale.fill_(code)
    weight.qweight.fill_(0x22222222)  # the code of 1.0
    with patch.object(cpu, "isa", isa):
        assert (backend.rows(to_tiles(weight), torch.arange(8)) == 2.0 ** (code - 127)).all()


@each_isa
@each_codebook
def test_decoding_matches_numpy_at_the_sizes_that_files_have(isa, name):
    for bits in (2, 3, 4, 5, 6, 8) if name == "affine" else (4,):
        weight, x = codebook_weight(name, 19, 1280, bits, supers=5), torch.randn(2, 1280)
        with patch.object(cpu, "isa", isa):
            assert_codebook_product(backend.linear(x, to_tiles(weight), None, True), x, weight, int8=True)


@each_isa
@each_codebook
@pytest.mark.parametrize("rows", [1, 4])
def test_the_largest_codes_and_activations_overflow_no_sum(isa, name, rows):
    weight = codebook_weight(name, 8, 256)
    for word in (0, 0x77777777, 0x7E7E7E7E if weight.bits == 8 else -1):
        weight.qweight.fill_(word)
        for x in (torch.ones(rows, 256), -torch.ones(rows, 256)):
            with patch.object(cpu, "isa", isa):
                assert_codebook_product(backend.linear(x, to_tiles(weight), None, True), x, weight, int8=True)


@given(codebook_problems())
def test_the_plain_torch_path_matches_numpy(problem):
    x, weight, bias, int8 = problem
    with patch.object(cpu, "ISAS", ()):
        assert_codebook_product(ops.linear(x, ops.to_resident(weight), bias, int8), x, weight, bias)


@each_codebook
def test_experts_and_their_gradients_match_numpy(name):
    weights = [codebook_weight(name, 13, 128, supers=2) for _ in range(3)]
    x, index = torch.randn(5, 128, requires_grad=True), torch.tensor([2, 0, 1, 2, 2])
    dense = torch.stack([decode_codebook(weight) for weight in weights])[index]
    y = expert_linear(x, ops.to_resident(stack_weights(weights)), index, 16, False)[:, :13]
    y.sum().backward()
    assert relative_error(y, (dense @ x.double()[..., None])[..., 0]) < 1e-5
    assert relative_error(x.grad, dense.sum(1)) < 1e-5


@pytest.mark.parametrize("name", ["q4_k", "nf4_nested", "affine"])
@pytest.mark.parametrize("spoil", [lambda t: t[:-1], lambda t: t.to("meta"), lambda t: None])
def test_the_c_code_refuses_a_tensor_that_does_not_fit(name, spoil):
    w = to_tiles(codebook_weight(name, 24, 512, supers=2))
    for leaf, tensor in w.extra.items():
        with pytest.raises(ValueError, match=r"^(super_scale|super_offset|group_offset|scale_shift) "):
            backend.rows(w._replace(extra={**w.extra, leaf: spoil(tensor)}), torch.tensor([23]))


def test_the_c_code_refuses_another_codebooks_tensors_and_bits():
    w = to_tiles(codebook_weight("affine", 8, 64, bits=8))
    for codebook, message in (("uniform", "group_offset is no part"), ("nf4", "bits does not fit")):
        with pytest.raises(ValueError, match=message):
            backend.rows(w._replace(codebook=codebook), torch.tensor([0]))
