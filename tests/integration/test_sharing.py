"""What someone who is sent a model is told."""

import json

import pytest
import torch
from support.models import edited_copy, load, logits, quantize, read_config

from hf_quant_plugin.integration.address import describe_install, how_to_install


def test_a_saved_model_says_how_to_install_the_package(tiny, tmp_path):
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\nMy own words.\n")
    model = quantize(tiny())
    for _ in range(2):
        model.save_pretrained(tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert card.startswith("---\nlicense: mit\n---\nMy own words.\n") and card.count(how_to_install()) == 1
    assert how_to_install() in read_config(tmp_path)["experts_implementation"]


def test_the_first_notice_still_opens(tiny, tmp_path):
    notice = (
        "This model is quantized: `import hf_quant_plugin` before loading it, and do not pass quantization_config=None"
    )
    (model := quantize(tiny())).save_pretrained(tmp_path / "new")
    old = edited_copy(tmp_path / "new", tmp_path / "old", config=lambda c: c.update(experts_implementation=notice))
    assert torch.equal(logits(load(old)), logits(model))


def from_git(url):
    return json.dumps({"url": url, "vcs_info": {"vcs": "git"}})


@pytest.mark.parametrize(
    ("urls", "origin", "expected"),
    [
        (["Source, https://example.org/a/b"], None, "`pip install git+https://example.org/a/b`"),
        (["Homepage, https://example.org"], None, "https://example.org says how"),
        ([], from_git("https://example.org/a.git"), "`pip install git+https://example.org/a.git`"),
        ([], from_git("https://me:secret@example.org/a.git"), "Ask whoever made"),
        ([], from_git("file:///home/me/clone"), "Ask whoever made"),
        ([], from_git("https://git.internal/a"), "Ask whoever made"),
        ([], json.dumps({"url": "file:///home/me/clone", "dir_info": {}}), "Ask whoever made"),
    ],
)
def test_only_a_public_address_is_given(urls, origin, expected):
    assert expected in describe_install(urls, origin)
