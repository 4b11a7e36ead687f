"""The model card that `hf-quant` writes."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import ModelCard, ModelCardData
from yaml import YAMLError

from ..integration.instructions import TAG, loading_instructions
from .layer_table import megabytes

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def write(folder: Path, made: Mapping[str, Any], source_card: Path, name: str) -> None:
    """`made` is the record of a result, and `name` is what to load it by."""
    inherited = metadata(source_card)
    data = {key: inherited[key] for key in _INHERITED if inherited.get(key)}
    base, loader = made["base_model"], made["loader"]
    if base:
        data |= {"base_model": base, **({} if loader["format"] == "dense" else {"base_model_relation": "quantized"})}
    tags = [TAG, *([] if loader["format"] in ("native", "dense") else [loader["format"]])]
    library = None if loader["format"] == "onnx" else "transformers"

    origin = f"[{_text(base)}](https://huggingface.co/{quote(base)})" if base else _text(made["request"]["model"])
    sizes = [megabytes(size) if size else "" for size in (made["original_bytes"], made["bytes"])]
    figures, method = [("Size of the weights", *sizes)], ""
    if bits := made["bits_per_weight"]:
        figures.append(("Bits for each quantized weight, scales included", "", f"{bits:.2f}"))
    if found := made["evaluation"]:
        figures += [
            ("Perplexity", f"{found['reference_perplexity']:.2f}", f"{found['perplexity']:.2f}"),
            ("KL from the original, in nats for each token", "", f"{found['kl']:.4f}"),
            ("Same most likely token", "", f"{found['top1_agreement']:.1%}"),
        ]
        method = f"Measured on {found['tokens']:,} tokens of {_text(found['text'])}, on `{TAG}`'s kernels."
    settings = [(_text(key), _text(value)) for key, value in made["settings"].items()]
    parts = (
        f"# {_text(made['request']['model'].rpartition('/')[2])}, quantized",
        f"Made from {origin}, whose licence and limits apply to it too.",
        loading_instructions(loader, name, None),
        "## Size and accuracy\n" + _table(("", "Original", "This model"), figures),
        method,
        "## Settings\n" + _table(("Option", "Value"), settings),
    )
    header = ModelCardData(**data, library_name=library, tags=tags).to_yaml()
    ModelCard(f"---\n{header}\n---\n" + "\n\n".join(filter(None, parts)) + "\n").save(folder / "README.md")


def is_repository(name: Any) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII))


def metadata(path: Path) -> dict[str, Any]:
    """What a card's header says, if there is a card."""
    try:
        text = path.read_text(encoding="utf-8-sig") if path.is_file() else ""
        return ModelCard(text, ignore_metadata_errors=True).data.to_dict() if text.lstrip().startswith("---") else {}
    except (ValueError, YAMLError) as error:
        raise ValueError(f"{path} cannot be read as a model card, so its licence is unknown ({error}).") from error


def _text(value: Any) -> str:
    """A value on one line, with nothing left in it that Markdown or HTML would act on."""
    line = " ".join((value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).split())
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", line)


def _table(head: tuple[str, ...], rows: list[Any]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
