import signal
import subprocess
import sys

import pytest
from support.calibrating import SAMPLES, calibrate, same_tensors

from hf_quant_plugin.calibration import awq
from hf_quant_plugin.calibration.drivers import gptq, tuned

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


def test_a_folder_from_other_settings_is_refused(tiny, tmp_path):
    calibrate(tiny(), "gptq", work_dir=tmp_path)
    for name, folder, options in [
        ("bits", tiny(), {"bits": 3}),
        ("calibration", tiny(), {"calibration": SAMPLES + 1}),
        ("model", tiny("olmo"), {}),
    ]:
        with pytest.raises(ValueError, match=f"another {name}"):
            calibrate(folder, "gptq", work_dir=tmp_path, **options)


def test_a_folder_with_other_files_is_left_alone(tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="holds other files"):
        calibrate(tiny(), "gptq", work_dir=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
