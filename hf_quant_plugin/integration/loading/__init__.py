"""What is done before, while and after transformers loads the tensors.

There are three ways to load: a checkpoint that is already packed, a dense one that is packed as its tensors arrive,
and a dense one that is calibrated afterwards.
"""

from transformers import PreTrainedModel

from ...compat.call import Request
from ...config import QuantConfig, needs_data
from ...formats.native import declared_quantization
from ..checks import already_quantized
from .base import Loading
from .calibrated import CalibratedLoading
from .native import NativeLoading
from .packed import PackedLoading
from .streaming import StreamingLoading

__all__ = ["Loading", "NativeLoading", "PackedLoading", "StreamingLoading", "start_quantizing"]


def start_quantizing(model: PreTrainedModel, config: QuantConfig, request: Request) -> Loading:
    """Checks a dense checkpoint and the options against the empty model, and readies that model for them."""
    if method := declared_quantization(request.files):
        raise already_quantized(method)
    if needs_data(config):
        return CalibratedLoading(model, config, request)
    return StreamingLoading(model, config, request)
