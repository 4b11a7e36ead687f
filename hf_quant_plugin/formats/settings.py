"""Another library's quantization settings, and the checks that the formats' config parsers share."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

_MAX_CONFIG_BYTES = 1 << 26
# Keys that older or newer writers use -> the key that the parsers read.
_ALIASES = {"w_bit": "bits", "q_group_size": "group_size", "method": "quant_method", "format": "checkpoint_format"}

Settings = Mapping[str, Any]  # parsed JSON
_Choice = TypeVar("_Choice")


class Rounding(NamedTuple):
    """A scheme as a config states it. Unlike `Scheme`, it can be used without torch."""

    bits: int
    group_size: int  # -1 is one group for each row
    symmetric: bool

    def fitted(self, inputs: int) -> "Rounding":
        """Returns the same rounding with `group_size` between 1 and `inputs`."""
        return self if 0 < self.group_size <= inputs else self._replace(group_size=inputs)


@dataclass(frozen=True)
class Foreign:
    """What another library's config says about its checkpoint.

    It lists only the roundings that may occur. Each layer's tensors decide which it has, if any.
    """

    format: str  # its name in the table
    variant: str  # the version of the layout, such as "v2" or "gemm"
    roundings: tuple[Rounding, ...]  # the main one comes first
    act_order: bool = False
    codebook: str = "uniform"  # of the main rounding
    quantizes_activations: bool = False  # or the KV cache, where its own library runs it
    weights_name: str | None = None  # what the weights file may be called, without its extension
    details: object = None  # whatever else the format's own decoder needs

    @property
    def bits(self) -> int:
        return self.roundings[0].bits

    @property
    def group_size(self) -> int:
        return self.roundings[0].group_size

    @property
    def symmetric(self) -> bool:
        return self.roundings[0].symmetric


def read_settings(path: Path) -> Settings | None:
    """Reads a JSON object from a file. Returns None if there is no such file."""
    if not path.is_file():
        return None
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is over {_MAX_CONFIG_BYTES >> 20} MB, the limit for a config. Is it the right file?")
    try:
        return require_mapping(path.name, json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a JSON object ({error}). Copy or download it again.") from error


def normalize_keys(settings: Settings) -> Settings:
    """Drops the keys that are null, and adds the usual name of each alias."""
    given = {key: value for key, value in settings.items() if value is not None}
    return {**{usual: given[alias] for alias, usual in _ALIASES.items() if alias in given}, **given}


def as_word(value: object) -> str:
    """Returns a string or an enum's value in lower case, short enough for a message."""
    return str(getattr(value, "value", value)).strip().lower()[:80]


def require_mapping(key: str, value: object) -> Settings:
    if not isinstance(value, Mapping):
        raise ValueError(f"{key} is {value!r:.80}; it must be a JSON object.")
    return value


def unsupported(format: str, key: str, value: object, supported: str) -> ValueError:
    return ValueError(
        f"This {format} checkpoint has {key}={value!r:.80}, which hf_quant_plugin does not read; it reads "
        f"{supported}. Use another version of the model, or quantize the original."
    )


def require_choice(format: str, key: str, value: object, choices: Iterable[_Choice]) -> _Choice:
    """Returns the choice that equals `value`, so that 4.0 becomes 4. Raises if there is none."""
    choices = list(choices)
    for choice in choices:
        if choice == value:
            return choice
    raise unsupported(format, key, value, ", ".join(map(repr, choices)))


def require_unset(format: str, settings: Settings, *keys: str) -> None:
    """Refuses features that change what the tensors mean, and that no decoder here knows."""
    if key := next((key for key in keys if settings.get(key)), None):
        raise unsupported(format, key, settings[key], "only checkpoints without it")


def parse_rounding(format: str, widths: Iterable[int], bits: object, group_size: object, symmetric: object) -> Rounding:
    """Checks three values from a config. `widths` are the numbers of bits that the format has."""
    if type(group_size) is not int or (group_size < 1 and group_size != -1):
        raise unsupported(format, "group_size", group_size, "a positive whole number, or -1")
    return Rounding(
        bits=require_choice(format, "bits", bits, widths),
        group_size=group_size,
        symmetric=require_choice(format, "sym", symmetric, (False, True)),
    )
