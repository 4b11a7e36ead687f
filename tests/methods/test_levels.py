"""Rounding to tables of levels, and editing such weights."""

import pytest
import torch
from support.codebook_weights import FORMS, codebook_weight, decode_codebook
from support.models import relative_error

from hf_quant_plugin.methods import LEVEL_CODEBOOKS, METHODS
from hf_quant_plugin.methods.gptq import factorise, gptq
from hf_quant_plugin.methods.rewrite import requantize, rescale_weight
from hf_quant_plugin.methods.rtn import rtn
from hf_quant_plugin.methods.tuned import make_learnable
from hf_quant_plugin.tensor.scheme import Scheme
from hf_quant_plugin.tensor.validation import check_codes_are_finite, check_shapes

each_made = pytest.mark.parametrize("name", LEVEL_CODEBOOKS)
each_codebook = pytest.mark.parametrize("name", FORMS)


def scheme_of(name):
    bits, group_size, *_ = FORMS[name]
    return Scheme(bits, group_size or 64, codebook=name)


def round_by_the_specification(dense, name):
    """Scales each group by its largest value, as the formats' own libraries do, and takes the nearest level."""
    table = torch.tensor([level for level in FORMS[name][2] if abs(level) <= 448])
    groups = dense.unflatten(1, (-1, scheme_of(name).group_size))
    largest = groups.abs().amax(-1, keepdim=True)
    scale = largest / table.max()
    if name == "mxfp4":
        scale = 2 ** (largest.log2().floor() - 2)
    if name == "nvfp4":
        unit = dense.abs().max() / (6 * 448)
        scale = (scale / unit).to(torch.float8_e4m3fn).float() * unit
    return (table[((groups / scale)[..., None] - table).abs().argmin(-1)] * scale).flatten(1)


@each_made
def test_rounding_is_at_least_as_close_as_the_formats_own_recipe(name):
    dense = torch.randn(32, 256) * 0.02
    ours, theirs = decode_codebook(rtn(dense, scheme_of(name))), round_by_the_specification(dense, name)
    assert relative_error(ours, dense) < relative_error(theirs, dense) * (1.01 if name == "fp8" else 0.99)


@each_made
@pytest.mark.parametrize("method", ["rtn", "sinq", "gptq"])
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_any_size_of_weight_and_a_group_of_zeros_round_well(name, method, size):
    dense = torch.randn(9, 100)
    dense[3], dense[4, :64] = 0, 0
    weight = METHODS[method].quantize(dense * size, scheme_of(name))
    check_shapes(weight, "")
    check_codes_are_finite(weight, "")
    found = weight.dequantize() / size
    assert relative_error(found, dense) < (0.04 if name == "fp8" else 0.14) and not found[3].any()


@each_made
def test_gptq_lowers_the_error_of_the_outputs_and_tuning_starts_from_it(name):
    dense, x = torch.randn(32, 128), torch.randn(2000, 16) @ torch.randn(16, 128) + 0.3 * torch.randn(2000, 128)
    rounding = gptq(dense, scheme_of(name), factorise(x.T @ x))
    ours, plain = (x @ each.dequantize().T for each in (rounding.packed(), rtn(dense, scheme_of(name))))
    assert relative_error(ours, x @ dense.T) < 0.6 * relative_error(plain, x @ dense.T)
    learnable = make_learnable(rounding)
    assert learnable.packed().equals(rounding.packed())
    torch.testing.assert_close(learnable.dense(), rounding.packed().dequantize())


@each_made
def test_tuning_learns_codes_that_lower_the_error_of_the_outputs(name):
    dense, x = torch.randn(16, 64), torch.randn(500, 8) @ torch.randn(8, 64)
    learnable = make_learnable(gptq(dense, scheme_of(name), factorise(torch.eye(64))))
    before, optimiser = learnable.packed(), torch.optim.Adam([learnable.codes], lr=0.01)
    errors = []
    for _ in range(60):
        optimiser.zero_grad()
        (x @ (learnable.dense() - dense).T).square().mean().backward()
        optimiser.step()
        learnable.keep_in_range()
        errors.append(relative_error(x @ learnable.packed().dequantize().T, x @ dense.T))
    assert min(errors) < 0.8 * relative_error(x @ before.dequantize().T, x @ dense.T)


@each_codebook
def test_an_edit_takes_the_nearest_level_and_leaves_the_rest(name):
    weight = codebook_weight(name, 16, 256, input_scale=True)
    other = weight.with_tensors({"qweight": codebook_weight(name, 16, 256).qweight})
    changed = torch.rand(16, 256) < 0.3
    wanted = torch.where(changed, other.dequantize(), weight.dequantize())
    torch.testing.assert_close(requantize(weight, wanted * (1 + 1e-6), changed).dequantize(), wanted)


@each_codebook
def test_an_unbiased_edit_keeps_a_change_that_rounding_would_lose(name):
    weight = codebook_weight(name, 128, 512)
    old = weight.dequantize()
    change, everything = old * (-0.002 if name == "q8_0" else -0.01), torch.ones_like(old, dtype=torch.bool)
    kept = [
        ((requantize(weight, old + change, everything, unbiased).dequantize() - old) * change).sum()
        / change.square().sum()
        for unbiased in (False, True)
    ]
    assert kept[0] < 0.5 and 0.6 < kept[1] < 1.4


@each_codebook
def test_an_edit_that_the_scales_cannot_reach_is_refused(name):
    weight = codebook_weight(name, 8, 256)
    values = weight.dequantize()
    values[2, 5] = 50
    with pytest.raises(ValueError, match=f"beyond what a quantized weight in {name} can hold"):
        requantize(weight, values, values == 50)


@pytest.mark.parametrize("name", ["affine", "nf4", "nf4_nested", "fp8", "nvfp4", "q4_k"])
def test_a_rescale_changes_no_code(name):
    weight = codebook_weight(name, 8, 256)
    assert relative_error(rescale_weight(weight, 4.0).dequantize(), 4 * weight.dequantize()) < 1e-6
    with pytest.raises(ValueError, match="cannot be multiplied by 3"):
        rescale_weight(codebook_weight("mxfp4", 8, 256), 3.0)


@each_codebook
@pytest.mark.parametrize(("start", "stop"), [(0, 256), (256, 768), (384, 768), (40, 700), (3, 9)])
def test_cutting_out_columns_changes_no_value(name, start, stop):
    weight = codebook_weight(name, 8, 768, supers=3, input_scale=True)
    assert torch.equal(weight.columns(start, stop).dequantize(), weight.dequantize()[:, start:stop])
