"""FP8, MXFP4 and NVFP4 in compressed-tensors, decoded here from the formats' definitions."""

import pytest
import torch
from safetensors.torch import load_file
from support.models import edited_copy, quantize, read_config

from hf_quant_plugin import export
from hf_quant_plugin.exports import global_scales
from hf_quant_plugin.methods.rtn import rtn
from hf_quant_plugin.tensor.scheme import Scheme

SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
ATTENTION = "model.layers.0.self_attn"


def decode(tensors, name):
    scale = tensors[f"{name}.weight_scale"]
    scale = 2.0 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    if (codes := tensors.get(f"{name}.weight_packed")) is None:
        assert tensors[f"{name}.weight"].dtype == torch.float8_e4m3fn
        values = tensors[f"{name}.weight"].float()
    else:
        values = FP4[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()]
    scale = scale / tensors.get(f"{name}.weight_global_scale", 1)
    return values * scale.repeat_interleave(values.shape[1] // scale.shape[1], 1)


def export_exactly(model, folder):
    """Checks each layer against the dequantized model, which is left dense. Returns the export's tensors."""
    export(model, folder / "out", "compressed-tensors")
    model.dequantize().save_pretrained(folder / "dense")
    tensors, dense = (load_file(folder / name / "model.safetensors") for name in ("out", "dense"))
    names = [key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")]
    assert len(names) >= 7
    assert [name for name in names if not torch.equal(decode(tensors, name), dense[f"{name}.weight"])] == []
    return tensors


def global_scales_of(tensors, parent, leaves):
    return {tensors[f"{parent}.{leaf}.weight_global_scale"].item() for leaf in leaves}


@pytest.mark.parametrize(
    ("codebook", "format", "weights"),
    [
        ("fp8", "float-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("mxfp4", "mxfp4-pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32}),
        ("nvfp4", "nvfp4-pack-quantized", {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}),
    ],
)
def test_layers_and_experts_keep_their_values(codebook, format, weights, tiny, tmp_path, caplog):
    export_exactly(quantize(tiny("mixtral", **SIZES), codebook=codebook, fuse=False), tmp_path)
    settings = read_config(tmp_path / "out")["quantization_config"]
    layers, experts = settings["config_groups"].values()
    assert settings["format"] == format and "vLLM may not" not in caplog.text
    for group in (layers, experts):
        assert group["weights"].items() >= {"type": "float", "symmetric": True, **weights}.items()
    assert "input_activations" not in layers and ("input_activations" in experts) == (codebook == "fp8")


def with_uneven_layers(tiny, folder, factor):
    """Makes `k_proj` and `gate_proj` larger than their neighbours, whose rows range over twenty powers of two."""

    def edit(tensors):
        for name in (f"{ATTENTION}.k_proj.weight", "model.layers.0.mlp.gate_proj.weight"):
            tensors[name] *= factor
        for name in (f"{ATTENTION}.v_proj.weight", "model.layers.0.mlp.up_proj.weight"):
            tensors[name] *= torch.logspace(0, -20, len(tensors[name]), base=2)[:, None]

    return quantize(edited_copy(tiny(**SIZES), folder / "source", tensors=edit), codebook="nvfp4", fuse=False)


def test_layers_that_vllm_joins_share_a_global_scale(tiny, tmp_path, caplog):
    model = with_uneven_layers(tiny, tmp_path, factor=8)
    attention = model.get_submodule(ATTENTION)
    assert attention.k_proj.stored().extra["super_scale"][0] >= 8 * attention.v_proj.stored().extra["super_scale"][0]
    tensors = export_exactly(model, tmp_path)
    assert len(global_scales_of(tensors, ATTENTION, ["q_proj", "k_proj", "v_proj"])) == 1
    assert len(global_scales_of(tensors, "model.layers.0.mlp", ["gate_proj", "up_proj"])) == 1
    assert "vLLM" not in caplog.text


def test_layers_too_far_apart_to_share_one_stay_exact_with_a_warning(tiny, tmp_path, caplog):
    export_exactly(with_uneven_layers(tiny, tmp_path, factor=1000), tmp_path)
    assert f"one NVFP4 global scale for q_proj, k_proj, v_proj in {ATTENTION}" in caplog.text


def test_a_layer_joined_from_two_gets_one_global_scale_or_is_refused():
    weight = rtn(torch.randn(8, 32), Scheme(4, 16, True, "nvfp4"))

    def with_top_rows_times(factor):
        factors = torch.tensor([factor] * 4 + [1.0] * 4)[:, None]
        return weight.with_tensors({"super_scale": weight.extra["super_scale"] * factors})

    joined = with_top_rows_times(4.0)
    [common] = global_scales.choose({"qkv": global_scales.list_scales(joined)}).values()
    assert torch.equal(global_scales.with_global_scale(joined, common).dequantize(), joined.dequantize())
    with pytest.raises(ValueError, match="Cannot export qkv without loss"):
        global_scales.choose({"qkv": global_scales.list_scales(with_top_rows_times(1.1))})
