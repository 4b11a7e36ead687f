"""The model card: a whole one for `hf-quant`, and loading instructions whenever a model is pushed."""

import json
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import ModelCard, ModelCardData
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import PushToHubMixin
from yaml import YAMLError

from .compat.loader import is_custom_code
from .layer_table import megabytes

_TAG = "hf_quant_plugin"
_START, _END = f"<!-- {_TAG} -->", f"<!-- /{_TAG} -->"
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_NATIVE = """It was quantized with `hf_quant_plugin`, which must be installed, and imported before loading.

```python
import hf_quant_plugin  # registers the quantizer
from transformers import {name}

model = {name}.from_pretrained({arguments})
```"""
_FOREIGN = """It is in the {format} format, for the libraries that read that. So does `hf_quant_plugin`:

```python
from transformers import {name}
from hf_quant_plugin import QuantConfig

model = {name}.from_pretrained({arguments}, quantization_config=QuantConfig())
```"""
_ONNX = """It is an ONNX graph, for ONNX Runtime. With `optimum-onnx`:

```python
from optimum.onnxruntime import ORTModelForCausalLM

model = ORTModelForCausalLM.from_pretrained({arguments})
```"""
_DENSE = """It is an ordinary dense model, with AWQ's scales folded in, and is ready to be quantized.

```python
from transformers import {name}

model = {name}.from_pretrained({arguments})
```"""


def loader_of(model: Any, format: str = "native") -> dict[str, Any]:
    """What the loading instructions need to know."""
    name, is_remote = type(model).__name__, model._auto_class is not None
    if is_remote:
        name = model._auto_class
    elif name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        name = "AutoModelForCausalLM"
    elif is_custom_code(model):
        name = "AutoModel"
    return {"name": name, "remote_code": is_remote, "format": format}


def write(folder: Path, made: Mapping[str, Any], source_card: Path, name: str) -> None:
    """`made` is the record of a result, and `name` is what to load it by."""
    inherited = metadata(source_card)
    data = {key: inherited[key] for key in _INHERITED if inherited.get(key)}
    base, loader = made["base_model"], made["loader"]
    if base:
        data |= {"base_model": base, **({} if loader["format"] == "dense" else {"base_model_relation": "quantized"})}
    tags = [_TAG, *([] if loader["format"] in ("native", "dense") else [loader["format"]])]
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
        method = f"Measured on {found['tokens']:,} tokens of {_text(found['text'])}, on `{_TAG}`'s kernels."
    settings = [(_text(key), _text(value)) for key, value in made["settings"].items()]
    parts = (
        f"# {_text(made['request']['model'].rpartition('/')[2])}, quantized",
        f"Made from {origin}, whose licence and limits apply to it too.",
        _instructions(loader, name, None),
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


def for_repository(path: Path, loader: Mapping[str, Any], repo_id: str, revision: str | None) -> str:
    """The card at `path`, with instructions for loading from the Hub. All else that it says is kept."""
    card = ModelCard(path.read_text(encoding="utf-8-sig"))
    section, earlier = _instructions(loader, repo_id, revision), re.compile(f"{_START}.*{_END}", re.DOTALL)
    card.text = earlier.sub(lambda _: section, card.text) if earlier.search(card.text) else f"\n{section}\n{card.text}"
    card.data["tags"] = list(dict.fromkeys([*(card.data.get("tags") or []), _TAG]))
    return str(card)


def _instructions(loader: Mapping[str, Any], name: str, revision: str | None) -> str:
    arguments = repr(name) + (f", revision={revision!r}" if revision else "")
    arguments += ", trust_remote_code=True" if loader["remote_code"] else ""
    template = {"native": _NATIVE, "onnx": _ONNX, "dense": _DENSE}.get(loader["format"], _FOREIGN)
    return f"{_START}\n## Loading this model\n{template.format(**loader, arguments=arguments)}\n{_END}"


def _text(value: Any) -> str:
    """A value on one line, with nothing left in it that Markdown or HTML would act on."""
    line = " ".join((value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).split())
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", line)


def _table(head: tuple[str, ...], rows: list[Any]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def attach(model: Any) -> None:
    """Both ways of pushing write a stock card and then call this method, so it is the one place to add to it.
    The replacement holds no reference to the model, which can still be copied, and is freed at once."""
    model._upload_modified_files = partial(_upload_with_instructions, loader_of(model))


def detach(model: Any) -> None:
    vars(model).pop("_upload_modified_files", None)


def _upload_with_instructions(loader: Mapping[str, Any], folder: str, repo_id: str, *args: Any, **kw: Any) -> Any:
    path = Path(folder, "README.md")
    if Path(folder, "config.json").exists():  # an adapter is pushed without one, and loads another way
        path.write_text(for_repository(path, loader, repo_id, kw.get("revision")), encoding="utf-8")
    kw["commit_message"] = kw.get("commit_message") or "Upload quantized model"
    return PushToHubMixin()._upload_modified_files(folder, repo_id, *args, **kw)
