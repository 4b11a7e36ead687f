"""`hf-quant enable`: has every Python process of this environment open our checkpoints with no import."""

import py_compile
import site
import sysconfig
from importlib.util import cache_from_source
from pathlib import Path

from .. import atomic
from .console import Output

_NAME = "_hf_quant_enabled"
# Python runs this line at start-up. It stays quiet if the module beside it has been deleted.
_LINE = f'import sys; exec("try: import {_NAME}; {_NAME}.install()\\nexcept ImportError: pass")\n'


def find_site_packages() -> Path:
    """A package that was installed with `--user` is enabled for that user alone."""
    is_users = site.ENABLE_USER_SITE and Path(__file__).is_relative_to(site.getusersitepackages())
    return Path(site.getusersitepackages() if is_users else sysconfig.get_path("purelib"))


def enable(undo: bool) -> Output:
    folder = find_site_packages()
    line, module = folder / f"{_NAME}.pth", folder / f"{_NAME}.py"
    try:
        if undo:
            for path in (line, module, Path(cache_from_source(str(module)))):
                path.unlink(missing_ok=True)
        else:  # it is a copy, so that it outlives the package
            atomic.write_bytes(module, Path(__file__).with_name("startup_hook.py").read_bytes())
            py_compile.compile(str(module), doraise=True)
            atomic.write_bytes(line, _LINE.encode())
    except PermissionError as error:
        raise PermissionError(f"{folder} is read-only for you. Use a virtual environment of your own.") from error
    done = "must import hf_quant_plugin to open its models" if undo else "now opens hf_quant_plugin's models by itself"
    return Output({"enabled": not undo, "folder": str(folder)}, f"Python with the packages in {folder} {done}.")
