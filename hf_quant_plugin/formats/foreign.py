"""What another library's config says about its checkpoint. This imports neither torch nor transformers."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SIDE_FILES = ("quantize_config.json", "quant_config.json")
NATIVE = "hf_quant_plugin"
_MAX_CONFIG_BYTES = 1 << 26
_LEGACY_KEYS = {"w_bit": "bits", "q_group_size": "group_size", "method": "quant_method", "format": "checkpoint_format"}

Settings = Mapping[str, Any]
Rounding = tuple[int, int, bool]  # bits, group size (-1 for a whole row), symmetric


@dataclass(frozen=True)
class Foreign:
    """A config says only which roundings may occur. Each layer's tensors decide which it has, if any."""

    format: str  # "gptq", "awq", "hqq" or "compressed-tensors"
    variant: str  # "v1" or "v2"; "gemm" or "gemv"; "axis 0" or "axis 1"; "pack-quantized"
    roundings: tuple[Rounding, ...]  # the main one first
    act_order: bool = False
    by_gptqmodel: bool = False
    weights_name: str | None = None  # what the weights file may be called, without its extension

    @property
    def bits(self) -> int:
        return self.roundings[0][0]

    @property
    def group_size(self) -> int:
        return self.roundings[0][1]

    @property
    def symmetric(self) -> bool:
        return self.roundings[0][2]


def describe(source: str | os.PathLike[str] | Settings) -> Foreign | None:
    """Takes a folder, a model's config, or its quantization settings. None if it is dense, or the plugin's own."""
    if isinstance(source, Mapping):
        return understand(_embedded(source) if "model_type" in source or _embedded(source) else source, None)
    config, *side = (read_settings(Path(source, name)) for name in ("config.json", *SIDE_FILES))
    return understand(_embedded(config or {}), next(filter(None, side), None))


def _embedded(config: Settings) -> Any:
    text = config.get("text_config")
    return config.get("quantization_config") or (text.get("quantization_config") if isinstance(text, dict) else None)


def read_settings(path: Path) -> Settings | None:
    if not path.is_file():
        return None
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is over {_MAX_CONFIG_BYTES >> 20} MB, the limit for a config. Is it the right file?")
    try:
        return _mapping(path.name, json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a JSON object ({error}). Copy or download it again.") from error


def understand(embedded: Settings | None, side: Settings | None) -> Foreign | None:
    """`embedded` is the quantization_config of config.json, and `side` one of `SIDE_FILES`."""
    main, extra = (_modern(_mapping("quantization_config", each or {})) for each in (embedded, side))
    if not (main or extra) or (method := _method(main or extra)) == NATIVE:
        return None
    if method not in _PARSERS:
        raise ValueError(
            f"This checkpoint is already quantized with {method}. hf_quant_plugin opens {', '.join(_PARSERS)} "
            "checkpoints; for any other, load the original, unquantized model instead."
        )
    if not extra or _method(extra) != method:
        return _PARSERS[method](main)
    layouts = {_word(each["checkpoint_format"]) for each in (main, extra) if "checkpoint_format" in each}
    if len(layouts) > 1:
        raise ValueError(
            f"config.json and {SIDE_FILES[0]} disagree on checkpoint_format: {sorted(layouts)}. Correct the wrong one."
        )
    return _PARSERS[method]({**extra, **main})


def _modern(settings: Settings) -> dict[str, Any]:
    given = {key: value for key, value in settings.items() if value is not None}
    return {**{new: given[old] for old, new in _LEGACY_KEYS.items() if old in given}, **given}


def _method(settings: Settings) -> str:
    """Side files predate the `quant_method` key."""
    unnamed = "awq" if {"version", "zero_point"} & settings.keys() else "gptq" if "bits" in settings else "another tool"
    return _word(settings.get("quant_method", unnamed))


def _word(value: Any) -> str:
    return str(getattr(value, "value", value)).strip().lower()[:80]


def _mapping(key: str, value: Any) -> Settings:
    if not isinstance(value, Mapping):
        raise ValueError(f"{key} is {value!r:.80}; it must be a JSON object.")
    return value


def _unsupported(method: str, key: str, value: Any, supported: str) -> ValueError:
    return ValueError(
        f"This {method} checkpoint has {key}={value!r:.80}, which hf_quant_plugin does not read; it reads "
        f"{supported}. Use another version of the model, or quantize the original."
    )


def _one_of(method: str, key: str, value: Any, choices: Iterable[Any]) -> Any:
    if value not in (choices := list(choices)):
        raise _unsupported(method, key, value, ", ".join(map(repr, choices)))
    return choices[choices.index(value)]


def _absent(method: str, settings: Settings, *keys: str) -> None:
    for key in keys:
        if settings.get(key):
            raise _unsupported(method, key, settings[key], "only checkpoints without it")


def _rounding(method: str, widths: Iterable[int], bits: Any, group_size: Any, symmetric: Any) -> Rounding:
    if type(group_size) is not int or (group_size < 1 and group_size != -1):
        raise _unsupported(method, "group_size", group_size, "a positive whole number, or -1")
    return _one_of(method, "bits", bits, widths), group_size, _one_of(method, "sym", symmetric, (False, True))


def _gptq(settings: Settings) -> Foreign:
    versions = {"gptq": "v1", "gptq_v2": "v2"}
    layout = _one_of("gptq", "checkpoint_format", _word(settings.get("checkpoint_format", "gptq")), versions)
    _absent("gptq", settings, "is_marlin_format", "rotation", "adapter")
    base = {"bits": 4, "group_size": -1, "sym": True, **settings}
    dynamic = _mapping("dynamic", settings.get("dynamic", {}))
    changed = [{**base, **_mapping("dynamic", each)} for key, each in dynamic.items() if each and key[:2] != "-:"]
    roundings = (_rounding("gptq", (2, 3, 4, 8), s["bits"], s["group_size"], s["sym"]) for s in (base, *changed))
    meta, name = settings.get("meta"), settings.get("model_file_base_name")
    return Foreign(
        "gptq",
        versions[layout],
        tuple(dict.fromkeys(roundings)),
        act_order=bool(settings.get("desc_act", True)) and not settings.get("static_groups"),
        by_gptqmodel=isinstance(meta, Mapping) and "gptqmodel" in str(meta.get("quantizer")).lower(),
        weights_name=name if isinstance(name, str) else None,
    )


def _awq(settings: Settings) -> Foreign:
    version = _word(settings.get("version", settings.get("checkpoint_format", "gemm")))
    if _word(settings.get("backend")) == "llm-awq":
        raise _unsupported("awq", "backend", "llm-awq", "AutoAWQ's layouts")
    symmetric = not settings.get("zero_point", True)
    rounding = _rounding("awq", (4,), settings.get("bits", 4), settings.get("group_size", 128), symmetric)
    return Foreign("awq", _one_of("awq", "version", version, ("gemm", "gemv")), (rounding,))


def _hqq(settings: Settings) -> Foreign:
    config = _mapping("quant_config", settings.get("quant_config"))
    by_layer = [config] if "weight_quant_params" in config else [each for each in config.values() if each] or [config]
    roundings, axis = [], 1
    for each in by_layer:
        _absent("hqq", _mapping("quant_config", each), "scale_quant_params", "zero_quant_params")
        weights = _modern(_mapping("weight_quant_params", each.get("weight_quant_params")))
        _one_of("hqq", "channel_wise", weights.get("channel_wise", True), (True,))
        axis = min(axis, _one_of("hqq", "axis", weights.get("axis", 1), (0, 1)))
        bits = 2 if weights.get("nbits") == 1.58 else weights.get("nbits")
        roundings.append(_rounding("hqq", (1, 2, 3, 4, 5, 6, 8), bits, weights.get("group_size", -1), False))
    return Foreign("hqq", f"axis {axis}", tuple(dict.fromkeys(roundings)))


def _compressed_tensors(settings: Settings) -> Foreign:
    method, layout = "compressed-tensors", "pack-quantized"
    _absent(method, settings, "kv_cache_scheme", "transform_config")
    _one_of(
        method,
        "sparsity format",
        _mapping("sparsity_config", settings.get("sparsity_config", {})).get("format", "dense"),
        ["dense"],
    )
    roundings, act_order = [], False
    for group in _mapping("config_groups", settings.get("config_groups") or None).values():
        group = _mapping("each of config_groups", group)
        _one_of(method, "format", group.get("format") or settings.get("checkpoint_format"), [layout])
        _absent(method, group, "input_activations", "output_activations")
        weights = _modern(_mapping("weights", group.get("weights")))
        _one_of(method, "type", _word(weights.get("type", "int")), ["int"])
        group_size = weights.get("group_size", -1)
        strategy = _word(weights.get("strategy", "group" if group_size != -1 else "channel"))
        group_size = group_size if _one_of(method, "strategy", strategy, ("group", "channel")) == "group" else -1
        bits, symmetric = weights.get("num_bits", 8), weights.get("symmetric", True)
        roundings.append(_rounding(method, range(1, 9), bits, group_size, symmetric))
        act_order |= _word(weights.get("actorder")) in ("group", "dynamic", "true")
    return Foreign(method, layout, tuple(dict.fromkeys(roundings)), act_order)


_PARSERS: dict[str, Callable[[Settings], Foreign]] = {
    "gptq": _gptq,
    "awq": _awq,
    "hqq": _hqq,
    "compressed-tensors": _compressed_tensors,
}
FORMATS = tuple(_PARSERS)
