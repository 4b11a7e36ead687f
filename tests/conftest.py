import os
from functools import cache

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# Triton reads this once, when it is imported, and transformers may import it.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"

from hypothesis import settings
from support.models import save_tiny
from support.runnable import save_runnable

from hf_quant_plugin.log import warn_once

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    warn_once.cache_clear()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(kind, **config)` is the folder of a small random dense model. Tests must not change it."""
    return cache(lambda kind="llama", **config: save_tiny(kind, tmp_path_factory.mktemp(kind), **config))


@pytest.fixture(scope="session")
def runnable(tmp_path_factory):
    """As `tiny`, for the models of support/runnable.py, which have tokenizers."""
    return cache(lambda name="llama", **config: save_runnable(name, tmp_path_factory.mktemp(name), **config))


@pytest.fixture(autouse=True)
def no_other_runtime(request, monkeypatch):
    """An export runs llama.cpp or mlx-lm where those are installed. Only the tests that are marked for it wait."""
    if not request.node.get_closest_marker("runtime"):
        for module in ("gguf.verify", "mlx"):
            monkeypatch.setattr(f"hf_quant_plugin.exports.{module}.find_spec", lambda name: None)
