"""When `hf-quant` skips a result, and what it does to one that it replaces."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.commands import as_json, contents, refusal, run
from support.faults import states_after_a_kill, visible_files
from support.models import quantize

from hf_quant_plugin.calibration.run_settings import code_versions
from hf_quant_plugin.cli import job, runner
from hf_quant_plugin.reports.record import read_record

SAVED = Path(__file__).parents[1] / "saved" / "command-1"
QUICK = ("--method", "rtn", "--eval-windows", 0)
FEW_SAMPLES = ("--calibration-samples", 2, "--calibration-length", 16, "--eval-windows", 0)
TEXT = "A line of text, and then\nanother, which is longer than the first.\n" * 3
COMMAND = ("quantize", "source", "out", *QUICK)


@pytest.fixture(autouse=True)
def source():
    """The model that the saved results were made from, with the file times that it had then."""
    shutil.copytree(SAVED / "source", "source")
    for path in Path("source").iterdir():
        os.utime(path, (1e9, 1e9))
    return Path("source")


def status(*command):
    return as_json(*command)[0]["status"]


def change_last_byte(path):
    """Keeps the file's size and time. In JSON, this turns the last line break into a space."""
    before, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-1] + (b" " if data[-1:] != b" " else b"!"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_change_to_any_file_of_the_source_is_noticed(source):
    run(*COMMAND)
    for path in sorted(source.iterdir()):
        kept = path.read_bytes()
        change_last_byte(path)
        assert f"made from another {path.name}." in refusal(*COMMAND)
        path.write_bytes(kept)
    (source / "optimizer.pt").touch()
    assert status(*COMMAND, "--overwrite") == "skipped"  # the files are newer now, but the same

    (source / "chat_template.jinja").write_text("{{ messages }}")
    assert status(*COMMAND, "--overwrite") == "done"
    assert Path("out/chat_template.jinja").read_text() == "{{ messages }}"
    (source / "preprocessor_config.json").write_text("{}")
    assert "another preprocessor_config.json" in refusal(*COMMAND)


def test_a_change_to_the_code_or_to_another_tokenizer_is_noticed(source):
    other = Path(shutil.copytree(source, "other"))
    settings = json.loads((other / "tokenizer_config.json").read_text())
    (other / "processor_config.json").write_text(json.dumps({**settings, "auto_map": {"AutoProcessor": "code.Own"}}))
    (other / "code.py").write_text("x = 1\n")
    run(*COMMAND, "--tokenizer", other)
    assert "another trust_remote_code" in refusal(*COMMAND, "--tokenizer", other, "--trust-remote-code")
    for name in ("code.py", "tokenizer.json"):
        change_last_byte(other / name)
    assert "another code.py, tokenizer.json" in refusal(*COMMAND, "--tokenizer", other)


def test_a_flag_that_changes_the_measurement_is_noticed():
    command = ("quantize", "source", "out", "--method", "rtn", "--eval-windows", 1)
    run(*command)
    assert status(*command, "--int8-activations") == "skipped"
    assert "another int8_activations" in refusal(*command, "--no-int8-activations")


def test_an_export_notices_a_change_to_its_source():
    run(*COMMAND)
    run(*(command := ("export", "out", "copy", "--format", "native")))
    assert status(*command) == "skipped"
    change_last_byte(Path("out/chat_template.jinja"))
    assert "another chat_template.jinja" in refusal(*command)


def test_a_result_that_is_not_whole_is_not_skipped():
    run(*COMMAND)
    whole = contents(out := Path("out"))
    for name in read_record(out).files:
        change_last_byte(out / name)
        assert f"damaged or edited files ({name})" in refusal(*COMMAND)
        (out / name).write_bytes(whole[name])
    (out / "adapter_config.json").touch()
    assert "gained files (adapter_config.json)" in refusal(*COMMAND)
    for name in ("model.safetensors", "hf_quant.json"):
        os.truncate(out / name, 100)
        assert "--overwrite" in refusal(*COMMAND)
        assert status(*COMMAND, "--overwrite") == "done" and contents(out) == whole


@pytest.mark.parametrize(
    "change", [{"files": ["../secret"]}, {"files": ["/secret"]}, {"bytes": "1"}, {"evaluation": {"kl": 1.0}}]
)
def test_a_damaged_record_is_named(change):
    Path("hf_quant.json").write_text(json.dumps(json.loads((SAVED / "out/hf_quant.json").read_text()) | change))
    with pytest.raises(ValueError, match=r"hf_quant\.json is damaged"):
        read_record(Path())


def test_a_result_of_the_first_release_is_reused_while_it_is_whole_and_up_to_date(source, hub):
    Path("text.txt").write_text(TEXT)
    command = ("quantize", source, "out", "--method", "rtn", "--eval-text", "text.txt", "--eval-windows", 1)
    out = Path(shutil.copytree(SAVED / "out", "out"))
    assert "checked by size alone" in run(*command).stderr and contents(out) == contents(SAVED / "out")
    measured = json.loads((out / "hf_quant.json").read_text())["evaluation"]
    assert as_json("inspect", out)["evaluation"] == measured
    assert as_json("export", out, "copy", "--format", "native")[0]["evaluation"] == measured
    assert [status(*command, "--push-to-hub", "someone/old") for _ in range(2)] == ["done", "skipped"]

    (source / "tokenizer.json").write_bytes(contents(source)["tokenizer.json"] + b"\n")
    (source / "chat_template.jinja").unlink()
    assert "another chat_template.jinja, tokenizer.json" in refusal(*command)
    os.truncate(out / "model.safetensors", 100)
    assert "damaged or edited files (model.safetensors)" in refusal(*command)
    assert status(*command, "--overwrite") == "done" and read_record(out).sha256


def test_a_saved_record_with_checksums_is_still_recognised(source):
    out = Path(shutil.copytree(SAVED / "out", "out"))
    shutil.copyfile(SAVED / "with-checksums.json", out / "hf_quant.json")
    os.utime(source / "model.safetensors")
    result = run(*COMMAND)
    assert "skipped" in result.stdout and "by size alone" not in result.stderr


@pytest.mark.parametrize(("bits", "expected"), [(2, "failed"), (4, "skipped")])
def test_a_run_that_ends_between_anothers_checks_and_its_lock_keeps_its_result(monkeypatch, bits, expected):
    run("quantize", "source", "first", *QUICK)
    finish = runner._finish

    def finish_second(*arguments):
        shutil.copytree("first", "out")
        finish(*arguments)

    monkeypatch.setattr(runner, "_finish", finish_second)
    (found,) = as_json(*COMMAND, "--bits", bits, status=int(expected == "failed"))
    assert found["status"] == expected and contents(Path("out")) == contents(Path("first"))


@pytest.mark.parametrize(
    "flags",
    [
        ("--calibration", "out/text.txt"),
        ("--calibration", "link-in.txt"),
        ("--calibration", "out/link-out.txt"),
        ("--eval-text", "out/text.txt", "--eval-windows", 1),
        ("--tokenizer", "out"),
        ("--awq-results", "out/model.safetensors"),
    ],
)
def test_a_run_does_not_delete_its_own_inputs(flags):
    out = Path(shutil.copytree(SAVED / "out", "out"))
    for name in ("text.txt", "out/text.txt"):
        Path(name).write_text(TEXT)
    Path("link-in.txt").symlink_to("out/text.txt")
    Path("out/link-out.txt").symlink_to("../text.txt")
    before = contents(out)
    assert "would delete it" in refusal("quantize", "source", out, *FEW_SAMPLES, *flags, "--overwrite")
    assert contents(out) == before


def test_a_batch_does_not_delete_the_model_of_another_task(source):
    shutil.copytree(SAVED / "out", "all/source-4bit")
    inner = shutil.copytree(source, "all/source-4bit/inner")
    first, second = as_json("quantize", source, inner, "all", *QUICK, "--overwrite", status=1)
    assert "would delete it" in first["error"] and second["status"] == "done"


def test_a_kill_at_any_step_of_an_overwrite_leaves_one_whole_result(source, monkeypatch):
    source, root = source.resolve(), Path("root").resolve()
    old = contents(Path(shutil.copytree(SAVED / "out", root / "out")))

    def command(parent):
        return "quantize", source, parent / "out", *QUICK, "--bits", 3, "--overwrite"

    states = states_after_a_kill(lambda: run(*command(root)), root, Path("killed").resolve())
    new = contents(root / "out")
    found = [visible_files(state / "out") for state in states]
    switch = found.index(new)
    assert found == [old] * switch + [new] * (len(found) - switch)
    for number in (switch // 2, switch - 1, switch, len(states) - 4):
        assert status(*command(states[number])) == ("done" if number < switch else "skipped")
        assert os.listdir(states[number]) == ["out"] and contents(states[number] / "out") == new


def test_a_result_that_the_first_release_was_killed_while_replacing_comes_back():
    shutil.copytree(SAVED / "out", ".out.partial/old")
    assert "Pass --overwrite" in refusal(*COMMAND)
    assert contents(Path("out")) == contents(SAVED / "out") and not Path(".out.partial").exists()


def test_progress_made_from_other_files_is_discarded(source, monkeypatch):
    Path("text.txt").write_text(TEXT)
    command = ("quantize", source, "out", "--calibration", "text.txt", *FEW_SAMPLES)
    with monkeypatch.context() as patch:
        patch.setattr(job.card, "write", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        run(*command, status=130)
    assert list(Path(".out.partial").glob("work-*/*"))
    change_last_byte(source / "model.safetensors")
    run(*command)
    quantize(source, calibration="text.txt", calibration_samples=2, calibration_length=16).save_pretrained("expected")
    assert contents(Path("out"))["model.safetensors"] == contents(Path("expected"))["model.safetensors"]
    assert not Path(".out.partial").exists()


def test_progress_made_by_another_release_does_not_block_a_retry(source, monkeypatch):
    Path("text.txt").write_text(TEXT)
    command = ("quantize", source, "out", "--calibration", "text.txt", *FEW_SAMPLES)
    with monkeypatch.context() as patch:
        patch.setitem(code_versions(), "version of hf_quant_plugin", "earlier")
        patch.setattr(job.card, "write", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        run(*command, status=130)
    assert "earlier" in next(Path(".out.partial").glob("work-*/settings.json")).read_text()
    run(*command)
    assert Path("out/model.safetensors").exists() and not Path(".out.partial").exists()
