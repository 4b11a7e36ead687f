"""Adds loading instructions to the model card whenever a quantized model is pushed to the Hub."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import PushToHubMixin

from .compat.loader import is_custom_code

_START, _END = "<!-- hf_quant_plugin -->", "<!-- /hf_quant_plugin -->"
_SECTION = """{start}
## Loading this quantized model
It was quantized with `hf_quant_plugin`, which must be installed, and imported before loading.

```python
import hf_quant_plugin  # registers the quantizer
from transformers import {loader}

model = {loader}.from_pretrained({arguments})
```
{end}"""


def attach(model: Any) -> None:
    """Both ways of pushing write a stock card and then call this method, so it is the one place to add to it.
    The replacement holds no reference to the model, which can still be copied, and is freed at once."""
    name = type(model).__name__
    is_remote = model._auto_class is not None
    if is_remote:
        loader = model._auto_class
    elif name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        loader = "AutoModelForCausalLM"
    else:
        loader = "AutoModel" if is_custom_code(model) else name
    model._upload_modified_files = partial(_upload_with_instructions, loader, is_remote)


def detach(model: Any) -> None:
    vars(model).pop("_upload_modified_files", None)


def _upload_with_instructions(loader: str, is_remote: bool, folder: str, repo_id: str, *args: Any, **kw: Any) -> Any:
    path = Path(folder, "README.md")
    if Path(folder, "config.json").exists():  # an adapter is pushed without one, and loads another way
        arguments = repr(repo_id) + (f", revision={kw['revision']!r}" if kw.get("revision") else "")
        arguments += ", trust_remote_code=True" if is_remote else ""
        section = _SECTION.format(start=_START, end=_END, loader=loader, arguments=arguments)
        card = ModelCard.load(path)
        earlier = re.compile(f"{_START}.*?{_END}", re.DOTALL)
        card.text = (
            earlier.sub(lambda _: section, card.text) if earlier.search(card.text) else f"\n{section}\n{card.text}"
        )
        card.data.tags = list(dict.fromkeys([*(card.data.tags or []), "hf_quant_plugin"]))
        card.save(path)
    kw["commit_message"] = kw.get("commit_message") or "Upload quantized model"
    return PushToHubMixin()._upload_modified_files(folder, repo_id, *args, **kw)
