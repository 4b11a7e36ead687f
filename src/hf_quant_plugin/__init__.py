"""A quantization backend for Hugging Face transformers. Importing it registers the quantizer.

The names below are the public interface. Everything else is private.
"""

from . import quantizer as _quantizer  # noqa: F401
from .config import QuantConfig
from .evaluation import evaluate
from .reporting import report

__all__ = ["QuantConfig", "evaluate", "report"]
