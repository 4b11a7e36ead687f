"""`--format gguf` and `--format mlx`."""

import shutil
from pathlib import Path

import pytest
import transformers
from support.commands import CARD, as_json, refusal, run
from support.gguf_files import SAVED, edited, to_floats

from hf_quant_plugin.formats.gguf.header import read_header

QUICKLY = ("--eval-windows", 0)


@pytest.fixture
def source(runnable):
    folder = shutil.copytree(runnable("mistral", hidden_size=256, intermediate_size=256, num_hidden_layers=1), "tiny")
    Path(folder, "README.md").write_text(CARD)
    Path(folder, "LICENSE").write_text("The terms.")
    return folder


def test_a_result_is_measured_uploaded_reused_and_taken_by_the_other_commands(source, hub):
    command = ("quantize", source, "out", "--format", "gguf", "--codebook", "Q4_K_M", "--eval-windows", 1)
    [forecast] = as_json(*command, "--dry-run")
    [result] = as_json(*command, "--push-to-hub", "someone/small")
    files = ["LICENSE", "Modelfile", "README.md", "hf_quant.json", "model-Q4_K_M.gguf"]
    assert sorted(path.name for path in Path("out").iterdir()) == sorted(hub.repos["someone/small"]) == files
    assert result["evaluation"]["kl"] > 0 and forecast["bytes"] == pytest.approx(result["bytes"], rel=0.05)
    card = hub.repos["someone/small"]["README.md"].decode()
    assert "license: mit" in card and "hf download someone/small" in card and "llama-cli -m model-Q4_K_M.gguf" in card
    assert as_json(*command)[0]["status"] == "skipped"

    described = as_json("inspect", "out")
    assert (described["format"], described["evaluation"]) == ("gguf", result["evaluation"])
    [converted] = as_json("export", "out", "native", "--format", "native")
    assert converted["evaluation"] == result["evaluation"] and Path("native/LICENSE").exists()


def test_each_width_gets_its_own_types(source):
    run("quantize", source, "out", "--format", "gguf", "--bits", "3,8", *QUICKLY)
    found = sorted(path.relative_to("out").as_posix() for path in Path("out").glob("*/*.gguf"))
    assert found == ["tiny-3bit/model-Q3_K_S.gguf", "tiny-8bit/model-Q8_0.gguf"]


def test_a_saved_model_and_a_gguf_file_are_exported(source):
    run("quantize", source, "native", "--codebook", "q5_k", *QUICKLY)
    run("export", "native", "first", "--format", "gguf")
    run("export", "first/model-Q5_K_S.gguf", "second", "--format", "gguf")
    assert Path("second/model-Q5_K_S.gguf").read_bytes() == Path("first/model-Q5_K_S.gguf").read_bytes()


def test_an_architecture_outside_the_table_takes_a_template():
    run("export", SAVED / "starcoder2.gguf", "native", "--format", "native")
    assert "--template" in refusal("export", "native", "out", "--format", "gguf")
    run("export", "native", "out", "--format", "gguf", "--template", SAVED / "starcoder2.gguf")
    assert read_header(Path("out/model-Q8_0.gguf")).architecture == "starcoder2"


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 cannot initialise this StableLM")
def test_a_file_of_floats_is_quantized_to_another():
    edited(SAVED / "stablelm.gguf", "f32.gguf", to_floats)
    run("quantize", "f32.gguf", "out", "--format", "gguf", "--bits", 5, *QUICKLY)
    assert read_header(Path("out/model-Q5_0.gguf")).architecture == "stablelm"


def test_a_dry_run_refuses_what_the_run_would(runnable, source):
    assert "needs a template" in refusal("quantize", runnable("olmo"), "out", "--format", "gguf", "--dry-run")
    assert "no such type" in refusal("quantize", source, "out", "--format", "gguf", "--bits", "4,7", "--dry-run")
    assert "gguf format" in refusal("quantize", source, "out", "--template", SAVED / "llama.gguf", "--dry-run")
    assert "missing.gguf" in refusal("quantize", source, "out", "--format", "gguf", "--template", "missing.gguf")


def test_an_mlx_result_has_its_card_and_opens_again(source):
    run("quantize", source, "out", "--format", "mlx", "--bits", 3, *QUICKLY)
    card = Path("out/README.md").read_text()
    assert "library_name: mlx" in card and "from mlx_lm import" in card
    assert as_json("inspect", "out")["format"] == "mlx"
