"""Puts all of a model's code beside its weights. transformers copies only the files of the class that is saved."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_relative_imports
from transformers.utils import cached_file

_HUB_OPTIONS = ("revision", "cache_dir", "subfolder", "local_files_only")


def copy_remote_code(model: PreTrainedModel, folder: Path) -> None:
    """Copies each file that the config's `auto_map` names, and the files that those import, if they can be found.

    Call this before transformers saves, so that its copies of the code that is running replace these.
    """
    if model._auto_class is None:
        return
    source_options = getattr(getattr(model, "hf_quantizer", None), "source_options", {})
    options = {name: source_options[name] for name in _HUB_OPTIONS if name in source_options}
    wanted, seen = list(_referenced_modules(model)), set()
    while wanted:
        if (module := wanted.pop()) in seen or not module.isidentifier():
            continue
        seen.add(module)
        with suppress(OSError, ValueError):  # the folder that the model came from may be gone
            file = cached_file(model.name_or_path, f"{module}.py", **options)
            wanted += get_relative_imports(file)
            shutil.copyfile(file, folder / f"{module}.py")


def _referenced_modules(model: PreTrainedModel) -> Iterator[str]:
    for references in (getattr(model.config, "auto_map", None) or {}).values():
        for reference in [references] if isinstance(references, str) else filter(None, references):
            yield reference.partition(".")[0]
