"""`save_pretrained` and `export` under a kill, a full disk and an earlier save."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support.commands import contents
from support.faults import before_each_step, failing_at_each_step, full_disk, states_after_a_kill, visible_files
from support.models import IDS, load, logits, quantize
from transformers import Trainer, TrainingArguments, modeling_utils

from hf_quant_plugin import export
from hf_quant_plugin.integration.peft.base_record import BASE_KEY

SHARDED = {"max_shard_size": "80KB"}
MINE = {"notes.txt": b"Mine.", "runs/log.txt": b"Mine too.", "model_card.safetensors": b"Not weights."}


@pytest.fixture(scope="module")
def old(tiny):
    return quantize(tiny(), method="rtn", symmetric=True)


@pytest.fixture(scope="module")
def new(tiny):
    return quantize(tiny(), method="rtn", bits=3)


def add_own_files(folder):
    (folder / "runs").mkdir()
    for name, data in MINE.items():
        (folder / name).write_bytes(data)


def saved_alone(model, folder, **options):
    model.save_pretrained(folder, **options)
    return contents(folder)


def check_kills(write, folder, expected, scratch):
    """Checks that a kill leaves `folder` as it was or as `expected`. Returns the states just before and after."""
    before = visible_files(folder)
    states = states_after_a_kill(lambda: write(folder), folder, scratch)
    found = [visible_files(state) for state in states]
    switch = found.index(expected)
    assert found == [before] * switch + [expected] * (len(found) - switch) and contents(folder) == expected
    return states[switch - 1], states[switch]


@pytest.mark.parametrize(
    ("earlier", "options"), [("dense", {}), ({}, SHARDED), (SHARDED, {}), ({"max_shard_size": "50KB"}, SHARDED)]
)
def test_a_kill_leaves_the_earlier_model_or_the_new_one(tiny, old, new, tmp_path, earlier, options):
    folder = tmp_path / "model"
    if earlier == "dense":
        old = load(shutil.copytree(tiny(), folder))
        new = quantize(folder, method="rtn", bits=3)
    else:
        old.save_pretrained(folder, **earlier)
    add_own_files(folder)
    expected = saved_alone(new, tmp_path / "alone", **options) | MINE
    assert ("model.safetensors" in expected) != bool(options)
    before, after = check_kills(lambda path: new.save_pretrained(path, **options), folder, expected, tmp_path / "kills")
    for state, model in ((before, old), (after, new)):
        assert torch.equal(logits(load(state)), logits(model))
        new.save_pretrained(state, **options)
        assert contents(state) == expected and not any(path.is_symlink() for path in state.iterdir())


@pytest.mark.slow
def test_an_error_at_any_step_leaves_the_source_or_the_new_model(tiny, new, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    outcomes = (contents(folder), saved_alone(new, tmp_path / "alone", **SHARDED))
    seen = set()
    for _ in failing_at_each_step(lambda: new.save_pretrained(folder, **SHARDED)):
        seen.add(outcomes.index(visible_files(folder)))
        shutil.rmtree(folder)
        shutil.copytree(tiny(), folder)
    assert seen == {0, 1}


def test_a_disk_that_fills_during_the_weights_changes_nothing(tiny, new, tmp_path, monkeypatch):
    def write_half(tensors, path, **_):
        Path(path).write_bytes(b"half")
        raise full_disk()

    monkeypatch.setattr(modeling_utils, "safe_save_file", write_half)
    source = shutil.copytree(tiny(), tmp_path / "source")
    for folder in (source, tmp_path / "new" / "folder"):
        with pytest.raises(OSError, match="No space"):
            new.save_pretrained(folder)
    assert os.listdir(tmp_path) == ["source"] and contents(source) == contents(tiny())


def test_a_variant_replaces_only_its_own_files(new, tmp_path, caplog):
    expected = saved_alone(new, tmp_path / "alone", **SHARDED)
    expected |= saved_alone(new, tmp_path / "variant", variant="v1.5", **SHARDED)
    for options in ({"variant": "v1.5"}, {}, {"variant": "v1.5", **SHARDED}, SHARDED):
        new.save_pretrained(tmp_path / "both", **options)
    assert contents(tmp_path / "both") == expected and "also holds" not in caplog.text
    assert torch.equal(logits(load(tmp_path / "both", variant="v1.5")), logits(new))


def test_weights_that_lose_their_config_are_named_and_do_not_load_as_the_new_model(tiny, new, tmp_path, caplog):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    new.save_pretrained(folder, variant="small")
    assert "also holds model.safetensors, which will no longer load" in caplog.text
    assert (folder / "model.safetensors").read_bytes() == (tiny() / "model.safetensors").read_bytes()
    with pytest.raises(ValueError):
        load(folder)


def test_a_rank_that_is_not_the_main_one_writes_no_file(old, new, tmp_path):
    before = saved_alone(old, tmp_path)
    new.save_pretrained(tmp_path, is_main_process=False)
    assert contents(tmp_path) == before


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 has no such option")
def test_a_distributed_checkpoint_is_refused(new, tmp_path):
    with pytest.raises(ValueError, match="Leave out distributed_checkpoint"):
        new.save_pretrained(tmp_path, distributed_checkpoint=True)


def test_other_models_are_saved_as_transformers_saves_them(tiny, tmp_path):
    for number, model in enumerate((load(tiny()), quantize(tiny(), method="rtn").dequantize())):
        folder, seen = tmp_path / str(number), set()
        with before_each_step(lambda folder=folder, seen=seen: seen.update(path.name for path in folder.glob("*"))):
            model.save_pretrained(folder)
        assert "config.json" in seen and not any(name.startswith(".hf_quant") for name in seen)


def adapted(tiny, alpha, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], lora_alpha=alpha, init_lora_weights=False)
    return peft.get_peft_model(quantize(tiny(), method="rtn"), config, **options)


@pytest.mark.parametrize("name", ["default", "other"])
def test_an_adapters_weights_and_settings_change_together(tiny, tmp_path, name):
    first, second = (adapted(tiny, alpha, adapter_name=name) for alpha in (8, 32))
    for folder in (tmp_path / "adapter", tmp_path / "alone"):
        folder.mkdir()
        (folder / "README.md").write_text("My own words.")
    first.save_pretrained(tmp_path / "adapter")
    first.save_pretrained(tmp_path / "alone", safe_serialization=False)
    expected = saved_alone(second, tmp_path / "alone", safe_serialization=False)
    assert b"My own words." in expected["README.md"]
    check_kills(
        lambda path: second.save_pretrained(path, safe_serialization=False),
        tmp_path / "adapter",
        expected,
        tmp_path / "kills",
    )


def test_an_adapters_config_is_never_without_its_base(tiny, tmp_path):
    first, second = (adapted(tiny, alpha).peft_config["default"] for alpha in (8, 32))
    first.save_pretrained(tmp_path / "adapter")
    expected = saved_alone(second, tmp_path / "alone")
    assert BASE_KEY in json.loads(expected["adapter_config.json"])
    check_kills(second.save_pretrained, tmp_path / "adapter", expected, tmp_path / "kills")


def test_a_model_saved_beside_an_adapter_warns_of_it(tiny, new, tmp_path, caplog):
    adapted(tiny, 8).save_pretrained(tmp_path)
    new.save_pretrained(tmp_path)
    assert "also holds an adapter" in caplog.text


def test_a_trainers_checkpoint_never_has_weights_without_their_config(tiny, tmp_path):
    arguments = TrainingArguments(str(tmp_path / "run"), max_steps=1, save_steps=1, report_to=[], use_cpu=True)
    trainer = Trainer(adapted(tiny, 8), arguments, train_dataset=[{"input_ids": IDS[0], "labels": IDS[0]}])
    counts = set()
    with before_each_step(lambda: counts.add(sum(path.exists() for path in tmp_path.glob("run/*/adapter_*")))):
        trainer.train()
    assert counts == {0, 2} and not list(tmp_path.rglob(".hf_quant*"))


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_export_is_whole_or_can_be_run_again(tiny, tmp_path, exists):
    model, root = quantize(tiny(hidden_size=128, intermediate_size=256), method="rtn"), tmp_path / "root"
    (root / "out" if exists else root).mkdir(parents=True)
    states = states_after_a_kill(lambda: export(model, root / "out", "gptq"), root, tmp_path / "kills")
    expected = contents(root / "out")
    assert all(visible_files(state / "out") in ({}, expected) for state in states)
    last_unfinished = [state for state in states if not visible_files(state / "out")][-1]
    export(model, last_unfinished / "out", "gptq")
    assert os.listdir(last_unfinished) == ["out"] and contents(last_unfinished / "out") == expected


ON_A_FULL_DISK = """
import os, shutil, sys
from pathlib import Path
from support.commands import contents, run
from support.models import quantize
from hf_quant_plugin import export
from hf_quant_plugin.cli.disk_space import DiskBudget

source, disk = map(Path, sys.argv[1:])
model = quantize(shutil.copytree(source, disk / "source"), method="rtn")
command = ("quantize", source, disk / "out", "--method", "rtn", "--eval-windows", 0, "--overwrite")
run(*command, "--bits", 2)
DiskBudget.reserve = lambda *_: None  # as when something else fills the disk during the run
writes = (
    lambda: model.save_pretrained(disk / "source"),
    lambda: export(model, disk / "export", "gptq"),
    lambda: run(*command),
)
for write in writes:
    for room in (0, 4096, 60_000):
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - room))
        before = contents(disk), sorted(disk.rglob("*"))
        try:
            write()
        except Exception as error:
            print("Refused:", "No space" in str(error))
        assert (contents(disk), sorted(disk.rglob("*"))) == before
        os.remove(disk / "filler")
    write()
"""


@pytest.mark.slow
def test_a_disk_that_is_really_full(tiny, tmp_path, pytestconfig):
    # The small disk exists only in a private namespace of the new process.
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=5m none "$0" && exec "$@"', str(tmp_path)]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("needs to mount a small disk")
    script = [sys.executable, "-c", ON_A_FULL_DISK, tiny(hidden_size=128, intermediate_size=256), tmp_path]
    result = subprocess.run([*mount, *script], cwd=pytestconfig.rootpath / "tests", capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("Refused: True") == 9, result.stdout + result.stderr[-3000:]
