"""The options of a quantized model, checked as they are given."""

import copy
import difflib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from numbers import Integral, Real
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from .methods import DEFAULT_WITH_DATA, DEFAULT_WITH_SCALES, DEFAULT_WITHOUT_DATA, METHODS, method_traits
from .tensor.weight import Scheme

QUANT_METHOD = "hf_quant_plugin"
FORMAT_VERSION = 1
IMPORTED = "imported"  # the saved method of a checkpoint that another library quantized
MAX_PATTERNS = 10_000
MAX_PATTERN_LENGTH = 1_000

_SAVED = ("method", "bits", "group_size", "symmetric", "skip", "overrides", "embedding_bits")
_SAVED_WITH_DATA = ("target_bits", "calibration_samples", "calibration_length", "seed", "tuning_steps")
_RUN_TIME = ("fuse", "int8_activations")
_WHILE_QUANTIZING = ("calibration", "tokenizer", "work_dir", "awq_results", "scale_only")
_OPTIONS = (*_SAVED, *_SAVED_WITH_DATA, *_RUN_TIME, *_WHILE_QUANTIZING)


def matches(name: str, pattern: str) -> bool:
    """Whether a glob covers a run of whole parts of a dotted name: `layers.1` is not in `layers.10`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


class QuantConfig(QuantizationConfigMixin):
    """How to quantize a model. Pass it to `from_pretrained` as `quantization_config`.

    Args:
        method: `"rtn"`, `"hqq"` or `"sinq"`, which need no data; `"awq"`, `"gptq"` or `"tuned"`, which do.
            `"auto"` is `"sinq"`, or `"gptq"` with `calibration`.
        bits: 1 to 8.
        group_size: Inputs for each scale; -1 is one group for each row. The last group may be short.
        symmetric: Store no zero points.
        skip: Module names or glob patterns to leave dense, beside the default ones.
        overrides: Pattern -> `{"bits", "group_size", "symmetric"}`. The first match wins.
        embedding_bits: Quantize the input embeddings and the head too, to this many bits.
        target_bits: Average stored bits for each weight, scales included. Chooses `bits` layer by layer.
        calibration: Texts, chats, token ids, model inputs, a Dataset, a file, or `"self"`. Not saved.
        calibration_samples: The most samples to use.
        calibration_length: The most tokens in each.
        tokenizer: A tokenizer or its name. Defaults to the model's own. Not saved.
        seed: For drawing samples and for tuning.
        tuning_steps: For each block, with `"tuned"`.
        work_dir: Where a long run keeps its progress, spilled activations and AWQ results. Not saved.
        awq_results: A file of AWQ search results to apply, from `work_dir` or from llm-awq. Not saved.
        scale_only: Fold AWQ's scales, but leave an ordinary dense model.
        fuse: Run blocks, attention and MLPs fused, where a probe shows the same result. Not saved.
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
        target_bits: float | None = None,
        calibration: Any = None,
        calibration_samples: int = 128,
        calibration_length: int = 512,
        tokenizer: Any = None,
        seed: int = 0,
        tuning_steps: int = 200,
        work_dir: str | os.PathLike[str] | None = None,
        awq_results: str | os.PathLike[str] | None = None,
        scale_only: bool = False,
        fuse: bool = True,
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
        self.target_bits = _target_bits(target_bits)
        self.calibration, self.tokenizer = calibration, tokenizer
        self.calibration_samples = _whole("calibration_samples", calibration_samples, 1, 100_000)
        self.calibration_length = _whole("calibration_length", calibration_length, 2, 1_000_000)
        self.seed = _whole("seed", seed, 0, 2**63 - 1)
        self.tuning_steps = _whole("tuning_steps", tuning_steps, 1, 1_000_000)
        self.work_dir, self.awq_results = _path("work_dir", work_dir), _path("awq_results", awq_results)
        self.scale_only = _flag("scale_only", scale_only)
        self.fuse = _flag("fuse", fuse)
        self.int8_activations = _flag("int8_activations", int8_activations)

    def to_dict(self) -> dict[str, Any]:
        with_data = needs_data(self) or self.calibration is not None
        saved = _options(self, _SAVED + _SAVED_WITH_DATA if with_data else _SAVED)
        saved["skip"] = list(_skip(self.skip))
        # config.json sorts the keys of a mapping, and the order of overrides matters.
        saved["overrides"] = [list(pair) for pair in (_overrides(self.overrides) or {}).items()] or None
        return {"quant_method": QUANT_METHOD, "format_version": FORMAT_VERSION, **saved}

    to_diff_dict = to_dict

    def __deepcopy__(self, memo: Any) -> "QuantConfig":
        """transformers copies a config many times. The data may be huge, or a generator."""
        copied = copy.copy(self)
        copied.overrides = copy.deepcopy(self.overrides)
        return copied

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantConfig) and (self.to_dict(), _run_time(self)) == (
            other.to_dict(),
            _run_time(other),
        )


def _options(config: QuantConfig, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(config, name) for name in names}


def _run_time(config: QuantConfig) -> dict[str, Any]:
    return _options(config, _RUN_TIME)


def as_saved(config: QuantConfig) -> QuantConfig:
    """A copy that holds on to no data."""
    return QuantConfig(**config.to_dict(), **_run_time(config))


def resolve_defaults(config: QuantConfig, pre_quantized: bool) -> QuantConfig:
    """A copy that names the method that will run. It is checked again, as attributes can be set."""
    bits_given = "bits" in config._given and "format_version" not in config._given
    config = QuantConfig(**_options(config, _OPTIONS))
    has_data, has_results = config.calibration is not None, config.awq_results is not None
    if config.method == "auto":
        if has_results or config.scale_only:
            config.method = DEFAULT_WITH_SCALES
        else:
            config.method = DEFAULT_WITH_DATA if has_data else DEFAULT_WITHOUT_DATA
    method, has_target = config.method, config.target_bits is not None
    traits = method_traits(method)
    conflicts = {
        f"method={IMPORTED!r} marks another library's checkpoint, and this one is not quantized.": method == IMPORTED,
        f"method={method!r} needs calibration: pass texts, a file, or 'self'.": (
            traits.needs_data and not has_data and not has_results
        ),
        f"method={method!r} would ignore calibration. Leave one of them out.": (
            not traits.needs_data and has_data and not has_target
        ),
        f"awq_results and scale_only go with method={DEFAULT_WITH_SCALES!r}, not {method!r}.": (
            not traits.folds_scales and (has_results or config.scale_only)
        ),
        "target_bits chooses the bits itself. Leave bits out, or fix some layers with overrides.": (
            has_target and bits_given
        ),
        "target_bits cannot go with awq_results or scale_only.": has_target and (has_results or config.scale_only),
        "work_dir is for a run with calibration. Leave it out.": config.work_dir is not None and not needs_data(config),
    }
    for message, applies in conflicts.items():
        if applies and not pre_quantized:
            raise ValueError(message)
    return config


def needs_data(config: QuantConfig) -> bool:
    """Whether the model has to run before it can be quantized."""
    return method_traits(config.method).needs_data or config.target_bits is not None


def merge_configs(saved: QuantConfig, passed: QuantConfig) -> QuantConfig:
    """A checkpoint's options, with the run-time ones that were passed beside it."""
    for name, value in _options(passed, _WHILE_QUANTIZING).items():
        if value is not None and value is not False:
            raise ValueError(f"{name} was passed, but the checkpoint is already quantized. Use the original model.")
    stored, wanted, defaults = (_options(each, _SAVED + _SAVED_WITH_DATA) for each in (saved, passed, QuantConfig()))
    for name in stored:
        given = name in passed._given or wanted[name] != defaults[name]
        if given and wanted[name] not in (stored[name], "auto"):
            raise ValueError(
                f"{name}={wanted[name]!r} was passed, but the checkpoint is already quantized with "
                f"{name}={stored[name]!r}. Leave {name} out, or quantize the original model."
            )
    return QuantConfig(**stored, **_run_time(passed))


def _override_for(config: QuantConfig, names: Sequence[str]) -> dict[str, Any]:
    overrides = (config.overrides or {}).items()
    return next((changes for pattern, changes in overrides if any(matches(name, pattern) for name in names)), {})


def has_fixed_bits(config: QuantConfig, names: Sequence[str]) -> bool:
    return "bits" in _override_for(config, names)


def scheme_for(config: QuantConfig, names: Sequence[str], is_embedding: bool) -> Scheme:
    """The scheme of a weight that goes by `names`: several when it is tied."""
    bits = config.embedding_bits if is_embedding and config.embedding_bits else config.bits
    return replace(Scheme(bits, config.group_size, config.symmetric), **_override_for(config, names))


def possible_schemes(config: QuantConfig) -> set[Scheme]:
    """Every scheme that `scheme_for` can return, whatever the layers are called."""
    widths = (config.bits, config.embedding_bits) if config.target_bits is None else range(1, 9)
    bases = [Scheme(bits, config.group_size, config.symmetric) for bits in widths if bits]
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
        raise TypeError(
            f"QuantConfig has no option {name!r}.{suggestion(name, _OPTIONS)} The options are {', '.join(_OPTIONS)}."
        )


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _method(value: Any) -> str:
    choices = ("auto", *METHODS)
    if not isinstance(value, str) or value.lower() not in (*choices, IMPORTED):
        raise ValueError(
            f"method is {value!r}; it must be one of {', '.join(choices)}.{suggestion(str(value), choices)}"
        )
    return value.lower()


def _whole(option: str, value: Any, least: int, most: int) -> int:
    if not _is_integer(value) or not least <= value <= most:
        raise ValueError(f"{option} is {value!r}; it must be a whole number from {least} to {most:,}.")
    return int(value)


def _bits(option: str, value: Any) -> int:
    return _whole(option, value, 1, 8)


def _target_bits(value: Any) -> float | None:
    if value is not None and (not isinstance(value, Real) or not 2 <= float(value) <= 9):
        raise ValueError(f"target_bits is {value!r}; it must be a number from 2 to 9.")
    return None if value is None else float(value)


def _path(option: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise ValueError(f"{option} is {value!r:.80}; it must be a path.")
    return None if value is None else os.path.expanduser(value)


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
