"""Exports one GGUF file, with an Ollama `Modelfile` and a card.

A file's metadata and the places of its tensors come from one of three sources: a template that the user gives, the
GGUF file that the model was opened from, or the table of architectures.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel

from ...config import IMPORTED
from ...formats import exporters
from ...formats.gguf.block_types import import_gguf
from ...integration.instructions import write_short_card
from ...methods.ggml_types import MIXES
from ...nn.layer import QuantLayer
from ...structure.roles import quantized_part
from ...tensor.weight import QuantWeight
from ..checks import check_layer, check_self_contained
from ..sources import Sources
from . import ollama
from .assembly import assemble, check_can_assemble
from .contents import FileContents
from .file import name_file_type, write_file
from .verify import verify_file


def check_architecture(model: PreTrainedModel, sources: Sources) -> None:
    """Makes the refusals that need no weights, so `model` may be on the meta device."""
    import_gguf()
    check_can_assemble(model, sources)


def check_plan(
    model: PreTrainedModel, format: str, blanks: Mapping[str, QuantWeight], group_size: int, sources: Sources
) -> None:
    """Raises what `prepare` would once the dense `model` had these layers and stacks packed."""
    for tensor in assemble(model, sources, blanks).tensors:
        tensor.check()


def prepare(model: nn.Module, format: str, sources: Sources) -> Callable[[Path], None]:
    """Checks that a GGUF file holds the model, and returns a function that writes it into an empty folder."""
    quantized = quantized_part(model)
    assert quantized
    check_self_contained(model, quantized)
    _check_codebooks(quantized)
    check_architecture(quantized, sources)
    contents = assemble(quantized, sources, {})
    return partial(_write, quantized, contents, _name_type(quantized, contents), sources)


def _check_codebooks(model: PreTrainedModel) -> None:
    """Comes first, as no tokenizer or template would help with these."""
    for name, layer in model.named_modules():
        if isinstance(layer, QuantLayer) and layer.quant.codebook not in exporters()["gguf"].codebooks:
            check_layer("gguf", name, layer.stored(), "linear")


def _name_type(model: PreTrainedModel, contents: FileContents) -> str:
    """Names the mix that the model was quantized to, or else that of the packed file that it was opened from."""
    config = model.hf_quantizer.quantization_config
    names = {each.value: each.name.removeprefix("MOSTLY_").lower() for each in import_gguf().LlamaFileType}
    stated = names.get(contents.metadata.get("general.file_type")) if config.method == IMPORTED else None
    return name_file_type(contents, next((name for name in (config.codebook, stated) if name in MIXES), None))


def _write(model: PreTrainedModel, contents: FileContents, file_type: str, sources: Sources, folder: Path) -> None:
    path = folder / f"model-{file_type}.gguf"
    write_file(contents, path, file_type)
    (folder / ollama.NAME).write_text(ollama.make_modelfile(path.name, contents.metadata), encoding="utf-8")
    write_short_card(folder, {"format": "gguf", "file": path.name})
    tokenizer = None
    with suppress(ValueError):  # a template needs none
        tokenizer = sources.load_tokenizer(model)
    verify_file(path, model, tokenizer, wrote_tokenizer="tokenizer.ggml.tokens" not in contents.value_types)
