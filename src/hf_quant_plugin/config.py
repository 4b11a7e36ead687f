"""The options of a quantized model, checked as they are given."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from .methods import BEST_DATA_FREE, DATA_FREE
from .weight import Scheme

QUANT_METHOD = "hf_quant_plugin"
FORMAT_VERSION = 1
MAX_PATTERNS = 10_000
MAX_PATTERN_LENGTH = 1_000

_SAVED = ("method", "bits", "group_size", "symmetric", "skip", "overrides", "embedding_bits")
_RUN_TIME = ("int8_activations",)


def matches(name: str, pattern: str) -> bool:
    """Whether a glob covers a run of whole parts of a dotted name: `layers.1` is not in `layers.10`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


class QuantConfig(QuantizationConfigMixin):
    """How to quantize a model. Pass it to `from_pretrained` as `quantization_config`.

    Args:
        method: `"rtn"`, `"hqq"`, `"sinq"`, or `"auto"` for the most accurate.
        bits: 1 to 8.
        group_size: Inputs for each scale; -1 is one group for each row. The last group may be short.
        symmetric: Store no zero points.
        skip: Module names or glob patterns to leave dense, beside the default ones.
        overrides: Pattern -> `{"bits", "group_size", "symmetric"}`. The first match wins.
        embedding_bits: Quantize the input embeddings and the head too, to this many bits.
        int8_activations: Let the CPU kernel round activations to int8 in inference. Not saved.
    """

    _given: frozenset[str]

    def __new__(cls, *args: Any, **options: Any) -> "QuantConfig":
        config = super().__new__(cls)
        config._given = frozenset(options)  # only these can contradict a checkpoint
        return config

    def __init__(
        self,
        *,
        method: str = "auto",
        bits: int = 4,
        group_size: int = 64,
        symmetric: bool = False,
        skip: str | Iterable[str] | None = (),
        overrides: Mapping[str, Mapping[str, Any]] | Sequence[Sequence[Any]] | None = None,
        embedding_bits: int | None = None,
        int8_activations: bool = True,
        **header: Any,
    ) -> None:
        _check_header(header)
        self.quant_method = QUANT_METHOD
        self.method = _method(method)
        self.bits = _bits("bits", bits)
        self.group_size = _group_size("group_size", group_size)
        self.symmetric = _flag("symmetric", symmetric)
        self.skip = _skip(skip)
        self.overrides = _overrides(overrides)
        self.embedding_bits = None if embedding_bits is None else _bits("embedding_bits", embedding_bits)
        self.int8_activations = _flag("int8_activations", int8_activations)

    def to_dict(self) -> dict[str, Any]:
        saved = {name: getattr(self, name) for name in _SAVED}
        saved["skip"] = list(_skip(self.skip))
        # config.json sorts the keys of a mapping, and the order of overrides matters.
        saved["overrides"] = [list(pair) for pair in (_overrides(self.overrides) or {}).items()] or None
        return {"quant_method": QUANT_METHOD, "format_version": FORMAT_VERSION, **saved}

    to_diff_dict = to_dict

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantConfig) and (self.to_dict(), _run_time(self)) == (
            other.to_dict(),
            _run_time(other),
        )


def _run_time(config: QuantConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in _RUN_TIME}


def resolved(config: QuantConfig) -> QuantConfig:
    """A copy that names the method that will run. It is checked again, as attributes can be set."""
    method = BEST_DATA_FREE if config.method == "auto" else config.method
    return QuantConfig(**{**config.to_dict(), **_run_time(config), "method": method})


def merged(saved: QuantConfig, passed: QuantConfig) -> QuantConfig:
    """A checkpoint's options, with the run-time ones that were passed beside it."""
    stored, wanted, defaults = saved.to_dict(), passed.to_dict(), QuantConfig().to_dict()
    for name in _SAVED:
        given = name in passed._given or wanted[name] != defaults[name]
        if given and wanted[name] not in (stored[name], "auto"):
            raise ValueError(
                f"{name}={wanted[name]!r} was passed, but the checkpoint is already quantized with "
                f"{name}={stored[name]!r}. Leave {name} out, or quantize the original model."
            )
    return QuantConfig(**stored, **_run_time(passed))


def scheme_for(config: QuantConfig, names: Sequence[str], is_embedding: bool) -> Scheme:
    """The scheme of a weight that goes by `names`: several when it is tied."""
    bits = config.embedding_bits if is_embedding and config.embedding_bits else config.bits
    scheme = Scheme(bits, config.group_size, config.symmetric)
    for pattern, changes in (config.overrides or {}).items():
        if any(matches(name, pattern) for name in names):
            return replace(scheme, **changes)
    return scheme


def possible_schemes(config: QuantConfig) -> set[Scheme]:
    """Every scheme that `scheme_for` can return, whatever the layers are called."""
    bases = [Scheme(bits, config.group_size, config.symmetric) for bits in (config.bits, config.embedding_bits) if bits]
    return {replace(base, **changes) for base in bases for changes in ({}, *(config.overrides or {}).values())}


def suggestion(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _check_header(header: dict[str, Any]) -> None:
    """Checks the keys that a saved config has beside the options. The version comes first, as a newer
    one explains any key that this release does not know."""
    version = header.pop("format_version", FORMAT_VERSION)
    if not _is_integer(version) or version < 1:
        raise ValueError(f"format_version is {version!r}; it must be a whole number from 1.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"format_version is {version}, and this release reads up to {FORMAT_VERSION}. Upgrade hf_quant_plugin."
        )
    if (method := header.pop("quant_method", QUANT_METHOD)) != QUANT_METHOD:
        raise ValueError(f"quant_method is {method!r}, not {QUANT_METHOD!r}. To choose an algorithm, pass method.")
    for name in header:
        options = (*_SAVED, *_RUN_TIME)
        raise TypeError(
            f"QuantConfig has no option {name!r}.{suggestion(name, options)} The options are {', '.join(options)}."
        )


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _method(value: Any) -> str:
    choices = ("auto", *DATA_FREE)
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(
            f"method is {value!r}; it must be one of {', '.join(choices)}.{suggestion(str(value), choices)}"
        )
    return value.lower()


def _bits(option: str, value: Any) -> int:
    if not _is_integer(value) or not 1 <= value <= 8:
        raise ValueError(f"{option} is {value!r}; it must be a whole number from 1 to 8.")
    return int(value)


def _group_size(option: str, value: Any) -> int:
    if not _is_integer(value) or (value < 1 and value != -1):
        raise ValueError(f"{option} is {value!r}; it must be a positive whole number, or -1 for one group a row.")
    return int(value)


def _flag(option: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{option} is {value!r}; it must be True or False.")
    return value


def _patterns(option: str, values: Sequence[Any]) -> tuple[str, ...]:
    if len(values) > MAX_PATTERNS:
        raise ValueError(f"{option} has {len(values):,} patterns; the limit is {MAX_PATTERNS:,}. Use globs.")
    for value in values:
        if not isinstance(value, str) or not 0 < len(value) <= MAX_PATTERN_LENGTH:
            raise ValueError(
                f"{option} holds {value!r:.80}; a pattern is a module name or a glob, "
                f"of 1 to {MAX_PATTERN_LENGTH:,} characters."
            )
    return tuple(values)


def _skip(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    if isinstance(value, str) or not isinstance(value, Iterable):
        value = [value]
    patterns = _patterns("skip", list(value))
    return tuple(sorted(patterns)) if isinstance(value, set | frozenset) else patterns


def _overrides(value: Any) -> dict[str, dict[str, Any]] | None:
    if value is None:
        return None
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not isinstance(pairs, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[1], Mapping) for pair in pairs
    ):
        raise ValueError(
            f"overrides is {value!r:.80}; it must map patterns to options: {{'down_proj': {{'bits': 8}}}}."
        )
    _patterns("overrides", [pattern for pattern, _ in pairs])
    checks = {"bits": _bits, "group_size": _group_size, "symmetric": _flag}
    checked: dict[str, dict[str, Any]] = {}
    for pattern, changes in pairs:
        for key in changes:
            if key not in checks:
                raise ValueError(
                    f"overrides[{pattern!r}] has no option {key!r}.{suggestion(str(key), checks)} "
                    f"Its options are {', '.join(checks)}."
                )
        checked.setdefault(pattern, {k: checks[k](f"overrides[{pattern!r}][{k!r}]", v) for k, v in changes.items()})
    return checked or None
