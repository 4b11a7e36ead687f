"""Loading instructions, for the card of a quantized model or of an adapter on one, at each save or push."""

import re
import shlex
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .. import atomic
from ..compat import patches
from ..compat.loader import is_custom_code
from ..log import warn_once
from .address import how_to_install
from .atomic_push import upload_modified_files

TAG = "hf_quant_plugin"
_CARD = "README.md"
_ADAPTER_TASKS = {
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForSeq2SeqLM",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "ForFeatureExtraction",
}
_START, _END = f"<!-- {TAG} -->", f"<!-- /{TAG} -->"
_SECTION = re.compile(f"{_START}.*{_END}", re.DOTALL)
SENTENCES, ADAPTER = "sentence_transformers", "peft"  # the libraries that a loader may name
_NATIVE_START = """It was quantized with the Python package `hf_quant_plugin`. {install} Then import it before \
loading, or run `hf-quant enable` once.
"""
_ADAPTER = """It is an adapter for a base that was quantized with the Python package `hf_quant_plugin`. {install} Then \
import it before loading, or run `hf-quant enable` once.

```python
import hf_quant_plugin  # registers the quantizer
from peft import {name}

model = {name}.from_pretrained({arguments})
```"""
_SENTENCES = """
```python
import hf_quant_plugin  # registers the quantizer
from sentence_transformers import {name}

model = {name}({arguments})
```"""
_NATIVE = """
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
from optimum.onnxruntime import {ort_name}

model = {ort_name}.from_pretrained({arguments})
```"""
_GGUF = """It is a GGUF file, for llama.cpp, Ollama, LM Studio and their like.

```sh
{commands}
```

With `hf_quant_plugin` it opens in transformers too:

```python
from transformers import AutoModelForCausalLM
from hf_quant_plugin import QuantConfig

model = AutoModelForCausalLM.from_pretrained({arguments}, gguf_file={file!r}, quantization_config=QuantConfig())
```"""
_MLX = """It is in MLX's format. With `mlx-lm`:

```python
from mlx_lm import generate, load

model, tokenizer = load({arguments})
```

`hf_quant_plugin` opens it in transformers too, with `quantization_config=QuantConfig()`."""
_DENSE = """It is an ordinary dense model, with AWQ's scales folded in, and is ready to be quantized.

```python
from transformers import {name}

model = {name}.from_pretrained({arguments})
```"""


def loader_of(model: PreTrainedModel, format: str = "native") -> dict[str, Any]:
    """What the loading instructions need to know: the class to load with, whether that runs remote code, and the
    format. It is plain data, as the command saves it."""
    name = type(model).__name__
    is_remote = model._auto_class is not None
    if is_remote:
        name = model._auto_class
    elif name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        name = "AutoModelForCausalLM"
    elif is_custom_code(model):
        name = "AutoModel"
    return {"name": name, "remote_code": is_remote, "format": format}


def for_repository(path: Path, loader: Mapping[str, object], repo_id: str, revision: str | None) -> str:
    """The card at `path`, with instructions for loading from the Hub. All else that it says is kept."""
    card = ModelCard(path.read_text(encoding="utf-8-sig"))
    section = loading_instructions(loader, repo_id, revision, is_on_hub=True)
    if _SECTION.search(card.text):
        card.text = _SECTION.sub(lambda _: section, card.text)  # a function, so that backslashes stay as they are
    else:
        card.text = f"\n{section}\n{card.text}"
    card.data["tags"] = list(dict.fromkeys([*(card.data.get("tags") or []), TAG]))
    return str(card)


def loading_instructions(loader: Mapping[str, object], name: str, revision: str | None, is_on_hub: bool = False) -> str:
    """The card's section on loading the model called `name`. `loader` is from `loader_of`."""
    arguments = repr(name) + (f", revision={revision!r}" if revision else "")
    arguments += ", trust_remote_code=True" if loader["remote_code"] and loader["format"] not in ("gguf", "mlx") else ""
    templates = {"native": _NATIVE, "onnx": _ONNX, "dense": _DENSE, "gguf": _GGUF, "mlx": _MLX}
    commands = _gguf_commands(str(loader["file"]), name if is_on_hub else None, revision) if "file" in loader else ""
    template = templates.get(str(loader["format"]), _FOREIGN)
    if loader.get("library") == ADAPTER:
        template = _ADAPTER
    elif loader["format"] == "native":
        template = _NATIVE_START + (_SENTENCES if loader.get("library") == SENTENCES else template)
    elif "`hf_quant_plugin`" in template:
        template += "\n\n`hf_quant_plugin` is a Python package. {install}"
    task = re.search(r"For[A-Z]\w+$", str(loader.get("name")))
    ort_name = "ORTModel" + (task[0] if task else "ForFeatureExtraction")
    text = template.format(
        **loader, ort_name=ort_name, arguments=arguments, commands=commands, install=how_to_install()
    )
    return f"{_START}\n## Loading this model\n{text}\n{_END}"


def _gguf_commands(file: str, repository: str | None, revision: str | None) -> str:
    """Ollama takes its chat template from the Modelfile, so a repository is downloaded first."""
    start = "# in this folder"
    if repository:
        branch = ["--revision", revision] if revision else []
        start = shlex.join(["hf", "download", repository, *branch, "--local-dir", "my-model"]) + " && cd my-model"
    return f"{start}\nollama create my-model -f Modelfile && ollama run my-model\nllama-cli -m {shlex.quote(file)}"


def add_to_card(folder: Path, loader: Mapping[str, object], earlier: Path | None = None) -> None:
    """Gives the card in `folder` instructions for loading from there. It keeps all else of the `earlier` folder's."""
    path = (earlier or folder) / _CARD
    try:
        text = path.read_bytes().decode() if path.is_file() else f"---\n{ModelCardData(tags=[TAG]).to_yaml()}\n---\n"
    except UnicodeDecodeError:
        warn_once(f"{path} is not UTF-8, so it was left as it is, with no instructions for loading.")
        return
    section = loading_instructions(loader, ".", None)
    text = _SECTION.sub(lambda _: section, text) if _SECTION.search(text) else f"{text.rstrip()}\n\n{section}\n"
    (folder / _CARD).write_bytes(text.encode())


def adapter_loader_of(config: Any) -> dict[str, Any]:
    """As `loader_of`, for an adapter's PEFT config."""
    task = getattr(config.task_type, "value", config.task_type)
    name = "AutoPeftModel" + _ADAPTER_TASKS.get(task, "")
    return {"name": name, "remote_code": False, "format": "native", "library": ADAPTER}


def write_short_card(folder: Path, loader: Mapping[str, object]) -> None:
    """Writes a card that only says how to run the model in `folder`."""
    header = ModelCardData(tags=[TAG, str(loader["format"])]).to_yaml()
    section = loading_instructions({"remote_code": False, **loader}, ".", None)
    ModelCard(f"---\n{header}\n---\n{section}\n").save(folder / "README.md")


def attach(model: PreTrainedModel) -> None:
    """Has each push of this model add the instructions to its card.

    Both ways of pushing write a stock card and then call the method that is replaced here. The replacement holds no
    reference to the model, so the model can still be copied, and is freed at once.
    """
    if patches.check("upload"):
        model._upload_modified_files = partial(_upload_with_instructions, loader_of(model))


def detach(model: PreTrainedModel) -> None:
    vars(model).pop("_upload_modified_files", None)


def _upload_with_instructions(
    loader: Mapping[str, object], folder: str, repo_id: str, *args: Any, **kwargs: Any
) -> object:
    path = Path(folder, "README.md")
    if Path(folder, "config.json").exists():  # an adapter is pushed without one, and loads another way
        atomic.write_bytes(path, for_repository(path, loader, repo_id, kwargs.get("revision")).encode())
    return upload_modified_files(folder, repo_id, *args, **kwargs)
