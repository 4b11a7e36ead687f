"""The options of a quantized model, checked as they are given."""

import copy
import difflib
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from numbers import Integral, Real
from typing import Any, TypeGuard

from transformers.utils.quantization_config import QuantizationConfigMixin

from .methods import (
    DEFAULT_FOR_LEVELS,
    DEFAULT_WITH_DATA,
    DEFAULT_WITH_SCALES,
    DEFAULT_WITHOUT_DATA,
    METHODS,
    method_traits,
)
from .methods.ggml_types import GGML_TYPES, MIXES, is_ggml, type_for_bits
from .tensor.codebooks import CODEBOOKS
from .tensor.scheme import AFFINE, TRELLIS, UNIFORM, Scheme

QUANT_METHOD = "hf_quant_plugin"
FORMAT_VERSION = 2  # the newest that this release reads
IMPORTED = "imported"  # the saved method of a checkpoint that another library quantized
_GROUP_SIZE = 64
_SIZE = re.compile(r"(?P<number>\d{1,18}(\.\d{1,9})?) ?(?P<prefix>[kmgt]?)(?P<binary>(?<=[kmgt])i)?b?", re.I | re.A)
MAX_PATTERNS = 10_000
MAX_PATTERN_LENGTH = 1_000

# The options, by what becomes of them. Those in `_SAVED_WITH_DATA` are saved only if the model had to run.
_SAVED = ("method", "codebook", "bits", "group_size", "symmetric", "skip", "overrides", "embedding_bits")
_SAVED_WITH_DATA = ("target_bits", "calibration_samples", "calibration_length", "seed", "tuning_steps")
_RUN_TIME = ("fuse", "int8_activations", "kv_bits")
_WHILE_QUANTIZING = (
    "calibration",
    "tokenizer",
    "work_dir",
    "awq_results",
    "scale_only",
    "export_format",
    "export_template",
    "max_size",
)
_OPTIONS = (*_SAVED, *_SAVED_WITH_DATA, *_RUN_TIME, *_WHILE_QUANTIZING)


def matches(name: str, pattern: str) -> bool:
    """Whether a glob matches a run of whole parts of a dotted name. `layers.1` does not match `layers.10`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


class QuantConfig(QuantizationConfigMixin):
    """How to quantize a model. Pass it to `from_pretrained` as `quantization_config`.

    Args:
        method: `"rtn"`, `"hqq"` or `"sinq"`, which need no data; `"awq"`, `"gptq"` or `"tuned"`, which do.
            `"auto"` is `"gptq"` with `calibration`, and otherwise `"sinq"`, or `"rtn"` with a `codebook` that
            is meant for export.
        codebook: What a code stands for: `"uniform"`, `"trellis"`, `"nf4"`, `"fp8"`, `"mxfp4"`, `"nvfp4"`, MLX's
            `"affine"`, a ggml type such as `"q4_k"`, or a mix of llama.cpp's such as `"q4_k_m"`. Where it has its own
            `bits` or `group_size`, those are the defaults.
        bits: 1 to 8; trellis codes have 1 to 5.
        group_size: Inputs for each scale; -1 is one group for each row. The last group may be short.
        symmetric: Store no zero points.
        skip: Module names or glob patterns to leave dense, beside the default ones.
        overrides: Pattern -> `{"codebook", "bits", "group_size", "symmetric"}`. The first match wins.
        embedding_bits: Quantize the input embeddings and the head too, to this many bits.
        target_bits: Average stored bits for each weight, scales included. Chooses `bits` layer by layer.
        max_size: The most that the saved weights may take, as bytes or as `"4GB"`. Chooses `target_bits`, and
            `embedding_bits` unless that is given. Not saved.
        calibration: Texts, chats, token ids, model inputs, a Dataset, a file, or `"self"`. Not saved.
        calibration_samples: The most samples to use.
        calibration_length: The most tokens in each.
        tokenizer: A tokenizer or its name. Defaults to the model's own. Not saved.
        seed: For drawing samples and for tuning.
        tuning_steps: For each block, with `"tuned"`.
        work_dir: Where a long run keeps its progress, spilled activations and AWQ results. Not saved.
        awq_results: A file of AWQ search results to apply, from `work_dir` or from llm-awq. Not saved.
        scale_only: Fold AWQ's scales, but leave an ordinary dense model.
        export_format: Where the result will go, as `export` names it. Options left unset get the most accurate
            values that this format holds, and what it cannot hold is refused before the work. Not saved.
        export_template: For `"gguf"`, the `template` of `export`. Not saved.
        fuse: Run blocks, attention and MLPs fused, where a probe shows the same result. Not saved.
        int8_activations: Let the CPU kernel round activations to int8 in inference. Not saved.
        kv_bits: 8 or 4, to hold the keys and values of the model's own cache in that many bits. Not saved.
    """

    _given_options: frozenset[str]  # those that the caller passed; a default never contradicts a checkpoint

    def __new__(cls, *args: object, **options: object) -> "QuantConfig":
        config = super().__new__(cls)
        config._given_options = frozenset(options)
        return config

    def __init__(
        self,
        *,
        method: str = "auto",
        codebook: str = UNIFORM,
        bits: int = 4,
        group_size: int = _GROUP_SIZE,
        symmetric: bool = False,
        skip: str | Iterable[str] | None = (),
        overrides: Mapping[str, Mapping[str, object]] | Sequence[Sequence[object]] | None = None,
        embedding_bits: int | None = None,
        target_bits: float | None = None,
        max_size: int | str | None = None,
        calibration: object = None,
        calibration_samples: int = 128,
        calibration_length: int = 512,
        tokenizer: object = None,
        seed: int = 0,
        tuning_steps: int = 200,
        work_dir: str | os.PathLike[str] | None = None,
        awq_results: str | os.PathLike[str] | None = None,
        scale_only: bool = False,
        export_format: str | None = None,
        export_template: str | os.PathLike[str] | None = None,
        fuse: bool = True,
        int8_activations: bool = True,
        kv_bits: int | None = None,
        **header: object,
    ) -> None:
        _check_header(header)
        self.quant_method = QUANT_METHOD
        self.method = _parse_method(method)
        self.bits = _parse_bits("bits", bits)
        self.group_size = _parse_group_size("group_size", group_size)
        self.symmetric = _parse_flag("symmetric", symmetric)
        self.skip = _parse_skip(skip)
        self.overrides = _parse_overrides(overrides)
        self.codebook = _parse_codebook("codebook", codebook, (*CODEBOOKS, *MIXES))
        given: dict[str, int] = {
            name: getattr(self, name) for name in ("bits", "group_size") if name in self._given_options
        }
        scheme = _change_scheme(Scheme(self.bits, self.group_size), {"codebook": _main_codebook(self), **given}, "")
        self.bits, self.group_size = scheme.bits, scheme.group_size
        for pattern, changes in (self.overrides or {}).items():
            _change_scheme(scheme, changes, f"overrides[{pattern!r}]: ")
        self.embedding_bits = None if embedding_bits is None else _parse_bits("embedding_bits", embedding_bits)
        self.target_bits = _parse_target_bits(target_bits)
        self.max_size = _parse_size("max_size", max_size)
        self.calibration = calibration
        self.tokenizer = tokenizer
        self.calibration_samples = _parse_integer("calibration_samples", calibration_samples, 1, 100_000)
        self.calibration_length = _parse_integer("calibration_length", calibration_length, 2, 1_000_000)
        self.seed = _parse_integer("seed", seed, 0, 2**63 - 1)
        self.tuning_steps = _parse_integer("tuning_steps", tuning_steps, 1, 1_000_000)
        self.work_dir = _parse_path("work_dir", work_dir)
        self.awq_results = _parse_path("awq_results", awq_results)
        self.scale_only = _parse_flag("scale_only", scale_only)
        self.export_format = export_format  # it is checked with the table of formats, as a load starts
        self.export_template = _parse_path("export_template", export_template)
        self.fuse = _parse_flag("fuse", fuse)
        self.int8_activations = _parse_flag("int8_activations", int8_activations)
        self.kv_bits = _parse_kv_bits(kv_bits)

    def to_dict(self) -> dict[str, Any]:
        """The settings that config.json holds."""
        with_data = needs_data(self) or self.calibration is not None
        saved = _get_options(self, _SAVED + _SAVED_WITH_DATA if with_data else _SAVED)
        saved["skip"] = list(_parse_skip(self.skip))
        # config.json sorts the keys of a mapping, and the order of overrides matters.
        overrides, version = _parse_overrides(self.overrides) or {}, format_version(self)
        if version == 1:  # which has no such option
            for options in (saved, *overrides.values()):
                options.pop("codebook", None)
        saved["overrides"] = [list(pair) for pair in overrides.items()] or None
        return {"quant_method": QUANT_METHOD, "format_version": version, **saved}

    to_diff_dict = to_dict

    def __deepcopy__(self, memo: object) -> "QuantConfig":
        """Shares the calibration data, which may be huge or a generator. transformers copies a config many times."""
        copied = copy.copy(self)
        copied.overrides = copy.deepcopy(self.overrides)
        return copied

    def __iter__(self) -> Iterator[tuple[str, object]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QuantConfig):
            return False
        return self.to_dict() == other.to_dict() and _get_run_time_options(self) == _get_run_time_options(other)


def _get_options(config: QuantConfig, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(config, name) for name in names}


def _get_run_time_options(config: QuantConfig) -> dict[str, Any]:
    return _get_options(config, _RUN_TIME)


def format_version(config: QuantConfig) -> int:
    """Returns the oldest version of the checkpoint format that holds a model with these options."""
    return 1 if list_codebooks(config) == {UNIFORM} else 2


def _main_codebook(config: QuantConfig) -> str:
    return MIXES.get(config.codebook, config.codebook)


def packs_vocabulary(config: QuantConfig) -> bool:
    """Whether the embeddings and the head are quantized, as they are in any GGUF file."""
    is_for_gguf = config.codebook in MIXES or (config.export_format == "gguf" and is_ggml(config.codebook))
    return is_for_gguf or config.embedding_bits is not None


def list_codebooks(config: QuantConfig) -> set[str]:
    """Returns the codebook of a config and those of its overrides."""
    overrides = (_parse_overrides(config.overrides) or {}).values()
    main = _main_codebook(config)
    return {main, *(str(changes.get("codebook", main)) for changes in overrides)}


def as_saved(config: QuantConfig) -> QuantConfig:
    """A copy with only the saved and run-time options, so that a model does not keep its calibration data."""
    return QuantConfig(**config.to_dict(), **_get_run_time_options(config))


def without_options(config: QuantConfig, *names: str) -> QuantConfig:
    """A copy that is as if the options called `names` had not been passed."""
    copied = copy.copy(config)
    copied.__dict__.update(_get_options(QuantConfig(), names))
    copied._given_options = config._given_options - set(names)
    return copied


def is_given(config: QuantConfig, name: str) -> bool:
    """Whether an option was passed, or has been set since."""
    return name in config._given_options or getattr(config, name) != getattr(QuantConfig(), name)


def with_options(config: QuantConfig, **options: Any) -> QuantConfig:
    """A copy that is as if `options` had been passed too."""
    given = _get_options(config, [name for name in _OPTIONS if name == "calibration" or is_given(config, name)])
    changed = QuantConfig(**given | options)
    changed._given_options = config._given_options | set(options)
    return changed


def resolve_defaults(config: QuantConfig, pre_quantized: bool) -> QuantConfig:
    """A copy that names the method that will run. Raises if its options conflict.

    Each option is checked again, as attributes can be set after a config is made.
    """
    is_from_saved_dict = "format_version" in config._given_options  # which lists every option
    has_bits = "bits" in config._given_options and not is_from_saved_dict
    config = QuantConfig(**_get_options(config, _OPTIONS))
    if config.method == "auto":
        config.method = _default_method(config)
    if not pre_quantized:
        _check_conflicts(config, has_bits)
    return config


def _default_method(config: QuantConfig) -> str:
    if config.awq_results is not None or config.scale_only:
        return DEFAULT_WITH_SCALES
    if config.calibration is not None:
        return DEFAULT_WITH_DATA
    return DEFAULT_WITHOUT_DATA if config.codebook in (UNIFORM, TRELLIS) else DEFAULT_FOR_LEVELS


def _check_conflicts(config: QuantConfig, has_bits: bool) -> None:
    """Refuses options that cannot go together, for a model that is still to be quantized."""
    method = config.method
    traits = method_traits(method)
    has_data = config.calibration is not None
    has_results = config.awq_results is not None
    has_target = config.target_bits is not None or config.max_size is not None
    target = "target_bits" if config.max_size is None else "max_size"
    uses_scales = has_results or config.scale_only
    if config.max_size is not None and config.target_bits is not None:
        raise ValueError("max_size chooses target_bits itself. Leave one of them out.")
    if method == IMPORTED:
        raise ValueError(f"method={IMPORTED!r} marks another library's checkpoint, and this one is not quantized.")
    if traits.needs_data and not has_data and not has_results:
        raise ValueError(f"method={method!r} needs calibration: pass texts, a file, or 'self'.")
    if has_data and not traits.needs_data and not has_target:
        raise ValueError(f"method={method!r} would ignore calibration. Leave one of them out.")
    if uses_scales and not traits.folds_scales:
        raise ValueError(f"awq_results and scale_only go with method={DEFAULT_WITH_SCALES!r}, not {method!r}.")
    if has_target and has_bits:
        raise ValueError(f"{target} chooses the bits itself. Leave bits out, or fix some layers with overrides.")
    if has_target and uses_scales:
        raise ValueError(f"{target} cannot go with awq_results or scale_only.")
    if config.work_dir is not None and not needs_data(config):
        raise ValueError("work_dir is for a run with calibration. Leave it out.")
    if has_target and config.codebook not in (UNIFORM, TRELLIS, AFFINE, *GGML_TYPES):
        raise ValueError(
            f"{target} chooses among uniform codes, trellis codes or ggml's types, and codebook is "
            f"{config.codebook!r}. Leave one out."
        )
    if is_ggml(config.codebook) and config.embedding_bits:
        type_for_bits("embedding_bits", config.embedding_bits)
    for codebook in sorted(list_codebooks(config)):
        _check_method_makes(method, codebook)


def _check_method_makes(method: str, codebook: str) -> None:
    able = [name for name, traits in METHODS.items() if codebook in traits.codebooks]
    if not able:
        made = ", ".join(METHODS[DEFAULT_FOR_LEVELS].codebooks)
        raise ValueError(f"The {codebook} codebook is only read from other tools' files. Quantize to one of {made}.")
    if method not in able:
        raise ValueError(f"method={method!r} does not work with the {codebook} codebook. Use one of {', '.join(able)}.")


def needs_data(config: QuantConfig) -> bool:
    """Whether the model has to run before it can be quantized."""
    return method_traits(config.method).needs_data or config.target_bits is not None or config.max_size is not None


def merge_configs(saved: QuantConfig, passed: QuantConfig) -> QuantConfig:
    """A checkpoint's options, with the run-time ones of `passed`. Raises if `passed` contradicts any other."""
    for name, value in _get_options(passed, _WHILE_QUANTIZING).items():
        if value is not None and value is not False:
            raise ValueError(f"{name} was passed, but the checkpoint is already quantized. Use the original model.")
    stored = _get_options(saved, _SAVED + _SAVED_WITH_DATA)
    wanted = _get_options(passed, _SAVED + _SAVED_WITH_DATA)
    for name in stored:
        if is_given(passed, name) and wanted[name] not in (stored[name], "auto"):
            raise ValueError(
                f"{name}={wanted[name]!r} was passed, but the checkpoint is already quantized with "
                f"{name}={stored[name]!r}. Leave {name} out, or quantize the original model."
            )
    return QuantConfig(**stored, **_get_run_time_options(passed))


def _override_for(config: QuantConfig, names: Sequence[str]) -> dict[str, Any]:
    """The changes of the first override that matches one of `names`."""
    overrides = (config.overrides or {}).items()
    return next((changes for pattern, changes in overrides if any(matches(name, pattern) for name in names)), {})


def has_fixed_bits(config: QuantConfig, names: Sequence[str]) -> bool:
    """Whether an override sets the bits of the weight that goes by `names`, or a codebook that has its own."""
    changes = _override_for(config, names)
    return "bits" in changes or changes.get("codebook", UNIFORM) not in (UNIFORM, TRELLIS)


def scheme_for(config: QuantConfig, names: Sequence[str], is_embedding: bool) -> Scheme:
    """The scheme of the weight that goes by `names`. A tied weight has several."""
    scheme = Scheme(config.bits, config.group_size, config.symmetric, _main_codebook(config))
    if is_embedding and config.embedding_bits:
        has_other_widths = scheme.codebook in (AFFINE, TRELLIS, *GGML_TYPES)
        has_other_widths &= config.embedding_bits <= CODEBOOKS[scheme.codebook].most_bits
        family = {} if has_other_widths else {"codebook": UNIFORM}
        scheme = _change_scheme(scheme, {**family, "bits": config.embedding_bits}, "")
    return _change_scheme(scheme, _override_for(config, names), "")


def with_codebook(scheme: Scheme, codebook: str) -> Scheme:
    return _change_scheme(scheme, {"codebook": codebook}, "")


def _change_scheme(scheme: Scheme, changes: Mapping[str, Any], where: str) -> Scheme:
    """Applies `changes`. A new codebook brings its own sizes, and it is an error for `changes` to contradict those.

    Among ggml's types, other `bits` stand for the type of that width.
    """
    if scheme.codebook in GGML_TYPES and "codebook" not in changes and changes.get("bits", scheme.bits) != scheme.bits:
        changes = {**changes, "codebook": type_for_bits(f"{where}bits", changes["bits"])}
    name = changes.get("codebook", scheme.codebook)
    old, new = CODEBOOKS[scheme.codebook], CODEBOOKS[name]
    if name != scheme.codebook:
        kept_group_size = _GROUP_SIZE if old.usual_group_size else scheme.group_size
        scheme = replace(scheme, bits=new.bits or scheme.bits, group_size=new.usual_group_size or kept_group_size)
    scheme = replace(scheme, **changes)
    for option, own in (("bits", new.bits), ("group_size", new.group_size)):
        if own not in (None, getattr(scheme, option)):
            raise ValueError(
                f"{where}{option} is {getattr(scheme, option)}, but the {name} codebook has {option}={own}. "
                f"Leave {option} out, or set codebook to {UNIFORM!r}."
            )
    if scheme.bits > new.most_bits:
        raise ValueError(
            f"{where}bits is {scheme.bits}, but the {name} codebook has at most {new.most_bits}. "
            f"Lower bits, or set codebook to {UNIFORM!r}."
        )
    return scheme


def possible_schemes(config: QuantConfig) -> set[Scheme]:
    """Every scheme that `scheme_for` can return for a checkpoint of format 1, whatever the layers are called."""
    widths = (config.bits, config.embedding_bits) if config.target_bits is None else range(1, 9)
    bases = [Scheme(bits, config.group_size, config.symmetric) for bits in widths if bits]
    all_changes: list[Mapping[str, Any]] = [{}, *(config.overrides or {}).values()]
    return {replace(base, **changes) for base in bases for changes in all_changes}


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a misspelt word, or "" if none is near."""
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _check_header(header: dict[str, object]) -> None:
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
    if header:
        name = next(iter(header))
        raise TypeError(
            f"QuantConfig has no option {name!r}.{suggestion(name, _OPTIONS)} The options are {', '.join(_OPTIONS)}."
        )


def _is_integer(value: object) -> TypeGuard[int]:
    """Takes NumPy's integers too, but not True or False."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def _parse_method(value: object) -> str:
    choices = ("auto", *METHODS)
    if not isinstance(value, str) or value.lower() not in (*choices, IMPORTED):
        raise ValueError(
            f"method is {value!r}; it must be one of {', '.join(choices)}.{suggestion(str(value), choices)}"
        )
    return value.lower()


def _parse_codebook(option: str, value: object, choices: Collection[str] = CODEBOOKS) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(
            f"{option} is {value!r:.80}; it must be one of {', '.join(choices)}.{suggestion(str(value), choices)}"
        )
    return value.lower()


def _parse_integer(option: str, value: object, least: int, most: int) -> int:
    if not _is_integer(value) or not least <= value <= most:
        raise ValueError(f"{option} is {value!r}; it must be a whole number from {least} to {most:,}.")
    return int(value)


def _parse_bits(option: str, value: object) -> int:
    return _parse_integer(option, value, 1, 8)


def _parse_kv_bits(value: object) -> int | None:
    if value is None:
        return None
    if not _is_integer(value) or value not in (8, 4):
        raise ValueError(f"kv_bits is {value!r}; it must be 8 or 4, or None for the model's own dtype.")
    return int(value)


def _parse_target_bits(value: object) -> float | None:
    if value is None:
        return None
    if not isinstance(value, Real) or not 2 <= float(value) <= 9:
        raise ValueError(f"target_bits is {value!r}; it must be a number from 2 to 9.")
    return float(value)


def _parse_size(option: str, value: object) -> int | None:
    """Takes bytes, or a number with a unit. A GB is 10^9 bytes, and a GiB 2^30."""
    if value is None:
        return None
    size = 0.0
    if isinstance(value, Real) and not isinstance(value, bool):
        size = float(value)
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        power = " kmgt".index(match["prefix"].lower() or " ")
        size = float(match["number"]) * (1024 if match["binary"] else 1000) ** power
    if not 1 <= size < 1e18:
        raise ValueError(
            f"{option} is {value!r:.80}; it must be a number of bytes, or a size such as '4GB' or '750MiB'."
        )
    return round(size)


def _parse_path(option: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{option} is {value!r:.80}; it must be a path.")
    return os.path.expanduser(value)


def _parse_group_size(option: str, value: object) -> int:
    if not _is_integer(value) or (value < 1 and value != -1):
        raise ValueError(f"{option} is {value!r}; it must be a positive whole number, or -1 for one group a row.")
    return int(value)


def _parse_flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{option} is {value!r}; it must be True or False.")
    return value


def _parse_patterns(option: str, values: Sequence[Any]) -> tuple[str, ...]:
    if len(values) > MAX_PATTERNS:
        raise ValueError(f"{option} has {len(values):,} patterns; the limit is {MAX_PATTERNS:,}. Use globs.")
    for value in values:
        if not isinstance(value, str) or not 0 < len(value) <= MAX_PATTERN_LENGTH:
            raise ValueError(
                f"{option} holds {value!r:.80}; a pattern is a module name or a glob, "
                f"of 1 to {MAX_PATTERN_LENGTH:,} characters."
            )
    return tuple(values)


def _parse_skip(value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    patterns = _parse_patterns("skip", values)
    return tuple(sorted(patterns)) if isinstance(value, set | frozenset) else patterns


def _parse_overrides(value: object) -> dict[str, dict[str, int | str]] | None:
    """Takes a mapping, or the list of pairs that config.json holds."""
    if value is None:
        return None
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not isinstance(pairs, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[1], Mapping) for pair in pairs
    ):
        raise ValueError(
            f"overrides is {value!r:.80}; it must map patterns to options: {{'down_proj': {{'bits': 8}}}}."
        )
    _parse_patterns("overrides", [pattern for pattern, _ in pairs])
    overrides: dict[str, dict[str, int | str]] = {}
    for pattern, changes in pairs:
        overrides.setdefault(pattern, _parse_override(pattern, changes))
    return overrides or None


def _parse_override(pattern: str, changes: Mapping[str, object]) -> dict[str, int | str]:
    parsers: dict[str, Callable[[str, object], int | str]] = {
        "codebook": _parse_codebook,
        "bits": _parse_bits,
        "group_size": _parse_group_size,
        "symmetric": _parse_flag,
    }
    for key in changes:
        if key not in parsers:
            raise ValueError(
                f"overrides[{pattern!r}] has no option {key!r}.{suggestion(str(key), parsers)} "
                f"Its options are {', '.join(parsers)}."
            )
    return {key: parsers[key](f"overrides[{pattern!r}][{key!r}]", value) for key, value in changes.items()}
