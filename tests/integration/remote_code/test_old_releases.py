"""A sample of the sweep in benchmarks/old_code.py: models of old releases, run as remote code.

The releases are installed from PyPI, and each computes its own models' reference logits.
"""

import pytest
from support import old_code_sweep as sweep

pytestmark = [pytest.mark.slow, pytest.mark.download]

SAMPLE = {
    "4.31.0": ["llama", "gpt2", "falcon", "bert", "rwkv"],
    "4.38.2": ["llama", "mixtral", "phi", "bloom", "bart"],
    "4.45.2": ["gemma2", "phi3", "qwen2_moe", "mamba", "gpt_neox"],
    "4.51.3": ["llama", "gemma3_text", "deepseek_v3", "opt", "jamba"],
}


@pytest.mark.parametrize("release", sweep.RELEASES)
def test_models_of_an_old_release_give_its_numbers(release, tmp_path):
    folders = sweep.make_checkpoints(release, tmp_path, SAMPLE[release])
    outcomes = {folder.name: sweep.outcome(sweep.check_repaired, folder) for folder in folders}
    assert outcomes == dict.fromkeys(SAMPLE[release], (sweep.PASSED, ""))
    assert sweep.find_unserved_imports(tmp_path / f"tf{release}") == []
