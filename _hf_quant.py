"""Starts `hf-quant`. It is outside the package, because importing that loads transformers and takes seconds."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec, module_from_spec


def main(arguments: Sequence[str] | None = None, name: str = "hf-quant") -> None:
    """Runs the command. `name` is what its help calls it."""
    # This creates the package without running its `__init__`. The commands that load a model run that later.
    if spec := find_spec("hf_quant_plugin"):
        sys.modules.setdefault(spec.name, module_from_spec(spec))
    from hf_quant_plugin.cli.app import app

    app(arguments, prog_name=name)


if __name__ == "__main__":
    main()
