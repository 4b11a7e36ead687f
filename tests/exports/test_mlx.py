"""An export to MLX is read back by the importer, and run in mlx-lm where that is installed."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.models import quantize, read_config, relative_error
from support.runnable import IN_TABLE, TOKENS, run

from hf_quant_plugin import export
from hf_quant_plugin.exports import mlx
from hf_quant_plugin.exports.other_runtime import measure_difference, run_script
from hf_quant_plugin.formats import mlx_writer

EXACT = {"int8_activations": False, "fuse": False}
OPTIONS = {
    "affine": {
        "export_format": "mlx",
        "embedding_bits": 6,
        "overrides": {"v_proj": {"bits": 3}, "k_proj": {"bits": 5}},
    },
    "uniform": {"method": "hqq", "group_size": 32, "bits": 2},
    "rows": {"method": "rtn", "group_size": -1, "bits": 8, "symmetric": True},
    "mxfp4": {"codebook": "mxfp4"},
    "target_bits": {"export_format": "mlx", "target_bits": 4.2, "calibration": TOKENS.view(4, -1)},
}
# mlx-lm has no sliding window for Gemma 2, and always takes longrope's factors for long texts.
SIMPLER = {"gemma2": {"sliding_window": 64}, "phi3": {"rope_scaling": None}}
needs_mlx = pytest.mark.skipif(not find_spec("mlx_lm"), reason="needs mlx-lm")


def difference_in_mlx(model, folder):
    tokens = TOKENS[0].tolist()
    found = run_script(Path(mlx.__file__).with_name("run_mlx.py"), folder, {"tokens": tokens})
    assert found.arrays, found.log
    return measure_difference(model, tokens, found.arrays["logits"])


@pytest.mark.parametrize(("name", "options"), [*(("qwen3", each) for each in OPTIONS), ("mixtral", "affine")])
def test_an_export_comes_back_with_the_same_logits(runnable, tmp_path, name, options):
    model = quantize(runnable(name), **OPTIONS[options], **EXACT)
    export(model, tmp_path, "mlx")
    assert relative_error(run(quantize(tmp_path, **EXACT)), run(model)) < 1e-5


def test_scales_have_the_models_dtype_where_that_is_exact(runnable, tmp_path, caplog):
    export(quantize(runnable("qwen3"), torch.bfloat16, **OPTIONS["affine"]), tmp_path / "own", "mlx")
    tensors = load_file(tmp_path / "own" / "model.safetensors")
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16, torch.uint32} and "fp32" not in caplog.text
    assert "lm_head.weight" not in tensors and read_config(tmp_path / "own")["tie_word_embeddings"]
    export(quantize(runnable("qwen3"), torch.bfloat16, **OPTIONS["uniform"]), tmp_path / "wide", "mlx")
    assert "written in fp32" in caplog.text


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen3", {}, "has an input scale"),
        ("qwen3", {"method": "rtn", "bits": 7}, "has 7 bits"),
        ("qwen3", {"method": "rtn", "group_size": 16}, "whole groups of 32, 64 or 128"),
        ("qwen3", {"codebook": "nvfp4"}, "has the 'nvfp4' codebook"),
        ("mixtral", {"codebook": "affine", "skip": "layers.0"}, "needs every expert packed"),
    ],
)
def test_what_mlx_cannot_hold_is_refused(runnable, tmp_path, name, options, message):
    with pytest.raises(ValueError, match=message):
        export(quantize(runnable(name), **options), tmp_path / "out", "mlx")
    assert not list(tmp_path.iterdir())


@needs_mlx
@pytest.mark.runtime
@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, "affine") for name in IN_TABLE if name != "gpt2"), *(("qwen3", each) for each in list(OPTIONS)[1:4])],
)
def test_mlx_lm_gives_our_logits(runnable, tmp_path, monkeypatch, name, options):
    monkeypatch.setattr(mlx, "find_spec", lambda name: None)  # the check below is the stricter one
    own = {key: value for key, value in OPTIONS[options].items() if key != "overrides" or name != "phi3"}
    model = quantize(runnable(name, **SIMPLER.get(name, {})), **own, **EXACT)
    export(model, tmp_path, "mlx")
    assert difference_in_mlx(model, tmp_path) < 1e-4


@needs_mlx
@pytest.mark.runtime
def test_an_export_that_mlx_lm_gets_wrong_is_not_kept(runnable, tmp_path, monkeypatch):
    model, encode = quantize(runnable("qwen3"), export_format="mlx"), mlx_writer.encode
    export(model, tmp_path / "right", "mlx")
    monkeypatch.setattr(
        mlx_writer, "encode", lambda weight, dtype: encode(weight.with_tensors({"scale": -weight.scale}), dtype)
    )
    with pytest.raises(ValueError, match="In mlx-lm the export's logits differ"):
        export(model, tmp_path / "wrong", "mlx")
    assert not (tmp_path / "wrong").exists()
