"""The files that go with a model's weights: its tokenizer, processor, licence and code."""

import shutil
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ..formats.foreign import read_settings

# These list what to take, and not what to leave, because a training folder may hold private files.
TOKENIZER = (
    *("tokenizer*.json", "tokenizer.model*", "*vocab*.json", "*vocab*.txt", "merges.txt", "bpe.codes", "tekken.json"),
    *("*.model", "*.spm", "*.tiktoken", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)
_PROCESSOR = (
    "*processor_config.json",
    "modules.json",
    "*sentence*.json",
    "[0-9]_*/config.json",
    "[0-9]_*/model.safetensors",
)
LICENCE = ("LICEN[SC]E*", "NOTICE*", "Notice*", "USE_POLICY*")
_CODE = ("*.py",)
PATTERNS = (*TOKENIZER, *_PROCESSOR, *LICENCE, *_CODE)


def find_files(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    """Returns the files that match any of the patterns, by their relative paths."""
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def select_names(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Returns the relative paths that match any of the patterns. As in `find_files`, `*` does not match a slash."""

    def matches(name: str, pattern: str) -> bool:
        return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)

    return sorted(name for name in names if any(matches(name, pattern) for pattern in patterns))


def has_code(folder: Path) -> bool:
    """Whether any config in the folder names remote code."""
    return any("auto_map" in (read_settings(path) or {}) for path in folder.glob("*config.json"))


def find_companions(model: Path, tokenizer: Path) -> dict[str, Path]:
    """Returns the files to copy from the model's folder and the tokenizer's, by their paths in the result."""
    found: dict[str, Path] = {}
    for folder, patterns in ((model, (*_PROCESSOR, *LICENCE)), (tokenizer, TOKENIZER)):
        found |= find_files(folder, (*patterns, *_CODE) if has_code(folder) else patterns)
    return found


def copy_companions(model: Path, tokenizer: Path, into: Path) -> None:
    """Copies byte for byte, because saving a tokenizer again could make it unreadable to older releases."""
    if tokenizer != model:  # an export has already written the model's own tokenizer
        for path in find_files(into, TOKENIZER).values():
            path.unlink()
    for name, path in find_companions(model, tokenizer).items():
        (into / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, into / name)


def copy_licence(model: Path, into: Path) -> None:
    for name, path in find_files(model, LICENCE).items():
        shutil.copyfile(path, into / name)
