"""Loads the checkpoints that `old_release` wrote, and compares them with their own release's results.

Importing this module does not import the package, so that stock transformers can be counted as well.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from .old_release import REFERENCE, forward_logits, generation_scores, is_written

RELEASES = ("4.31.0", "4.38.2", "4.45.2", "4.51.3")
OUTCOMES = PASSED, FAILED, WRONG = "passed", "failed with an error", "gave wrong numbers"
_LIBRARY_IMPORT = re.compile(r"^from \.\.\.(?!models)([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_DENSE_ERROR = 1e-3
_8_BIT_ERROR = 0.05


class WrongNumbers(AssertionError):
    pass


def make_checkpoints(release, cache, model_types=()):
    """The folders of a release's models. It is installed from PyPI and writes them, unless `cache` has them."""
    install, models = cache / f"tf{release}", cache / f"models{release}"
    if not install.exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--no-warn-conflicts"]
        subprocess.run([*pip, "--target", install, f"transformers=={release}"], check=True)
    if not model_types or not all(is_written(models / name) for name in model_types):
        path = os.pathsep.join([str(install), str(Path(__file__).parents[1])])
        settings = {"PYTHONPATH": path, "HF_HOME": str(cache / "home"), "TRANSFORMERS_VERBOSITY": "error"}
        command = [sys.executable, "-W", "ignore", "-m", "support.old_release", models, *model_types]
        subprocess.run(command, check=True, env=os.environ | settings)
    folders = sorted(file.parent for file in models.glob(f"*/{REFERENCE}"))
    return [folder for folder in folders if not model_types or folder.name in model_types]


def compare(what, found, expected, limit):
    """Dense results must agree everywhere. At 8 bits a router may flip for a token, so the median token counts."""
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    error = errors.max() if limit <= _DENSE_ERROR else errors.median()
    if not (error <= limit and found.isfinite().all()):
        raise WrongNumbers(f"{what} differ by {error:.2g}")


def check_dense(model, reference):
    compare("the logits", forward_logits(model), reference["logits"], _DENSE_ERROR)
    for rows in (rows for rows in (1, 2) if f"scores{rows}" in reference):
        found = generation_scores(model, rows)
        # Where the old release's cache was at fault, the result without a cache is right too.
        uncached = reference.get(f"uncached{rows}")
        if uncached is None or not torch.allclose(found, uncached, atol=1e-4):
            compare(f"the scores of generating {rows} rows", found, reference[f"scores{rows}"], _DENSE_ERROR)


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


def check_stock(folder):
    check_dense(load(folder), load_file(folder / REFERENCE))


def check_repaired(folder):
    """The same check, and then the model at 8 bits: its logits, generation, and an exact reload."""
    from hf_quant_plugin import QuantConfig

    reference = load_file(folder / REFERENCE)
    check_dense(load(folder, quantization_config=QuantConfig(skip=["*", "**"])), reference)
    model = load(folder, quantization_config=QuantConfig(bits=8))
    logits = forward_logits(model)
    compare("the logits at 8 bits", logits, reference["logits"], _8_BIT_ERROR)
    if "scores2" in reference:
        compare("the first scores at 8 bits", generation_scores(model)[0], reference["scores2"][0], 2 * _8_BIT_ERROR)
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        compare("the logits after a reload", forward_logits(load(saved)), logits, 0.0)


def outcome(check, folder):
    """PASSED, FAILED or WRONG, and the reason."""
    try:
        check(folder)
    except WrongNumbers as error:
        return WRONG, str(error)
    except Exception as error:
        return FAILED, f"{error!r:.160}"
    return PASSED, ""


def find_unserved_imports(install):
    """What the model files of a release import from transformers, outside `models`, that a repaired file cannot."""
    from hf_quant_plugin.integration.remote_code.imports import OldModule

    wanted = set()
    for file in install.glob("transformers/models/*/*.py"):
        if re.match(r"configuration_|modeling_(?!tf_|flax_)", file.name):
            for module, names in _LIBRARY_IMPORT.findall(re.sub(r"#.*", "", file.read_text("utf-8"))):
                names = re.findall(r"(\w+)(?: as \w+)?", names)
                wanted |= {(f"transformers.{module}".rstrip("."), name) for name in names}
    assert len(wanted) > 100
    unserved = []
    for module, name in sorted(wanted):
        try:
            getattr(OldModule(module, set()), name)
        except (ImportError, AttributeError):
            unserved.append(f"{module}.{name}")
    return unserved
