import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard
from support.calibrating import same_tensors
from support.commands import as_json, contents, refusal, run
from support.mock_hub import READ_TOKEN
from support.models import edited_copy, load, quantize

QUICK = ("--method", "rtn", "--eval-windows", 0)
REPO = "someone/small"


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr("hf_quant_plugin.cli.hub.time", SimpleNamespace(sleep=(waits := []).append))
    return waits


def test_from_the_hub_to_a_branch_for_each_width(hub, model):
    hub.repos |= {"maker/tiny": contents(model), REPO: {"README.md": b"Mine.", "pytorch_model.bin": b""}}
    command = ("quantize", "maker/tiny", "out", "--bits", "3,4", *QUICK, "--push-to-hub", REPO)
    assert [each["url"] for each in as_json(*command)] == [f"{hub.url}/{REPO}/tree/tiny-{n}bit" for n in (3, 4)]
    files = hub.branches[REPO, "tiny-3bit"]
    assert files.keys() == contents(Path("out/tiny-3bit")).keys() and len(hub.repos[REPO]) == 2
    page = ModelCard(files["README.md"].decode())
    assert (page.data.base_model, page.data.license) == ("maker/tiny", "mit")
    exec(re.search("```python\n(.*?)```", page.text, re.DOTALL)[1], names := {})
    assert same_tensors(names["model"], quantize(model, method="rtn", bits=3))

    assert as_json("eval", "out/tiny-3bit", "--windows", 1)[0]["kl"] > 0  # it finds the original by itself
    assert as_json("inspect", "maker/tiny")["format"] == "dense"
    shutil.rmtree("out")
    assert [each["status"] for each in as_json(*command)] == ["skipped"] * 2 and hub.commits == 2


def test_a_revision_is_honoured(hub, model):
    other = edited_copy(model, Path("other"), lambda tensors: tensors["model.norm.weight"].mul_(2))
    hub.repos["maker/tiny"], hub.branches["maker/tiny", "v2"] = contents(model), contents(other)
    run("quantize", "maker/tiny", "out", "--revision", "v2", *QUICK)
    assert same_tensors(load(Path("out")), quantize(other, method="rtn"))
    assert "another revision" in refusal("quantize", "maker/tiny", "out", *QUICK)
    assert "no branch, tag or commit 'v3'" in refusal("quantize", "maker/tiny", "more", "--revision", "v3")
    assert "neither a folder nor a model" in refusal("quantize", "maker/absent", "more")


@pytest.mark.parametrize(
    ("token", "faults", "message"),
    [
        ("", {}, "needs a token"),
        ("hf_wrong", {}, "refused your token"),
        (READ_TOKEN, {}, "can only read"),
        (None, {"/repos/create": [403]}, "refused your token"),
        (None, {"/preupload/": [403]}, "refused your token"),
    ],
)
def test_a_token_that_cannot_write_is_refused_before_the_work(hub, model, monkeypatch, token, faults, message):
    if token is not None:
        monkeypatch.setenv("HF_TOKEN", token)
    hub.faults |= faults
    assert message in refusal("quantize", model, "out", "--push-to-hub", REPO) and not os.listdir()


@pytest.mark.parametrize(("faults", "expected"), [([429, 429], [7, 7]), (["drop", 503], [1, 4])])
def test_a_rate_limit_or_a_dropped_connection_is_waited_out(hub, model, waits, faults, expected):
    hub.faults["/commit/"] = list(faults)
    run("quantize", model, "out", *QUICK, "--push-to-hub", "small", "--private")
    assert waits == expected and hub.commits == 1 and hub.private == {REPO}
    assert hub.repos[REPO]["model.safetensors"] == Path("out/model.safetensors").read_bytes()


def test_an_upload_that_fails_keeps_the_result_and_is_all_that_runs_again(hub, model, waits):
    hub.faults["/commit/"] = ["drop"] * 5
    command = ("quantize", model, "out", *QUICK, "--push-to-hub", REPO)
    assert "Run the same command later" in refusal(*command) and hub.repos[REPO] == {}
    Path("out/private.txt").touch()
    with open("out/README.md", "a") as page:
        page.write("My own words.")
    assert "Quantizing" not in run(*command).stderr
    assert b"My own words." in hub.repos[REPO]["README.md"] and "private.txt" not in hub.repos[REPO]


def test_a_repository_is_overwritten_only_with_the_flag(hub, model):
    hub.repos[REPO] = {"model-00001-of-00002.safetensors": b"old", "notes.md": b"Mine."}
    command = ("quantize", model, "out", *QUICK, "--push-to-hub", REPO)
    assert "holds other files" in refusal(*command)
    assert "is public" in refusal(*command, "--overwrite", "--private") and not os.listdir()
    run(*command, "--overwrite")
    assert hub.repos[REPO].keys() == {*contents(Path("out")), "notes.md"}


def test_a_dry_run_makes_no_repository(hub, model):
    assert as_json("quantize", model, "out", "--push-to-hub", REPO, "--dry-run")[0]["status"] == "planned"
    assert not hub.repos
