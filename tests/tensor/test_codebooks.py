import os
import shutil
from pathlib import Path

import pytest
import torch
from support.models import run_python

import hf_quant_plugin
from hf_quant_plugin.tensor.weight import QuantWeight

SECOND = Path(__file__).with_name("second_codebook")


def test_a_second_codebook_is_one_file_and_one_line(tmp_path):
    package = shutil.copytree(Path(hf_quant_plugin.__file__).parent, tmp_path / "hf_quant_plugin")
    table = package / "tensor" / "codebooks" / "__init__.py"
    shutil.copy(SECOND / "squares.py", table.parent)
    table.write_text(table.read_text().replace('    "uniform",\n', '    "uniform",\n    "squares",\n'))
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    options = ("-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "tests")
    run_python("-m", "pytest", *options, SECOND / "checks.py", cwd=tmp_path, env={**os.environ, "PYTHONPATH": paths})


def test_an_unknown_codebook_is_refused():
    with pytest.raises(ValueError, match="does not take the 'squares' codebook"):
        QuantWeight(torch.zeros(8, 4).int(), torch.ones(8, 1), None, None, 32, 4, 32, codebook="squares")
