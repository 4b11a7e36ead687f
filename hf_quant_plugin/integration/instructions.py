"""Loading instructions, which are added to the model card whenever a quantized model is pushed."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import PushToHubMixin

from ..compat.loader import is_custom_code

TAG = "hf_quant_plugin"
_START, _END = f"<!-- {TAG} -->", f"<!-- /{TAG} -->"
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


def for_repository(path: Path, loader: Mapping[str, Any], repo_id: str, revision: str | None) -> str:
    """The card at `path`, with instructions for loading from the Hub. All else that it says is kept."""
    card = ModelCard(path.read_text(encoding="utf-8-sig"))
    section, earlier = loading_instructions(loader, repo_id, revision), re.compile(f"{_START}.*{_END}", re.DOTALL)
    card.text = earlier.sub(lambda _: section, card.text) if earlier.search(card.text) else f"\n{section}\n{card.text}"
    card.data["tags"] = list(dict.fromkeys([*(card.data.get("tags") or []), TAG]))
    return str(card)


def loading_instructions(loader: Mapping[str, Any], name: str, revision: str | None) -> str:
    arguments = repr(name) + (f", revision={revision!r}" if revision else "")
    arguments += ", trust_remote_code=True" if loader["remote_code"] else ""
    template = {"native": _NATIVE, "onnx": _ONNX, "dense": _DENSE}.get(loader["format"], _FOREIGN)
    return f"{_START}\n## Loading this model\n{template.format(**loader, arguments=arguments)}\n{_END}"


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
