"""`export_format`: fills in the options that a format needs, and has the result checked before the work."""

from collections.abc import Callable

from transformers import PreTrainedModel

from ..compat.call import Request
from ..config import QuantConfig, is_given, list_codebooks, resolve_defaults, with_options
from ..formats import FORMATS, resolve_format, writable_formats
from ..kernels.cpu.search import require_search
from ..methods import DEFAULT_FOR_LEVELS, METHODS
from ..tensor.scheme import TRELLIS
from .plan import Plan

Check = Callable[[PreTrainedModel, QuantConfig, Plan, Request], None]
_checks: list[Check] = []


def register(check: Check) -> None:
    """The writers sit above this folder, so they hand their check in."""
    _checks.append(check)


def check_exportable(model: PreTrainedModel, config: QuantConfig, plan: Plan, request: Request) -> None:
    """Raises what `export` would once the dense `model` was quantized. It may be on the meta device."""
    if config.export_format and FORMATS[config.export_format].exporter:
        for check in _checks:
            check(model, config, plan, request)


def resolve_options(config: QuantConfig) -> QuantConfig:
    """`resolve_defaults` for a model that is still to be quantized, with the defaults of its `export_format`."""
    if config.export_format is not None:
        config = _with_format_defaults(
            config, resolve_format("export_format", config.export_format, writable_formats())
        )
    if config.export_template is not None and config.export_format != "gguf":
        raise ValueError("export_template (--template) goes with the gguf format. Leave it out.")
    if TRELLIS in list_codebooks(config):
        require_search()
    return resolve_defaults(config, pre_quantized=False)


def _with_format_defaults(config: QuantConfig, format: str) -> QuantConfig:
    config = with_options(config, export_format=format)
    if (exporter := FORMATS[format].exporter) is None:
        return config
    if config.scale_only:
        raise ValueError("scale_only leaves a dense model, so it takes no export_format (--format).")
    if exporter.default_codebook and not is_given(config, "codebook"):
        config = with_options(config, codebook=exporter.default_codebook(config.bits))
    # The default with data fits every format. The default without data has an input scale, which few can hold.
    if config.method != "auto" or config.calibration is not None or config.awq_results is not None:
        return config
    is_able = list_codebooks(config) <= set(METHODS[exporter.default_method].codebooks)
    return with_options(config, method=exporter.default_method if is_able else DEFAULT_FOR_LEVELS)
