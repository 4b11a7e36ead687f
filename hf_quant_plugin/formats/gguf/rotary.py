"""Works out a config's rotary settings. llama.cpp keeps some as metadata, and others as tensors of factors."""

import math
from collections.abc import Mapping

from .metadata import Metadata

_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def rotary_settings(file: Metadata, width: int, usual_theta: float = 10_000.0) -> dict[str, object]:
    """`width` is the number of a head's features that rotate. Every release of transformers takes these keys."""
    theta = file.number("rope.freq_base", None) or usual_theta
    scaling = _scaling(file, width, theta)
    return {"rope_theta": theta, "rope_scaling": scaling} if scaling else {"rope_theta": theta}


def _scaling(file: Metadata, width: int, theta: float) -> dict[str, object] | None:
    if file.has("rope_freqs.weight"):
        return _from_divisors(file, file.factors("rope_freqs.weight", width // 2), theta)
    if file.has("rope_factors_long.weight"):
        factors = {f"{key}_factor": file.factors(f"rope_factors_{key}.weight", width // 2) for key in ("long", "short")}
        return {"type": "longrope", **factors}
    kind = file.get("rope.scaling.type") or "linear"
    factor = file.number("rope.scaling.factor", None) or file.number("rope.scale_linear", None)
    if kind == "none" or (kind == "linear" and factor in (None, 1)):
        return None
    if kind not in ("linear", "yarn"):
        raise file.invalid("rope.scaling.type", "none, linear or yarn")
    if not factor:
        raise file.invalid("rope.scaling.factor", "a positive number")
    return {"rope_type": kind, "factor": factor, **(_yarn_options(file) if kind == "yarn" else {})}


def _yarn_options(file: Metadata) -> dict[str, object]:
    keys = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "attention_factor": "yarn_attn_factor"}
    options: dict[str, object] = {
        option: value for option, key in keys.items() if (value := file.number(f"rope.scaling.{key}", None))
    }
    if (truncate := file.get("rope.scaling.yarn_truncate")) is not None:
        options["truncate"] = bool(truncate)
    original = file.size("rope.scaling.original_context_length", file.size("context_length"))
    return {**options, "original_max_position_embeddings": original}


def _from_divisors(file: Metadata, divisors: list[float], theta: float) -> dict[str, object]:
    """Finds settings that divide each frequency as the file does: Llama 3's if they fit, as more runtimes know them."""
    factor = max(divisors)
    expected = llama_3_divisors(len(divisors), theta, factor, _LLAMA_3)
    if all(math.isclose(found, value, rel_tol=1e-5) for found, value in zip(divisors, expected, strict=True)):
        return {"rope_type": "llama3", "factor": factor, **_LLAMA_3}
    unchanged = {
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": file.size("context_length"),
    }
    return {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, **unchanged}


def llama_3_divisors(count: int, theta: float, factor: float, settings: Mapping[str, float]) -> list[float]:
    """Returns what each of `count` frequencies is divided by. `settings` has the other keys of that kind of scaling."""
    low, high, context = (settings[key] for key in _LLAMA_3)
    return [_llama_3_divisor(theta ** (-index / count), factor, low, high, context) for index in range(count)]


def _llama_3_divisor(frequency: float, factor: float, low: float, high: float, context: float) -> float:
    turns = context * frequency / (2 * math.pi)
    kept = min(max((turns - low) / (high - low), 0), 1)
    return 1 / ((1 - kept) / factor + kept)
