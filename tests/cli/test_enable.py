"""Each check starts a fresh Python, which treats a folder of the test as its site-packages."""

import pytest
from support.commands import run
from support.models import run_python

from hf_quant_plugin.cli import enabling


@pytest.fixture
def site(tmp_path, monkeypatch):
    (folder := tmp_path / "site").mkdir()
    monkeypatch.setattr(enabling, "find_site_packages", lambda: folder)
    for _ in range(2):
        run("enable")
    return folder


def test_a_checkpoint_opens_with_no_import(site, model, quantized):
    code = f"""
import site, sys
before = set(sys.modules)
site.addsitedir({str(site)!r})
assert not {{"torch", "transformers", "hf_quant_plugin"}} & set(sys.modules)
from transformers import AutoModelForCausalLM
AutoModelForCausalLM.from_pretrained({str(model)!r})
assert "hf_quant_plugin" not in sys.modules
print(type(AutoModelForCausalLM.from_pretrained({str(quantized)!r}).model.layers[0].mlp.up_proj).__module__)
"""
    assert run_python("-c", code).splitlines()[-1].startswith("hf_quant_plugin.")


def test_it_does_no_harm_once_the_package_is_gone(site):
    (site / "peft").mkdir()
    (site / "peft/config.py").write_text("class PeftConfigMixin:\n  def from_json_file(): return 'hf_quant_plugin'")
    start = f"import site; site.addsitedir({str(site)!r})"
    read = "from peft.config import *; f = PeftConfigMixin.from_json_file; print(f.__wrapped__(), f())"
    assert run_python("-I", "-S", "-c", f"{start}; {read}") == "hf_quant_plugin hf_quant_plugin\n"
    next(site.glob("*.py")).unlink()
    assert run_python("-I", "-S", "-c", start) == ""


def test_undo_leaves_no_file(site):
    assert list(site.glob("*.pth"))
    for _ in range(2):
        run("enable", "--undo")
    assert not [path for path in site.rglob("*") if path.is_file()]
