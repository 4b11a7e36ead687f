"""`--codebook`, through each command."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support.calibrating import same_tensors
from support.commands import as_json, refusal, run
from support.models import load, quantize

from hf_quant_plugin import report
from hf_quant_plugin.cli import app
from hf_quant_plugin.methods import LEVEL_CODEBOOKS, Method

UNMEASURED = ("--eval-windows", 0)


@pytest.mark.parametrize("codebook", LEVEL_CODEBOOKS)
def test_the_forecast_the_result_and_its_descriptions_agree_with_the_python_api(model, codebook):
    command = ("quantize", model, "out", "--codebook", codebook.upper(), *UNMEASURED)
    (planned,), (made,) = as_json(*command, "--dry-run"), as_json(*command)
    expected = quantize(model, codebook=codebook)
    assert same_tensors(load(Path("out")), expected)
    stored = sum(tensor.nbytes for tensor in load_file("out/model.safetensors").values())
    assert planned["bytes"] == pytest.approx(stored, rel=0.02)
    assert made["bits_per_weight"] == pytest.approx(report(expected).bits_per_weight)

    found = as_json("inspect", "out")
    assert {layer["codebook"] for layer in found["layers"] if layer["bits"]} == {codebook}
    assert f"{codebook} {found['settings']['bits']}" in run("inspect", "out").stdout
    settings = json.loads(Path("out/hf_quant.json").read_text())["settings"]
    assert settings == {"format": "native", **found["settings"]}
    assert settings["codebook"] == codebook and "symmetric" not in settings
    assert f"| codebook | {codebook} |" in Path("out/README.md").read_text()
    assert codebook in next(flag.help for flag in app.quantize.params if flag.name == "codebook")


def test_a_result_is_reused_only_for_its_own_codebook(model):
    command = ("quantize", model, "out", "--method", "rtn", *UNMEASURED)
    run(*command)
    assert as_json(*command, "--codebook", "uniform")[0]["status"] == "skipped"
    assert re.search("another .*codebook", refusal(*command, "--codebook", "nf4"))
    run(*command, "--codebook", "nf4", "--overwrite")
    assert as_json(*command, "--codebook", "NF4", "--bits", 4)[0]["status"] == "skipped"
    assert "another codebook" in refusal(*command, "--codebook", "mxfp4")
    assert re.search("another .*codebook", refusal(*command))


def test_a_batch_names_its_results_after_the_codebook(model):
    other = shutil.copytree(model, "other")
    found = as_json("quantize", model, other, "all", "--codebook", "nf4", *UNMEASURED, "--dry-run")
    assert [Path(each["folder"]).name for each in found] == ["tiny-nf4", "other-nf4"]
    assert "nf4 codebook has bits=4" in refusal("quantize", model, "all", "--codebook", "nf4", "--bits", "4,8")


def test_a_dry_run_times_the_codebook_that_it_is_given(model, monkeypatch):
    timed, stock = set(), Method.quantize
    monkeypatch.setattr(Method, "quantize", lambda *args: timed.add(args[2].codebook) or stock(*args))
    run("quantize", model, "out", "--codebook", "fp8", *UNMEASURED, "--dry-run")
    assert timed == {"fp8"}


@pytest.mark.parametrize("format", ["gptq", "awq", "hqq"])
def test_a_format_that_lacks_the_codebook_refuses_it(model, format):
    message = refusal("quantize", model, "out", "--codebook", "nf4", "--format", format, "--dry-run")
    assert f"Cannot export to '{format}'" in message and "nf4" in message and not os.listdir()
