"""`hf-quant merge`: merges an adapter into its base, and quantizes the result against the adapted model."""

import gc
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..config import QuantConfig
from ..formats import NATIVE
from ..methods import DEFAULT_WITH_DATA, METHODS
from . import batch, data
from .adapter import Adapter, open_adapter
from .companions import copy_companions
from .console import Output, say
from .flags import LoadFlags, OutputFlags
from .staging import Stage

# The result takes these from the base, unless a flag says otherwise.
_INHERITED = ("codebook", "bits", "group_size", "symmetric", "skip", "overrides", "embedding_bits", "target_bits")
_WIDTH = ("codebook", "bits", "group_size", "target_bits")
_PATH_FLAGS = dict.fromkeys(("calibration", "awq_results", "work_dir", "export_template"))


def merge(
    name: str,
    out: Path,
    base: str | None,
    eval_text: str | None,
    eval_windows: int,
    loading: LoadFlags,
    output: OutputFlags,
    config_flags: Mapping[str, Any],
) -> Output:
    adapter = open_adapter(name, loading, base)
    if adapter is None:
        raise ValueError(f"{name} is not an adapter: it has a config.json, or no adapter_config.json.")
    flags = {key: value for key, value in config_flags.items() if value not in (None, ())}
    _check_early(adapter, out, flags)
    out.expanduser().absolute().parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{out.name}.merged-", dir=out.expanduser().absolute().parent) as scratch:
        merged = Path(scratch, Path(adapter.files.label).name)
        options = _choose_options(_save_merged(adapter, merged), flags, adapter.base.is_language_model)
        gc.collect()
        bits = [options.pop("bits")] if "bits" in options else []
        output = replace(output, base_model=output.base_model or adapter.files.repository)
        loading = replace(loading, revision=None)
        arguments = (out, bits, NATIVE, eval_text, eval_windows, False, loading, output, _PATH_FLAGS | options)
        result = batch.quantize([str(merged)], *arguments)
    assert isinstance(result.data, list)
    return replace(result, data=[{**each, "model": name} for each in result.data])


def _check_early(adapter: Adapter, out: Path, flags: Mapping[str, Any]) -> None:
    target = out.expanduser().resolve()
    if any(each.folder.resolve().is_relative_to(target) for each in (adapter.files, adapter.base)):
        raise ValueError(f"{out} holds the adapter or its base. Name another folder.")
    Stage(target).check()
    config = QuantConfig(**flags)
    if "calibration" in flags:
        data.calibration(flags["calibration"], config.calibration_samples)


def _save_merged(adapter: Adapter, folder: Path) -> QuantConfig | None:
    """Saves the adapted model dense, which rounds nothing but to its dtype. Returns how the base was quantized."""
    say(f"Merging {adapter.files.name} into {adapter.base.name}")
    adapted = adapter.load_with_peft()
    if adapted.active_peft_config.is_prompt_learning:
        raise ValueError(f"{adapter.files.name} is a learned prompt, which cannot be merged into weights.")
    model = adapted.get_base_model()
    settings = getattr(model.config, "quantization_config", None)
    if settings is not None:
        model.dequantize()
    adapted.merge_and_unload().save_pretrained(folder)
    copy_companions(adapter.base.folder, adapter.tokenizer_source.tokenizer_folder, into=folder)
    if adapter.base.card_path.exists():  # for its licence
        shutil.copyfile(adapter.base.card_path, folder / adapter.base.card_path.name)
    return settings if isinstance(settings, QuantConfig) else None


def _choose_options(base: QuantConfig | None, flags: Mapping[str, Any], writes_text: bool) -> dict[str, Any]:
    """GPTQ makes up for its rounding on the adapted model's activations, which keeps what the adapter learnt."""
    default = QuantConfig()
    options = {key: value for key in _INHERITED if (value := getattr(base or default, key)) != getattr(default, key)}
    if base and base.codebook not in METHODS[DEFAULT_WITH_DATA].codebooks:
        say(f"The base's {base.codebook} codes cannot be made again with calibration, so the result has uniform ones.")
        options = {key: value for key, value in options.items() if key not in ("codebook", "group_size", "overrides")}
    if "codebook" in flags or "max_size" in flags:
        options = {key: value for key, value in options.items() if key not in (*_WIDTH, "embedding_bits")}
    if "bits" in flags or "target_bits" in flags:
        options = {key: value for key, value in options.items() if key not in ("bits", "target_bits")}
    method = METHODS.get(flags.get("method", DEFAULT_WITH_DATA).lower())
    if "calibration" not in flags and (method is None or method.needs_data):
        if not writes_text:
            raise ValueError("This model cannot write its own calibration data. Pass --calibration, or --method sinq.")
        options["calibration"] = "self"
    return {**options, **flags}
