"""Finds a GGUF model's files, in a folder or on the Hub."""

import os
from collections.abc import Mapping
from pathlib import Path

from transformers.utils import cached_file

from ...formats.gguf.block_types import import_gguf
from ...formats.gguf.header import Header, part_names, read_header

HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "token", "local_files_only", "revision", "subfolder")


def open_header(source: object, gguf_file: str | os.PathLike[str], options: Mapping[str, object]) -> Header:
    """Takes the arguments of `from_pretrained`. A split model's other parts are fetched too."""
    import_gguf()  # before a long download
    name = os.fspath(gguf_file)
    if source and os.path.isfile(str(source)):
        return read_header(Path(str(source)))
    if source and os.path.isdir(str(source)):
        in_folder = Path(str(source), str(options.get("subfolder") or ""), name)
        return read_header(Path(name) if os.path.isfile(name) and not in_folder.exists() else in_folder)
    if not source or os.path.isfile(name):
        return read_header(Path(name))
    hub_options = {option: options[option] for option in HUB_OPTIONS if options.get(option)}
    paths = [cached_file(str(source), part, **hub_options) for part in part_names(name)]
    return read_header(Path(paths[0]))
