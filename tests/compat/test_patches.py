"""The table of patches: it matches the installed libraries and the manual, and a lost target costs one feature."""

import importlib.util
import inspect
import re
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from support.foreign import PEERS
from support.models import IDS, load, logits, quantize, relative_error, run_python

import hf_quant_plugin
from hf_quant_plugin import QuantConfig
from hf_quant_plugin.compat import patches
from hf_quant_plugin.compat.loader import HAS_CONVERSIONS
from hf_quant_plugin.compat.patches import PATCHES, Scope
from hf_quant_plugin.data import tokenizer
from hf_quant_plugin.integration import spill
from hf_quant_plugin.integration.loading import calibrated

PAGE = Path(__file__).parents[2] / "docs" / "patches.md"
HAS_PEFT = importlib.util.find_spec("peft") is not None
KEYS = [
    key
    for key, patch in PATCHES.items()
    if patch.applies and importlib.util.find_spec(re.split("[.:]", patch.target)[0])
]


def manual_row(patch):
    target = f"`{patch.target.replace(':', '.')}`"
    if patch.names and patch.scope is not Scope.READ:
        target += " (" + ", ".join(f"`{name}`" for name in patch.names) + ")"
    release = {None: "", 4: ", on 4.57", 5: ", from 5"}[patch.only_on] + (
        f".{patch.from_minor}" if patch.from_minor else ""
    )
    return f"| {target} | {patch.scope.value}{release} | {patch.reason} | {patch.without_it} |"


def owner_and_name(patch):
    module, _, path = patch.target.partition(":")
    owner, _, name = path.rpartition(".")
    owner = resolve_name(f"{module}:{owner}")
    classes = owner.__mro__ if isinstance(owner, type) else (owner, *type(owner).__mro__)
    return next(each for each in classes if name in vars(each)), name


@pytest.fixture
def lose(monkeypatch):
    """`lose(key)` has a row name a target that does not exist. transformers itself still needs the real one."""

    def lose(key):
        if not PATCHES[key].applies:
            pytest.skip("this release of transformers does not need the patch")
        monkeypatch.setitem(PATCHES, key, replace(PATCHES[key], target=PATCHES[key].target + "_gone"))
        return patches.describe_loss(key)

    return lose


def test_the_manual_lists_the_table():
    rows = PAGE.read_text("utf-8").partition("|---|---|---|---|\n")[2].splitlines()
    assert rows == [manual_row(patch) for patch in PATCHES.values()]


def test_every_row_is_used_and_every_use_has_a_row():
    source = "\n".join(path.read_text("utf-8") for path in Path(hf_quant_plugin.__file__).parent.rglob("*.py"))
    calls = re.findall(r"patches\.(?:wrap|check|require|describe_loss)\(\s*(\"[^,)]*)", source)
    assert {key for call in calls for key in re.findall(r'"(\w+)"', call)} - {"tp_size"} == set(PATCHES)


@pytest.mark.parametrize("key", KEYS)
def test_a_target_is_there_and_its_removal_is_noticed(key, monkeypatch, caplog):
    assert patches.check(key) and not caplog.text
    patches.require(key)
    monkeypatch.delattr(*owner_and_name(PATCHES[key]))
    if patches.is_present(key):  # that was our wrapper, over an inherited method
        monkeypatch.delattr(*owner_and_name(PATCHES[key]))
    patches.wrap(key, print)
    assert PATCHES[key].without_it in caplog.text and not patches.check(key)
    with pytest.raises(RuntimeError, match=re.escape(PATCHES[key].without_it)):
        patches.require(key)


@pytest.mark.parametrize("key", [key for key in KEYS if PATCHES[key].names])
def test_a_renamed_attribute_is_noticed(key, monkeypatch):
    monkeypatch.setitem(PATCHES, key, replace(PATCHES[key], names=(*PATCHES[key].names, "_renamed_attribute")))
    assert not patches.is_present(key)


def test_imports_succeed_with_every_target_removed():
    keys = [key for key in KEYS if PATCHES[key].scope is Scope.PROCESS and key != "sentence_card"]  # slow to import
    script = f"""
import logging, sys
from importlib.machinery import SourceFileLoader
from pkgutil import resolve_name
logging.basicConfig()
{inspect.getsource(owner_and_name)}
class Patch:
    def __init__(self, target): self.target = target

def remove_targets(library):
    for target in {list(dict.fromkeys(PATCHES[key].target for key in keys))}:
        if target.startswith(library):
            delattr(*owner_and_name(Patch(target)))

def execute_then_remove(loader, module, execute=SourceFileLoader.exec_module):
    execute(loader, module)
    if module.__name__ == "peft":
        remove_targets("peft")

SourceFileLoader.exec_module = execute_then_remove
import transformers.modeling_layers, transformers.generation.utils  # which import some of the targets
remove_targets("transformers")
import hf_quant_plugin
assert "peft" not in sys.modules
{"import peft" if HAS_PEFT else ""}
"""
    output = run_python("-c", script)
    assert [key for key in keys if patches.describe_loss(key) not in output] == []


@pytest.mark.parametrize("key", ["load_report", "import_notice", "upload", "experts_config", "register_experts"])
def test_a_load_warns_of_a_lost_convenience_and_gives_the_same_model(tiny, tmp_path, lose, caplog, key):
    model = quantize(tiny("mixtral" if "experts" in key else "llama"), method="rtn", int8_activations=False, fuse=False)
    model.save_pretrained(tmp_path)
    message = lose(key)
    assert relative_error(logits(quantize(tmp_path, int8_activations=False, fuse=False)), logits(model)) < 1e-5
    assert message in caplog.text


@pytest.mark.parametrize("key", ["key_renaming", "stored_dtypes", "tied_weights", "save_conversions"])
def test_a_round_trip_that_would_go_wrong_is_refused(tiny, tmp_path, lose, key):
    with pytest.raises(RuntimeError, match=re.escape(lose(key))):
        quantize(tiny("gpt2"), method="rtn", embedding_bits=8).save_pretrained(tmp_path)
        load(tmp_path)


@pytest.mark.parametrize("key", ["choose_quantizer", "load_arguments"])
def test_an_import_that_could_misread_the_codes_is_refused(lose, key):
    folder = next(folder for name, folder in PEERS.items() if "gptq" in name)
    with pytest.raises(RuntimeError, match=re.escape(lose(key))):
        quantize(folder)


def test_a_large_save_warns_if_it_cannot_find_its_folder(tiny, tmp_path, lose, caplog, monkeypatch):
    model = quantize(tiny(), method="rtn")
    monkeypatch.setattr(spill, "MOST_IN_MEMORY", -1)
    message = lose("save_folder")
    model.save_pretrained(tmp_path)
    assert message in caplog.text and torch.equal(logits(load(tmp_path)), logits(model))


def test_a_load_whose_arguments_are_unknown_ignores_none_in_silence(tiny, lose, caplog, monkeypatch):
    message = lose("load_arguments")
    with pytest.raises(RuntimeError, match="max_memory"):
        load(tiny(), quantization_config=QuantConfig(calibration=IDS), device_map="auto", max_memory={"cpu": "1GB"})
    if not HAS_CONVERSIONS:  # where even the files are unknown
        with pytest.raises(RuntimeError, match=re.escape(message)):
            quantize(tiny())
        return
    assert quantize(tiny(), method="rtn").model.layers[0].mlp.up_proj.quant.bits == 4
    assert message in caplog.text

    def load_tokenizer(*args, **options):
        assert options["local_files_only"] is True
        return tokenizer.load_tokenizer(*args, **options)

    monkeypatch.setattr(calibrated, "load_tokenizer", load_tokenizer)
    with pytest.raises(ValueError, match="tokenizer"):
        load(tiny(), quantization_config=QuantConfig(calibration=["a text"]), local_files_only=True)


@pytest.mark.skipif(not HAS_CONVERSIONS, reason="transformers 4 has no experts interface")
def test_packed_experts_run_the_registered_function_whatever_replaces_batched_mm(tiny, monkeypatch):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    functions, calls = ALL_EXPERTS_FUNCTIONS._global_mapping, []
    registered = functions["packed_experts"]
    monkeypatch.setitem(functions, "batched_mm", None)
    monkeypatch.setitem(functions, "packed_experts", lambda *args: calls.append(args[0]) or registered(*args))
    model = quantize(tiny("mixtral"), method="rtn", skip="layers.1", fuse=False)
    model.set_experts_implementation("eager")
    logits(model)
    assert calls == [model.model.layers[0].mlp.experts]
