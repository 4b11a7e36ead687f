"""What is done before, while and after transformers loads the tensors. There are three ways to load."""

from transformers import PreTrainedModel

from ...compat.call import Request
from ...config import QuantConfig, needs_data
from ...formats import native
from ..checks import already_quantized
from .base import Loading
from .calibrated import CalibratedLoading
from .packed import PackedLoading
from .streaming import StreamingLoading

__all__ = ["Loading", "PackedLoading", "StreamingLoading", "start_loading"]


def start_loading(model: PreTrainedModel, config: QuantConfig, pre_quantized: bool, request: Request) -> Loading:
    """Checks the checkpoint against the empty model, and readies that model for it."""
    if pre_quantized:
        return PackedLoading(model, config, request)
    if method := native.declared_quantization(request.files):
        raise already_quantized(method)
    if needs_data(config):
        return CalibratedLoading(model, config, request)
    return StreamingLoading(model, config, request)
