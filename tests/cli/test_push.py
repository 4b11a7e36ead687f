"""`push_to_hub` from Python. These tests are here for the mock Hub that this folder's tests have."""

from pathlib import Path

import pytest
import torch
from support.commands import contents
from support.models import load, logits, quantize

REPO = "someone/small"
SHARDED = {"max_shard_size": "80KB"}


@pytest.fixture(scope="module")
def packed(tiny):
    return quantize(tiny(), method="rtn")


@pytest.fixture(autouse=True)
def transformers_on_the_mock(hub, monkeypatch):
    from transformers.utils import hub as helpers

    if hasattr(helpers, "hf_api"):  # it may keep a client from an earlier test
        monkeypatch.setattr(helpers.hf_api(), "endpoint", hub.url)


def test_a_save_with_a_push_uploads_its_own_files_and_removes_the_weights_that_they_replace(hub, packed):
    hub.repos[REPO] = {"model.safetensors": b"old", "model.fp16.safetensors": b"a variant"}
    Path("local").mkdir()
    Path("local/private.txt").touch()
    packed.save_pretrained("local", push_to_hub=True, repo_id=REPO, **SHARDED)
    expected = contents(Path("local")) | {"model.fp16.safetensors": b"a variant"}
    del expected["private.txt"]
    assert hub.repos[REPO] == expected and hub.commits == 1 and b"import hf_quant_plugin" in expected["README.md"]


def test_a_push_to_a_new_branch_leaves_out_the_shards_of_main(hub, packed):
    packed.push_to_hub(REPO, **SHARDED)
    packed.push_to_hub(REPO, revision="single")
    assert [name for name in hub.branches[REPO, "single"] if name.startswith("model")] == ["model.safetensors"]
    assert "model.safetensors.index.json" in hub.repos[REPO]


def test_a_failed_upload_keeps_the_local_save_and_the_repository_is_named_after_the_folder(hub, packed):
    hub.faults["/commit/"] = [403]
    with pytest.raises(OSError, match="Mock fault"):
        packed.save_pretrained("small", push_to_hub=True)
    assert torch.equal(logits(load(Path("small"))), logits(packed))
    assert [name.partition("/")[2] for name in hub.repos] == ["small"]
    packed.push_to_hub(REPO)
    assert b"import hf_quant_plugin" in hub.repos[REPO]["README.md"]
