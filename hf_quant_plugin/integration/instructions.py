"""Loading instructions, which are added to the model card whenever a quantized model is pushed."""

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
from .atomic_push import upload_modified_files

TAG = "hf_quant_plugin"
_START, _END = f"<!-- {TAG} -->", f"<!-- /{TAG} -->"
_SECTION = re.compile(f"{_START}.*{_END}", re.DOTALL)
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
    text = templates.get(str(loader["format"]), _FOREIGN).format(**loader, arguments=arguments, commands=commands)
    return f"{_START}\n## Loading this model\n{text}\n{_END}"


def _gguf_commands(file: str, repository: str | None, revision: str | None) -> str:
    """Ollama takes its chat template from the Modelfile, so a repository is downloaded first."""
    start = "# in this folder"
    if repository:
        branch = ["--revision", revision] if revision else []
        start = shlex.join(["hf", "download", repository, *branch, "--local-dir", "my-model"]) + " && cd my-model"
    return f"{start}\nollama create my-model -f Modelfile && ollama run my-model\nllama-cli -m {shlex.quote(file)}"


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
