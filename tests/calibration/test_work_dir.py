import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.calibrating import SAMPLES, calibrate, same_tensors
from support.models import edited_copy, quantize

from hf_quant_plugin.calibration import awq, run_settings, whole_model
from hf_quant_plugin.calibration.drivers import gptq, tuned

SAVED = Path(__file__).parents[1] / "saved"
KILLED = """
import os, signal, sys, torch
from pathlib import Path
from support.calibrating import calibrate
from hf_quant_plugin.calibration.work_dir import WorkDir
write = WorkDir.write
def write_or_die(self, name, data):
    if name.startswith("block-1"):
        (self.path / f"{name}.partial").write_bytes(data[:100])
        os.kill(os.getpid(), signal.SIGTERM)
    write(self, name, data)
WorkDir.write = write_or_die
calibrate(Path(sys.argv[1]), "tuned", work_dir=sys.argv[2])
"""


def counting(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    return calls


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bytes(tiny, tmp_path, monkeypatch, pytestconfig):
    killed = subprocess.run([sys.executable, "-c", KILLED, tiny(), tmp_path], cwd=pytestconfig.rootpath / "tests")
    assert abs(killed.returncode) == signal.SIGTERM
    expected, calls = calibrate(tiny(), "tuned"), counting(monkeypatch, tuned, "gptq_block")
    assert same_tensors(calibrate(tiny(), "tuned", work_dir=tmp_path), expected) and len(calls) == 1


@pytest.mark.parametrize(("method", "module", "work"), [("gptq", gptq, "gptq_block"), ("awq", awq, "search_block")])
def test_finished_blocks_are_not_done_again(tiny, tmp_path, monkeypatch, method, module, work):
    expected = calibrate(tiny(), method, work_dir=tmp_path)
    (tmp_path / "block-1.safetensors").unlink()
    calls = counting(monkeypatch, module, work)
    assert same_tensors(calibrate(tiny(), method, work_dir=tmp_path), expected) and len(calls) == 1


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    """A work folder that GPTQ has filled, and the model that it gave."""
    folder = tmp_path_factory.mktemp("finished")
    return folder, calibrate(tiny(), "gptq", work_dir=folder)


@pytest.fixture
def work(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "work")


def assert_refused(message, source, work, **options):
    before = files_of(work)
    with pytest.raises(ValueError, match=message):
        calibrate(source, "gptq", work_dir=work, **options)
    assert files_of(work) == before


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 3},
        {"codebook": "nf4"},
        {"overrides": {"up_proj": {"bits": 3}}},
        {"overrides": {"up_proj": {"codebook": "nf4"}}},
        {"skip": ["up_proj"]},
        {"seed": 1},
        {"calibration": SAMPLES + 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_folder_from_other_options_is_refused(tiny, work, options):
    assert_refused(f"another {next(iter(options))}", tiny(), work, **options)


def test_a_folder_from_another_model_is_refused(tiny, work, tmp_path):
    weights = edited_copy(tiny(), tmp_path / "a", lambda tensors: tensors["model.norm.weight"][:1].add_(0.01))
    assert_refused(r"another model\.", weights, work)
    epsilon = edited_copy(tiny(), tmp_path / "b", config=lambda config: config.update(rms_norm_eps=0.1))
    assert_refused(r"another model config\.", epsilon, work)


def test_a_folder_from_other_code_is_refused(tiny, work, tmp_path, monkeypatch):
    (edited := tmp_path / "edited.py").write_text("# other code")
    with monkeypatch.context() as patch:
        patch.setattr("transformers.models.llama.modeling_llama.__file__", str(edited))
        assert_refused(r"another model code\.", tiny(), work)

    package = shutil.copytree(Path(run_settings.__file__).parents[1], tmp_path / "package")
    with open(package / "methods" / "gptq.py", "a") as file:
        file.write("# changed\n")
    monkeypatch.setattr(run_settings, "__file__", str(package / "calibration" / "run_settings.py"))
    monkeypatch.setattr(run_settings, "code_versions", run_settings.code_versions.__wrapped__)
    assert_refused(r"another version of hf_quant_plugin\.", tiny(), work)


def test_a_moved_model_resumes(tiny, finished, work, tmp_path, monkeypatch):
    calls = counting(monkeypatch, gptq, "gptq_block")
    assert same_tensors(calibrate(edited_copy(tiny(), tmp_path / "moved"), "gptq", work_dir=work), finished[1])
    assert not calls


def test_samples_count_by_the_names_of_their_arguments_too():
    ones = torch.ones(1, 4, dtype=torch.long)
    samples = [{"position_ids": ones}, {"token_type_ids": ones}, {"token_type_ids": ones, "is_causal": False}]
    assert len({run_settings.digest_samples([sample]) for sample in samples}) == 3


@pytest.mark.parametrize("damage", ["cut", "one bit", "another block", "no checksum"])
def test_a_damaged_block_is_done_again(tiny, finished, work, monkeypatch, damage):
    path = work / "block-0.safetensors"
    data = path.read_bytes()
    spoilt = {
        "cut": data[:-100],
        "one bit": data[:-1] + bytes([data[-1] ^ 1]),
        "another block": (work / "block-1.safetensors").read_bytes(),
    }
    if damage in spoilt:
        path.write_bytes(spoilt[damage])
    else:
        (work / f"{path.name}.checksum").unlink()
    calls = counting(monkeypatch, gptq, "gptq_block")
    assert same_tensors(calibrate(tiny(), "gptq", work_dir=work), finished[1]) and len(calls) == 1
    assert files_of(work) == files_of(finished[0])


def test_a_block_is_done_again_if_the_one_before_it_comes_out_otherwise(tiny, work, monkeypatch):
    (work / "block-0.safetensors").unlink()
    monkeypatch.setattr("hf_quant_plugin.calibration.gptq._OWN_NOISE", 1.0)  # as another chip might round
    assert same_tensors(calibrate(tiny(), "gptq", work_dir=work), calibrate(tiny(), "gptq"))


def test_blocks_are_done_again_if_the_model_writes_other_samples(tiny, tmp_path, monkeypatch, caplog):
    def run(rows, **options):
        monkeypatch.setattr(whole_model, "write_samples", lambda *_: [{"input_ids": row[None]} for row in rows])
        return quantize(tiny(), calibration="self", **options)

    run(SAMPLES[:2], work_dir=tmp_path)
    assert same_tensors(run(SAMPLES[2:4], work_dir=tmp_path), run(SAMPLES[2:4]))
    assert "out of date" in caplog.text


def test_a_folder_of_the_first_release_is_refused_and_left_as_it_is(tmp_path):
    work = shutil.copytree(SAVED / "work-dir-1", tmp_path / "work")
    assert_refused("another release", SAVED / "command-1" / "source", work, calibration=SAMPLES % 16)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes.txt", "mine", "holds other files"),
        ("settings.json", '{"theme": "dark"}', "another program's"),
        ("settings.json", '{"work_dir_ver', "is damaged"),
    ],
)
def test_a_folder_with_other_files_is_left_alone(tiny, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    assert_refused(message, tiny(), tmp_path)
