"""A quantization backend for Hugging Face transformers. Importing it registers the quantizer.

The names below are the public interface. Everything else is private.
"""

from . import importing as _importing  # noqa: F401
from . import quantizer as _quantizer  # noqa: F401
from .config import QuantConfig
from .evaluation import evaluate
from .exporting import export
from .reporting import report

__all__ = ["QuantConfig", "evaluate", "export", "report"]
