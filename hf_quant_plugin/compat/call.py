"""The variables of transformers' own call in progress.

No release gives a quantizer the options of `from_pretrained`, and version 4 does not give it the files either.
Without them a checkpoint cannot be checked before memory is allocated, so they are read from the caller.
"""

import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any


def current_call(function: str = "from_pretrained") -> Mapping[str, Any]:
    """Of the model's method of that name, which is the one that has a quantizer. Empty outside it."""
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if code.co_name == function and "hf_quantizer" in code.co_varnames + code.co_cellvars:
            return frame.f_locals
        frame = frame.f_back
    return {}
