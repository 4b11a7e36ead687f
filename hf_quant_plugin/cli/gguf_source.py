"""A GGUF file that the user named as a model."""

import json
import shutil
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import snapshot_download
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..formats.gguf.architectures import config_settings
from ..formats.gguf.block_types import import_gguf
from ..formats.gguf.header import part_names, read_header
from ..integration.gguf.tokenizer import load_tokenizer
from ..reports import card, record
from . import companions, gguf_file
from .console import say
from .data import digest
from .flags import LoadFlags
from .source import Source, explaining_hub_errors


def open_source(name: str, flags: LoadFlags) -> Source:
    """Takes what a command is given as MODEL."""
    if file := gguf_file.find_in_result(name):
        return GgufSource(str(file), flags, result=file.parent)
    return GgufSource(name, flags) if gguf_file.is_named(name) else Source(name, flags)


class GgufSource(Source):
    """A file on this machine, or `owner/repository/file.gguf` on the Hub, which is fetched at once.

    Its config and tokenizer are written to a temporary `folder`, where they are read as any other model's are.
    The files that lie beside a local one may belong to other models, so none of them is read, unless the folder is a
    `result` of this command.
    """

    def __init__(self, name: str, flags: LoadFlags, result: Path | None = None) -> None:
        import_gguf()  # before a long download
        self._scratch = TemporaryDirectory()
        self.name, self.flags, self.folder = name, flags, Path(self._scratch.name)
        self.commit = self.repository = None
        on_hub = gguf_file.split_hub_name(name)
        self._header = read_header(self._download(on_hub) if on_hub else Path(name).expanduser())
        self.gguf_file = self._header.paths[0]
        (self.folder / "config.json").write_text(json.dumps(config_settings(self._header)))
        if result:
            self._take_files(result, [card.NAME, record.NAME, *companions.LICENCE])

    def _take_files(self, folder: Path, patterns: list[str]) -> None:
        for name, path in companions.find_files(folder, patterns).items():
            shutil.copyfile(path, self.folder / name)

    def _download(self, on_hub: gguf_file.HubFile) -> Path:
        patterns = [card.NAME, *companions.LICENCE]
        with explaining_hub_errors(on_hub.repository, self.flags.revision):
            wanted = [*patterns, *part_names(on_hub.file)]
            cached = Path(snapshot_download(on_hub.repository, revision=self.flags.revision, allow_patterns=wanted))
        if not (cached / on_hub.file).is_file():
            raise FileNotFoundError(f"{on_hub.repository} has no file {on_hub.file}. Check its name and letter case.")
        self.commit, self.repository = cached.name, on_hub.repository
        self._take_files(cached, patterns)
        return cached / on_hub.file

    @property
    def label(self) -> str:
        return self.name if self.commit else self._header.paths[0].name

    @property
    def version(self) -> str:
        return self.commit or digest([(path.stat().st_size, path.stat().st_mtime_ns) for path in self._header.paths])

    @cached_property
    def checksums(self) -> dict[str, str]:
        return {} if self.commit else {path.name: record.hash_file(path) for path in self._header.paths}

    def list_paths(self) -> list[Path]:
        return list(self._header.paths)

    def measure_weights(self) -> int:
        return self._header.bytes_by_type().total()

    @property
    def is_downloaded(self) -> bool:
        return True

    @cached_property
    def format(self) -> str:
        return gguf_file.stored_format(self._header)

    def read_options(self) -> dict[str, object]:
        return gguf_file.read_options(self._header)

    @property
    def _config_source(self) -> str:
        return str(self.folder)

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self._header)

    @cached_property
    def tokenizer_folder(self) -> Path:
        try:
            self._tokenizer.save_pretrained(self.folder)
        except ValueError as error:
            say(f"The result will have no tokenizer; copy the original model's beside it. {error}")
        return self.folder

    @property
    def _needs_our_loader(self) -> bool:
        return True

    def _from_pretrained(self, **options: object) -> PreTrainedModel:
        return self.model_class.from_pretrained(self.folder, gguf_file=str(self._header.paths[0].absolute()), **options)
