"""Exports, as each format's own library reads them. Each test skips without its library."""

import importlib.util
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.foreign import gptq_layer, gptq_settings, write_foreign
from support.models import IDS, load, logits, quantize, read_config, relative_error
from support.multimodal import quantize_qwen_vl, save_qwen_vl

from hf_quant_plugin import export

SIZES = {"hidden_size": 128, "intermediate_size": 192, "tie_word_embeddings": True}
MIXED = {"overrides": {"layers.1.mlp": {"bits": 8, "group_size": 64}}, "skip": "layers.0.self_attn.o_proj"}


def exported(source, folder, format, **options):
    model = quantize(source, **{"method": "rtn", "group_size": 32, "int8_activations": False, **options})
    export(model, folder, format=format)
    return model


def layers(model, folder):
    """Each packed layer's weight, and its tensors in the export."""
    tensors = load_file(folder / "model.safetensors")
    found = [
        (module.stored(), {k.removeprefix(f"{name}."): t for k, t in tensors.items() if k.startswith(f"{name}.")})
        for name, module in model.named_modules()
        if hasattr(module, "stored")
    ]
    assert found
    return found


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(("llama", {"bits": bits}) for bits in (2, 3, 4, 7, 8)),
        ("llama", {"symmetric": True, "group_size": -1}),
        ("llama", MIXED),
        ("llama", {"embedding_bits": 4}),
        ("mixtral", {"symmetric": True}),
        ("mixtral", {"symmetric": True, "overrides": {"experts": {"bits": 8}}}),
        ("mixtral", {"symmetric": True, "overrides": {"self_attn": {"bits": 8}}}),
        ("granitemoe", {"skip": "block_sparse_moe"}),
        ("llama", {"codebook": "fp8", "group_size": -1}),
        ("llama", {"codebook": "fp8"}),
        ("mixtral", {"codebook": "fp8", "group_size": -1}),
    ],
    ids=str,
)
def test_compressed_tensors_runs_it(kind, options, tiny, tmp_path):
    pytest.importorskip("compressed_tensors")
    from transformers import CompressedTensorsConfig

    model = exported(tiny(kind, **SIZES), tmp_path, "compressed-tensors", **options)
    extra = {"quantization_config": CompressedTensorsConfig(dequantize=True)} if "embedding_bits" in options else {}
    assert relative_error(logits(load(tmp_path, dtype=torch.float32, **extra)), logits(model)) < 1e-3


def test_compressed_tensors_runs_a_multimodal_model_with_overrides(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = quantize_qwen_vl(save_qwen_vl(tmp_path / "dense"), overrides={"down_proj": {"bits": 8}})
    export(model, tmp_path / "out", "compressed-tensors")
    theirs = type(model).from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert relative_error(logits(theirs), logits(model)) < 1e-3


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"codebook": "mxfp4"}),
        ("mixtral", {"codebook": "mxfp4"}),
        ("llama", {"codebook": "nvfp4", "group_size": 16}),
        ("llama", {"codebook": "nvfp4", "group_size": 16, "overrides": {"down_proj": {"codebook": "fp8"}}}),
    ],
    ids=str,
)
def test_compressed_tensors_runs_fp4_in_bf16(kind, options, tiny, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = exported(tiny(kind, **SIZES), tmp_path, "compressed-tensors", **options)
    assert relative_error(logits(load(tmp_path, dtype=torch.bfloat16)), logits(model)) < 0.02


@pytest.mark.parametrize("codebook", ["fp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_compressed_tensors_unpacks_small_floats_to_the_same_weights(kind, codebook, tiny, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    model = quantize(tiny(kind, **SIZES), codebook=codebook)
    export(model, tmp_path / "out", "compressed-tensors")
    model.dequantize().save_pretrained(tmp_path / "dense")
    tensors, expected = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "dense"))
    config = QuantizationConfig.model_validate(read_config(tmp_path / "out")["quantization_config"])
    names = [key.removesuffix("weight_scale") for key in tensors if key.endswith("weight_scale")]
    assert len(names) == {"llama": 2 * 7, "mixtral": 2 * (4 + 8 * 3)}[kind]
    for name in names:
        scheme = config.config_groups["group_1" if "experts" in name else "group_0"]
        stored = {key.removeprefix(name): tensor for key, tensor in tensors.items() if key.startswith(name)}
        found = BaseCompressor.get_value_from_registry(scheme.format).decompress(stored, scheme)["weight"]
        assert torch.equal(found.float(), expected[f"{name}weight"]), name


@pytest.mark.parametrize("options", [{}, {"symmetric": True}, {"group_size": -1}], ids=str)
def test_autoawq_unpacks_it(options, tiny, tmp_path):
    if (package := importlib.util.find_spec("awq")) is None:
        pytest.skip("AutoAWQ is not installed")
    # The package itself imports only with an old transformers.
    dequantize = runpy.run_path(str(Path(package.origin).parent / "utils" / "packing_utils.py"))["dequantize_gemm"]
    for weight, t in layers(exported(tiny(**SIZES), tmp_path, "awq", **options), tmp_path):
        dense = dequantize(t["qweight"], t["qzeros"], t["scales"].float(), 4, weight.group_size)
        assert torch.equal(dense.T, weight.dequantize())


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5, 6, 8])
def test_hqq_unpacks_it(bits, tiny, tmp_path):
    hqq = pytest.importorskip("hqq.core.quantize")
    for weight, tensors in layers(exported(tiny(**SIZES), tmp_path, "hqq", method="hqq", bits=bits), tmp_path):
        layer = hqq.HQQLinear(None, None, compute_dtype=torch.float32, device="cpu")
        layer.load_state_dict(tensors)
        assert torch.equal(layer.dequantize(), weight.dequantize())


@pytest.mark.parametrize("options", [{"symmetric": True}, {}, {"bits": 2}, {"bits": 3}, MIXED, "act-order"], ids=str)
def test_gptqmodel_runs_it(options, tiny, tmp_path):
    gptqmodel = pytest.importorskip("gptqmodel")
    source = tiny(**SIZES)
    if options == "act-order":
        write_foreign(source, tmp_path / "in", gptq_settings(), lambda _, shape: gptq_layer(shape, seed=0))
        source, options = tmp_path / "in", {"method": "auto"}
    model = exported(source, tmp_path / "out", "gptq", **options)
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, unk_token="<pad>"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>").save_pretrained(
        tmp_path / "out"
    )
    theirs = gptqmodel.GPTQModel.load(str(tmp_path / "out"), device="cpu", backend="torch", dtype=torch.float16)
    with torch.no_grad():
        assert relative_error(theirs.model(IDS).logits, logits(model)) < 5e-3
