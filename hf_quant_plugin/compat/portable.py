"""Writes configs and tokenizers that transformers 4 reads correctly too, as several formats' readers pin it."""

import json
from pathlib import Path
from typing import Any


def with_older_rope_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Version 4 ignores `rope_parameters`, and would run with its default base in silence."""
    settings = {
        key: with_older_rope_keys(v) if key.endswith("_config") and isinstance(v, dict) else v
        for key, v in settings.items()
    }
    rope = settings.get("rope_parameters")
    if not isinstance(rope, dict) or "rope_theta" not in rope:
        return settings
    own_keys = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in own_keys}
    return {**settings, **own_keys, **({} if scaling in ({}, {"rope_type": "default"}) else {"rope_scaling": scaling})}


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Version 5 renamed the general class and the list of special tokens, and still reads the old names."""
    tokenizer.save_pretrained(folder)
    if not (path := folder / "tokenizer_config.json").is_file():
        return
    settings = json.loads(path.read_bytes())
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    path.write_text(json.dumps(settings, indent=2) + "\n")
