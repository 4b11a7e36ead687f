"""`hf_quant.json`: what a result was made from, and what was measured. It is how finished work is known."""

import json
from pathlib import Path
from typing import Any

from ..formats.foreign import read_settings

NAME = "hf_quant.json"
_VERSION = 1

Record = dict[str, Any]


def write(folder: Path, record: Record) -> None:
    (folder / NAME).write_text(json.dumps({"version": _VERSION, **record}, indent=2) + "\n", encoding="utf-8")


def read(folder: Path) -> Record | None:
    if (stored := read_settings(path := folder / NAME)) is None:
        return None
    record = dict(stored)
    if record.pop("version", None) != _VERSION:
        raise ValueError(f"{path} is not version {_VERSION}, which this release reads. Upgrade hf_quant_plugin.")
    return record


def differences(record: Record, request: dict[str, Any]) -> str:
    """The settings in which a result is not what is asked for now."""
    made, wanted = record.get("request", {}), json.loads(json.dumps(request))
    return ", ".join(key for key in {**wanted, **made} if made.get(key) != wanted.get(key))
