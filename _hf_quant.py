"""Starts `hf-quant`. It stands outside the package, whose import loads transformers and takes seconds."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec, module_from_spec
from typing import Any


def main(arguments: Sequence[str] | None = None, name: str = "hf-quant") -> None:
    # This makes the package without running its `__init__`. The commands that need it run it later.
    spec: Any = find_spec("hf_quant_plugin")
    sys.modules.setdefault(spec.name, module_from_spec(spec))
    from hf_quant_plugin.cli.app import app

    app(arguments, prog_name=name)


if __name__ == "__main__":
    main()
