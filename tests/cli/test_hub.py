import errno
import json
import os
import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from support.calibrating import same_tensors
from support.commands import as_json, contents, refusal, run
from support.mock_hub import READ_TOKEN, Answer
from support.models import edited_copy, load, quantize

from hf_quant_plugin.cli.hub_errors import call_hub

QUICK = ("--method", "rtn", "--eval-windows", 0)
REPO = "someone/small"
JSON = {"Content_Type": "application/json"}
BAD_GATEWAY = Answer(502, b"<html><body><h1>502 Bad Gateway</h1></body></html>", {"Content_Type": "text/html"})


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr("hf_quant_plugin.cli.hub_errors.time", SimpleNamespace(sleep=(waits := []).append))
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


@pytest.mark.parametrize("path", ["/repos/create", "/commit/"])
def test_a_full_quota_is_told_in_the_servers_words_and_not_blamed_on_the_token(hub, model, waits, path):
    hub.faults[path] = [Answer(403, {"error": "Private repository storage limit reached"}, JSON)]
    message = refusal("quantize", model, "out", *QUICK, "--push-to-hub", REPO)
    assert "Private repository storage limit reached" in message and "token" not in message and not waits


@pytest.mark.parametrize(
    ("path", "fault", "expected"),
    [
        ("/commit/", Answer(429, {}, {"RateLimit": '"api";r=0;t=55'}), [56]),
        ("/whoami", Answer(429, {}, {"RateLimit": '"api";r=0;t=55'}), [56]),
        ("/commit/", Answer(429, {}, {"RateLimit": '"api";r=490;t=55', "Retry_After": 9}), [9]),
        ("/validate-yaml", BAD_GATEWAY, [1]),
        ("/commit/", BAD_GATEWAY, [1]),
    ],
)
def test_the_hubs_own_forms_of_error_are_waited_out(hub, model, waits, path, fault, expected):
    hub.faults[path] = [fault]
    run("quantize", model, "out", *QUICK, "--push-to-hub", REPO)
    assert waits == expected and hub.commits == 1


def test_giving_up_names_the_cause(hub, model, waits):
    command = ("quantize", model, "out", *QUICK, "--push-to-hub", REPO)
    hub.faults["/validate-yaml"] = [BAD_GATEWAY] * 5
    assert "not JSON: 502 Bad Gateway" in refusal(*command) and len(waits) == 4
    hub.faults["/commit/"] = [Answer(429, {}, {"RateLimit": '"api";r=0;t=3000'})]
    assert "rate limit" in (message := refusal(*command)) and "in 3001 s" in message and len(waits) == 4


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyError("a bug")])
def test_a_fault_on_this_machine_is_not_blamed_on_the_connection(waits, error):
    with pytest.raises(type(error)) as raised:
        call_hub(Mock(side_effect=error), REPO)
    assert raised.value is error and not waits


def test_a_request_that_the_client_has_retried_is_not_retried_again(hub, model, waits, monkeypatch):
    clock = SimpleNamespace(**{**vars(time), "sleep": (client_waits := []).append})
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
    hub.faults["/blobs/"] = [503] * 50
    assert "Gave up on the Hub (error 503" in refusal("quantize", model, "out", *QUICK, "--push-to-hub", REPO)
    assert client_waits and not waits


def test_a_result_on_the_hub_is_reused_only_while_it_is_whole_and_up_to_date(hub, model):
    source = Path(shutil.copytree(model, "source"))
    command = ("quantize", source, "out", *QUICK, "--push-to-hub", REPO)
    run(*command)
    shutil.rmtree("out")
    whole = dict(hub.repos[REPO])
    assert as_json(*command)[0]["status"] == "skipped" and "model.safetensors" not in hub.downloads
    for name in ("model.safetensors", "tokenizer.json"):
        hub.repos[REPO] = {**whole, name: whole[name][:-1] + b"?"}
        assert f"damaged or edited files ({name})" in refusal(*command)
        del hub.repos[REPO][name]
        assert f"lost files ({name})" in refusal(*command)

    hub.repos[REPO] = {**whole, "notes.md": b"Mine."}
    for name in ("chat_template.jinja", "LICENSE"):
        (source / name).unlink()
    assert "made from another LICENSE, chat_template.jinja" in refusal(*command)
    run(*command, "--overwrite")
    assert hub.repos[REPO].keys() == whole.keys() - {"chat_template.jinja", "LICENSE"} | {"notes.md"}


@pytest.mark.parametrize("moment", ["/repos/create", "/commit/"])
def test_files_that_reach_the_branch_during_the_run_are_not_replaced(hub, model, waits, moment):
    hub.repos[REPO] = {}
    hub.faults[moment] = [lambda: hub.repos[REPO].update({"model.safetensors": b"theirs"})]
    assert "holds other files" in refusal("quantize", model, "out", *QUICK, "--push-to-hub", REPO)
    assert hub.repos[REPO] == {"model.safetensors": b"theirs"}


def test_the_originals_size_is_that_of_its_files_also_before_they_are_downloaded(hub, model):
    # The config says that the weights are half as wide as they are.
    edited_copy(model, Path("source"), config=lambda settings: settings.update(dtype="bfloat16"))
    hub.repos["maker/tiny"] = contents(Path("source"))
    (planned,) = as_json("quantize", "maker/tiny", "out", *QUICK, "--dry-run")
    assert planned["original_bytes"] == (model / "model.safetensors").stat().st_size
    assert "model.safetensors" not in hub.downloads
    run("quantize", "maker/tiny", "out", *QUICK)
    stored = sum(tensor.nbytes for tensor in load_file(model / "model.safetensors").values())
    assert json.loads(Path("out/hf_quant.json").read_text())["original_bytes"] == stored
    assert f"| {stored / 1e6:.1f} MB |" in Path("out/README.md").read_text()


def test_a_dry_run_makes_no_repository(hub, model):
    assert as_json("quantize", model, "out", "--push-to-hub", REPO, "--dry-run")[0]["status"] == "planned"
    assert not hub.repos
