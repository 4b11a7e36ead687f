"""Runs an export in the runtime that it is for, and compares the logits with the model's own."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..nn.modes import in_eval_mode
from ..structure.roles import context_length
from ..structure.vocabulary import vocabulary_size

_TEXT = (
    "The library opened in 1912, on the corner of the old market. It held four thousand books, most of them gifts "
    "from people in the town, and a reading room that was warm in winter."
)
_MOST_TOKENS = 32
# Runtimes round activations, each in its own way. Misplaced rows or a wrong setting give several times that error.
_TOLERANCE = 0.2


class Run(NamedTuple):
    arrays: Mapping[str, np.ndarray] | None  # None if the script failed
    log: str

    @property
    def faults(self) -> str:
        lines = [line for line in self.log.splitlines() if "error" in line.lower() or "assert" in line.lower()]
        return (" ".join(lines[:3]) or self.log[-300:])[:600]


def run_script(script: Path, export: Path, job: Mapping[str, object]) -> Run:
    """The script gets the paths of the export and of an .npz file to write, and `job` as JSON on stdin.

    It has a process of its own, since a runtime may abort on a fault, and its memory is then freed.
    """
    with TemporaryDirectory() as folder:
        results = Path(folder, "results.npz")
        # Run as a file, the script would put its folder first on the path, where our files would hide packages.
        command = [sys.executable, "-c", script.read_text(encoding="utf-8"), str(export.absolute()), str(results)]
        done = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True, errors="replace")
        if done.returncode:
            return Run(None, done.stderr)
        with np.load(results) as arrays:
            return Run(dict(arrays), done.stderr)


def probe_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    size = vocabulary_size(model)
    tokens = tokenizer.encode(_TEXT) if tokenizer else [size // divisor for divisor in range(2, 2 + _MOST_TOKENS)]
    return [token for token in tokens if token < size][: min(_MOST_TOKENS, context_length(model.config))]


@torch.no_grad()
def measure_difference(model: PreTrainedModel, tokens: Sequence[int], logits: np.ndarray) -> float:
    """Returns the relative error of `logits` at the median position. A shift of all of them does not count."""
    with in_eval_mode(model):
        ours = model(input_ids=torch.tensor([tokens], device=model.device)).logits[0].float().cpu()
    size = min(ours.shape[1], logits.shape[1])  # a vocabulary may be padded
    ours, theirs = (each[:, :size] - each[:, :size].mean(1, keepdim=True) for each in (ours, torch.from_numpy(logits)))
    return ((theirs - ours).norm(dim=1) / ours.norm(dim=1)).median().item()


def check_logits(model: PreTrainedModel, tokens: Sequence[int], logits: np.ndarray, runtime: str) -> None:
    if not (error := measure_difference(model, tokens, logits)) <= _TOLERANCE:
        raise ValueError(
            f"In {runtime} the export's logits differ from the model's by {error:.0%}, so it was not kept. "
            f"{runtime} may compute this architecture in another way. Upgrade it, or export to another format."
        )
