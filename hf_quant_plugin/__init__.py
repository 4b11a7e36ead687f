"""A quantization backend for Hugging Face transformers. Importing it registers the quantizer.

The names below are the public interface. Everything else is private.
"""

from .config import QuantConfig
from .exports.exporting import check_load as _check_load
from .exports.exporting import export
from .integration.in_memory import quantize
from .integration.install import install as _install
from .reports.evaluation import evaluate
from .reports.reporting import report

__all__ = ["QuantConfig", "evaluate", "export", "quantize", "report"]

_install(_check_load)
