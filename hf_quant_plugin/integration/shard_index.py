"""Checks the shards of a checkpoint against the index that was saved with them."""

from collections.abc import Sequence
from pathlib import Path

from safetensors import safe_open

from ..formats.settings import read_settings


def check_shards(files: Sequence[str]) -> None:
    """Raises unless each shard holds exactly the tensors that the index lists for it. A single file has no index."""
    paths = {Path(file).name: Path(file) for file in files if str(file).endswith(".safetensors")}
    if len(paths) < 2:
        return
    for index in sorted(Path(files[0]).parent.glob("*.safetensors.index*.json")):
        listed = _listed_by_shard(index)
        if listed and listed.keys() <= paths.keys():  # and so it is the index that transformers has read
            for shard, names in listed.items():
                _check_shard(paths[shard], names, index)
            return


def _listed_by_shard(index: Path) -> dict[str, set[str]]:
    listed: dict[str, set[str]] = {}
    for name, shard in (read_settings(index) or {}).get("weight_map", {}).items():
        listed.setdefault(shard, set()).add(name)
    return listed


def _check_shard(shard: Path, listed: set[str], index: Path) -> None:
    with safe_open(shard, framework="pt") as opened:
        held = set(opened.keys())
    advice = "The checkpoint is damaged, or mixes the files of two saves. Copy or download it again."
    if lost := listed - held:
        raise ValueError(f"{min(lost)} is missing from {shard.name}, though {index.name} lists it there. {advice}")
    if unlisted := held - listed:
        raise ValueError(f"{shard.name} holds {min(unlisted)}, but {index.name} does not list it there. {advice}")
